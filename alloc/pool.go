package alloc

import (
	"context"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// Pool is a handle to a named pool of eager buffers: those for work that runs directly, as
// opposed to being captured into a graph. A pool gives its buffers a name in snapshots, and
// can have a limit and sleep. Pools pass idle memory to each other, so a pool costs no memory
// beyond its buffers.
type Pool heap.Handle

func (p *Pool) inner() *heap.Handle { return (*heap.Handle)(p) }

// PoolOption is an option for [Allocator.NewPool] or capture.NewPool.
type PoolOption heap.PoolOption

// PoolLimit bounds the memory that the pool holds.
func PoolLimit(bytes int64) PoolOption {
	return func(o *heap.PoolOptions) { o.Limit = bytes }
}

// Sleepable allows [Pool.Sleep] on an eager pool. The pool then shares no physical page with
// other pools, since sleep releases whole pages. Graph pools can sleep without it, unless they
// are plain or caller-ordered.
func Sleepable() PoolOption { return func(o *heap.PoolOptions) { o.Sleepable = true } }

// ReadOnly is [Sleepable] for an eager pool whose contents seldom change, such as weights. The
// pool keeps its host copy after a wake, so the next sleep copies only the buffers that are
// new or whose checksum, computed on the device, has changed. If the checksum cannot be
// computed, the sleep copies every buffer. The host copy is freed by a sleep with
// [DiscardContents], or when the pool's last handle is closed.
func ReadOnly() PoolOption {
	return func(o *heap.PoolOptions) { o.Sleepable, o.ReadOnly = true, true }
}

// PlainSegments makes the pool take its memory from cuMemAlloc, whose physical pages never
// change. CUDA IPC and RDMA registration need that. The pool wastes more memory and cannot
// sleep, and its graphs do not share their scratch memory.
func PlainSegments() PoolOption { return func(o *heap.PoolOptions) { o.Plain = true } }

// NewPool makes a pool and returns its first handle.
func (a *Allocator) NewPool(name string, options ...PoolOption) (*Pool, error) {
	p, err := heap.NewPool(a.heap(), name, snapshot.EagerPool, heap.PoolOptions{}, options)
	return (*Pool)(p), err
}

// ID returns the pool's ID, a plain value that keeps nothing alive.
func (p *Pool) ID() pools.ID { return p.inner().ID() }

// Alloc is like [Stream.Alloc], but allocates from this pool, even while s is capturing.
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

// Sleep waits for the work that uses the pool, then gives the pool's physical memory back to
// the driver while keeping its addresses. Until Wake, its buffers can be freed but not used,
// and graphs that use them cannot be launched. Stop queuing such work first: during a capture
// or a launch that uses the pool, the error is [ErrBusy]. The pages under a buffer that was
// given to [Buffer.ExportPages] stay on the device.
func (p *Pool) Sleep(ctx context.Context, contents Contents) error {
	return core.SleeperOf(p.inner()).Sleep(ctx, p.inner(), bool(contents))
}

// MarkChanged makes the next sleep of a [ReadOnly] pool copy the given buffers even if their
// checksums are unchanged. You need not call it after a write, since the 64-bit checksum
// detects that. A view marks its whole buffer, and a call with no arguments marks every
// buffer. Other pools copy everything anyway.
func (p *Pool) MarkChanged(buffers ...Buffer) error {
	changed := make([]heap.Buffer, len(buffers))
	for i, b := range buffers {
		changed[i] = heap.Buffer(b)
	}
	return core.SleeperOf(p.inner()).MarkChanged(p.inner(), changed)
}

// Wake maps memory at the pool's addresses again, and restores any contents that were kept. If
// it fails, the whole pool is still asleep. It does nothing to a pool that is awake.
func (p *Pool) Wake() error { return p.WakeContext(context.Background()) }

// WakeContext is like Wake, but stops waiting for memory when ctx ends.
func (p *Pool) WakeContext(ctx context.Context) error {
	return core.SleeperOf(p.inner()).Wake(ctx, p.inner())
}
