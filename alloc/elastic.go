package alloc

import (
	"context"

	"github.com/gpumem/gpumem/internal/elastic"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/pages"
)

// ElasticUnit is the size in which an [Elastic] buffer gets memory and gives it back.
const ElasticUnit = pages.UnitSize

// Elastic is a buffer with a fixed address and size, which has memory only where you back
// it. Only that memory counts towards limits. Graphs that were captured over it stay valid
// as its memory comes and goes, but no work may touch a range that is not backed.
//
// It is a small value that may be copied; every copy goes stale at [Elastic.Free].
type Elastic elastic.Buffer

// AllocElastic returns an elastic buffer of the default pool, with no memory yet. Its size
// is rounded up to a multiple of [ElasticUnit], and may be more than the device has.
// Without virtual memory the error is [ErrUnsupported].
func (s Stream) AllocElastic(size int64) (Elastic, error) {
	e, err := elastic.Alloc(heap.Stream(s), size)
	return Elastic(e), err
}

// AllocElastic is [Stream.AllocElastic] in this pool, whose limit and sleep then cover it.
// The error is [ErrUnsupported] in a pool that is plain, managed or [ReadOnly].
func (p *Pool) AllocElastic(s Stream, size int64) (Elastic, error) {
	e, err := elastic.AllocIn(p.inner(), heap.Stream(s), size)
	return Elastic(e), err
}

// Elastic returns the elastic buffer that b is, or is a view of. For any other buffer the
// error is [ErrInvalid].
func (b Buffer) Elastic() (Elastic, error) {
	e, err := elastic.Of(heap.Buffer(b))
	return Elastic(e), err
}

// Buffer returns all of e, backed or not, for On, Slice, copies and whatever else takes a
// buffer. Freeing it frees e.
func (e Elastic) Buffer() Buffer { return Buffer(elastic.Buffer(e).Whole()) }

// Backed returns how many bytes have memory, which is a multiple of [ElasticUnit].
func (e Elastic) Backed() int64 { return elastic.Buffer(e).Backed() }

// Back gives memory to size bytes from offset: to all of them or, with an error, to none.
// Each [ElasticUnit] that they touch gets memory. What was backed already keeps its bytes,
// and the rest is not zeroed. It waits for the device only when memory is short or, on a
// stream with [UndeclaredUses], to reuse what was given back.
//
// The range is ready for the later work of s, which must not be capturing. Another stream
// that uses it must first wait for an [Event] of s, since work from before a GiveBack may
// still be running there. Back orders s after such work, but only in the units that GiveBack freed.
func (e Elastic) Back(s Stream, offset, size int64) error {
	return elastic.Buffer(e).Back(heap.Stream(s), offset, size)
}

// Grow backs the first size bytes, rounded up to a multiple of [ElasticUnit]. Nothing
// moves or is copied.
func (e Elastic) Grow(s Stream, size int64) error {
	return elastic.Buffer(e).Grow(heap.Stream(s), size)
}

// GiveBack undoes Back for size bytes from offset, and does not wait. It frees each
// [ElasticUnit] in which no backed byte is left. The memory goes once all that is queued so far has finished: on the
// buffer's own stream, on those given to On or Back, and in the graphs that use it.
// Backing the range again before then keeps the same memory.
func (e Elastic) GiveBack(offset, size int64) error { return elastic.Buffer(e).GiveBack(offset, size) }

// Free frees the memory and the addresses, as [Buffer.Free] does.
func (e Elastic) Free() error { return e.Buffer().Free() }

// Budget returns how many bytes a KV cache can have, and sets the rest aside.
//
// warmUp captures the graphs that will serve, and runs the largest steps that can be in
// flight together. Make the cache an [Elastic] buffer beforehand, so that the graphs can
// point to it, and back only what warmUp touches. The result is for all elastic buffers
// together, and includes what they have already.
//
// Other memory needs room for what warmUp leaves allocated and, beside that, for its largest
// step, in whatever order they came. That much, with a small allowance, is kept for
// it until the next Budget: [Allocator.Available] leaves that out, and no elastic buffer
// can take it. Budget waits for the work of every stream before and after warmUp, or until
// ctx ends.
func (a *Allocator) Budget(ctx context.Context, warmUp func() error) (int64, error) {
	return a.heap().Budget(ctx, warmUp)
}
