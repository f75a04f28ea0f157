package alloc

import (
	"context"

	"github.com/gpumem/gpumem/internal/elastic"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/pages"
)

// ElasticUnit is the granularity at which an [Elastic] buffer gets memory and gives it back.
const ElasticUnit = pages.UnitSize

// Elastic is a buffer with a fixed address and size, which has physical memory only in the
// ranges that you back with [Elastic.Back]. Only that memory counts towards limits. Graphs
// that use the buffer stay valid as its memory comes and goes, but no work may touch a range
// that is not backed.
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

// AllocElastic is like [Stream.AllocElastic], but allocates in this pool. The buffer counts
// towards the pool's limit, and sleeps with the pool. The error is [ErrUnsupported] if the
// pool has [PlainSegments], or is [Managed] or [ReadOnly].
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

// Buffer returns all of e, backed or not, as a [Buffer], for On, Slice, copies and whatever
// else takes one. Freeing that buffer frees e.
func (e Elastic) Buffer() Buffer { return Buffer(elastic.Buffer(e).Whole()) }

// Backed returns how many bytes have memory, which is a multiple of [ElasticUnit].
func (e Elastic) Backed() int64 { return elastic.Buffer(e).Backed() }

// Back gives memory to the size bytes that start at offset, and so to each [ElasticUnit] that
// they touch. On an error it backs nothing. Bytes that were backed already keep their
// contents, and the rest are not zeroed. Back waits for the device only when memory is short
// or, on a stream with [UndeclaredUses], to reuse memory that was given back.
//
// The range is ready for work queued on s afterwards; s must not be capturing. Any other
// stream must wait for an [Event] of s before it uses the range, since work from before a
// GiveBack may still be running there. Back makes s wait for that old work, but only in the
// units that GiveBack freed.
func (e Elastic) Back(s Stream, offset, size int64) error {
	return elastic.Buffer(e).Back(heap.Stream(s), offset, size)
}

// Grow backs the first size bytes, rounded up to a multiple of [ElasticUnit]. Nothing
// moves or is copied.
func (e Elastic) Grow(s Stream, size int64) error {
	return elastic.Buffer(e).Grow(heap.Stream(s), size)
}

// GiveBack undoes Back for the size bytes that start at offset, and frees each [ElasticUnit] in which
// no backed byte is left. It does not wait. The memory is released once the work queued so far has
// finished on the buffer's own stream, on the streams given to On or Back, and in the graphs that use
// the buffer. Backing the range again before then keeps the same memory.
func (e Elastic) GiveBack(offset, size int64) error { return elastic.Buffer(e).GiveBack(offset, size) }

// Free frees the memory and the addresses, as [Buffer.Free] does.
func (e Elastic) Free() error { return e.Buffer().Free() }

// Budget measures how much memory a server's steps need, sets that much aside, and returns how
// many bytes are left for a KV cache. The result is for all [Elastic] buffers together, and
// includes the memory that they have already.
//
// warmUp must capture the graphs that the server will launch, and run the largest steps that
// can be in flight together. Make the KV cache an elastic buffer beforehand, so that the
// graphs can point to it, and back only the part that warmUp touches.
//
// Budget sets aside room for what warmUp leaves allocated, plus its largest step, plus a small
// allowance. The order in which warmUp made those allocations does not matter. Until the next
// Budget, no elastic buffer can take that room, and [Allocator.Available] does not count it.
//
// Budget waits for the work of every stream before and after warmUp, or until ctx ends.
func (a *Allocator) Budget(ctx context.Context, warmUp func() error) (int64, error) {
	return a.heap().Budget(ctx, warmUp)
}
