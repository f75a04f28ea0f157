package alloc

import (
	"context"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// Pool is a handle to a named pool of ordinary, eager buffers. Pools pass idle
// memory to each other, so a pool costs nothing but its buffers; what it gives is
// a name in snapshots, a limit, and sleep.
type Pool heap.Handle

func (p *Pool) inner() *heap.Handle { return (*heap.Handle)(p) }

// PoolOption is a trait of a pool, eager or graph.
type PoolOption heap.PoolOption

// PoolLimit bounds the memory that the pool holds.
func PoolLimit(bytes int64) PoolOption {
	return func(o *heap.PoolOptions) { o.Limit = bytes }
}

// Sleepable lets an eager pool sleep, for which it owns whole pages. Graph
// pools always can.
func Sleepable() PoolOption { return func(o *heap.PoolOptions) { o.Sleepable = true } }

// ReadOnly is [Sleepable] for an eager pool of weights, which seldom change. The pool keeps its
// host copy while it is awake, and a later sleep copies only the buffers that are new or whose
// checksum on the device has changed. If the checksum cannot be run, the sleep copies them all.
// The copy goes at a sleep with [DiscardContents], and with the pool's last handle.
func ReadOnly() PoolOption {
	return func(o *heap.PoolOptions) { o.Sleepable, o.ReadOnly = true, true }
}

// PlainSegments gives the pool cuMemAlloc memory, whose pages never change, as
// CUDA IPC and RDMA registration need. It wastes more and cannot sleep, and
// graphs on it share no scratch.
func PlainSegments() PoolOption { return func(o *heap.PoolOptions) { o.Plain = true } }

// NewPool makes a pool and returns its first handle.
func (a *Allocator) NewPool(name string, options ...PoolOption) (*Pool, error) {
	p, err := heap.NewPool(a.heap(), name, snapshot.EagerPool, heap.PoolOptions{}, options)
	return (*Pool)(p), err
}

// ID returns the pool's ID, a plain value that keeps nothing alive.
func (p *Pool) ID() pools.ID { return p.inner().ID() }

// Alloc is [Stream.Alloc] from this pool, even while s is capturing.
func (p *Pool) Alloc(s Stream, size int64) (Buffer, error) {
	b, err := p.inner().Alloc(heap.Stream(s), size)
	return Buffer(b), err
}

// AllocAligned is Alloc at a multiple of align, a power of two up to 2 MiB.
func (p *Pool) AllocAligned(s Stream, size, align int64) (Buffer, error) {
	b, err := p.inner().AllocAligned(heap.Stream(s), size, align)
	return Buffer(b), err
}

// Share returns another handle, which is closed separately.
func (p *Pool) Share() (*Pool, error) {
	other, err := p.inner().Share()
	return (*Pool)(other), err
}

// Close closes this handle. The pool's buffers stay valid until they are freed.
func (p *Pool) Close() error { return core.ClosePool(p.inner()) }

// SetLimit replaces the pool's limit, which bounds its further growth. 0 means none.
func (p *Pool) SetLimit(bytes int64) error { return p.inner().SetLimit(bytes) }

// Available is [Allocator.Available] for a buffer of this pool, within the pool's own limit.
func (p *Pool) Available() (int64, error) { return p.inner().Available() }

// Stats returns the pool's counters.
func (p *Pool) Stats() snapshot.PoolStats { return core.PoolStats(p.inner()) }

// Contents says what becomes of a sleeping pool's bytes.
type Contents bool

// The choices for [Pool.Sleep].
const (
	// KeepContents copies the buffers to pinned host memory and back.
	KeepContents Contents = true
	// DiscardContents leaves their bytes undefined after the wake.
	DiscardContents Contents = false
)

// Sleep waits for the work that uses the pool, then gives its pages back to the
// driver and keeps its addresses. Until Wake its buffers can be freed but not
// used, and graphs that use them cannot be launched. Stop queuing such work first:
// during a capture or a launch that uses the pool, the error is [ErrBusy]. The pages
// under a buffer that was given to [Buffer.ExportPages] stay on the device.
func (p *Pool) Sleep(ctx context.Context, contents Contents) error {
	return core.SleeperOf(p.inner()).Sleep(ctx, p.inner(), bool(contents))
}

// MarkChanged makes the next sleep of a [ReadOnly] pool copy buffers whatever their checksums
// say. It is not needed after a write, which a 64-bit checksum finds. A view marks its whole
// buffer, and no buffer at all marks every one. Other pools copy everything anyway.
func (p *Pool) MarkChanged(buffers ...Buffer) error {
	changed := make([]heap.Buffer, len(buffers))
	for i, b := range buffers {
		changed[i] = heap.Buffer(b)
	}
	return core.SleeperOf(p.inner()).MarkChanged(p.inner(), changed)
}

// Wake puts pages under the same addresses again. If it fails, the whole pool is
// still asleep. A pool that is awake is left alone.
func (p *Pool) Wake() error { return p.WakeContext(context.Background()) }

// WakeContext is Wake that stops waiting for memory when ctx ends.
func (p *Pool) WakeContext(ctx context.Context) error {
	return core.SleeperOf(p.inner()).Wake(ctx, p.inner())
}
