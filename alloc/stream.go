package alloc

import (
	"context"
	"errors"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/graph"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/stream/lease"
	"github.com/gpumem/gpumem/snapshot"
)

// Stream is an exclusive lease of a CUDA stream. It is a small value; all its
// copies go stale at [Stream.Release].
type Stream heap.Stream

// StreamOption is an option for [Allocator.Stream] or [Allocator.Adopt].
type StreamOption struct {
	priority                               int
	collectives, neverCaptured, undeclared bool
}

// Priority asks for a stream of that priority. As in CUDA, lower is more urgent,
// the default is 0, and a number beyond the device's range means the nearest.
func Priority(priority int) StreamOption { return StreamOption{priority: priority} }

// Collectives marks a stream that carries collectives, such as NCCL's. Its work may depend on other
// processes, so the allocator never makes another stream wait for it just to reuse its freed memory.
func Collectives() StreamOption { return StreamOption{collectives: true} }

// UndeclaredUses marks a stream whose buffers other streams may use without calling
// [Buffer.On], as happens under PyTorch and CuPy.
//
// The stream itself reuses a freed buffer at once, within the same pool. The memory can go to
// another stream or pool only after all the work that was queued on the device and its peers
// at the time of the free, collectives included. Unless memory is short, it therefore stays
// with the stream until [Allocator.Synchronize] or [Allocator.Trim].
//
// Calling On for another stream only delays the buffer's reuse. It does not make that stream
// wait, so you must order its first access after this stream's earlier work yourself.
// Config.Poison skips this stream's buffers, and the stream cannot run lent work.
func UndeclaredUses() StreamOption { return StreamOption{undeclared: true} }

// NeverCaptured promises that other code will not capture an adopted stream without calling
// capture.Announce. Allocations on the stream then need not ask the driver whether it is capturing.
func NeverCaptured() StreamOption { return StreamOption{neverCaptured: true} }

func combine(options []StreamOption) (class lease.Options, neverCaptured bool) {
	for _, o := range options {
		if o.priority != 0 {
			class.Priority = o.priority
		}
		class.Collectives = class.Collectives || o.collectives
		class.Undeclared = class.Undeclared || o.undeclared
		neverCaptured = neverCaptured || o.neverCaptured
	}
	return class, neverCaptured
}

// Stream leases a non-blocking stream, and creates one only if none is idle. A reused stream
// comes with the memory that its last holder left cached. If Config.MaxStreams streams are
// leased already, Stream waits until one is released or ctx ends.
func (a *Allocator) Stream(ctx context.Context, options ...StreamOption) (Stream, error) {
	class, _ := combine(options)
	s, err := a.heap().Lease(ctx, class)
	return Stream(s), err
}

// Adopt leases a stream that other code made in the allocator's context, or the
// legacy default stream. Release it before its owner destroys it.
func (a *Allocator) Adopt(raw cuda.Stream, options ...StreamOption) (Stream, error) {
	class, neverCaptured := combine(options)
	s, err := a.heap().Adopt(raw, class, neverCaptured)
	return Stream(s), err
}

// Release ends the lease without waiting. Queued work goes on, and buffers stay
// valid. A stream cannot be released while it is capturing.
func (s Stream) Release() error { return heap.Stream(s).Release() }

// Allocator returns the stream's allocator.
func (s Stream) Allocator() *Allocator { return (*Allocator)(core.Of(heap.Stream(s).Heap())) }

// ID returns the stream's number in snapshots.
func (s Stream) ID() snapshot.StreamID { return heap.Stream(s).ID() }

// Alloc returns size bytes, aligned to 256 and not zeroed, from the default pool
// or, while the stream is capturing, from the graph's. Size 0 gives the empty
// buffer. A cache hit makes no driver call and no Go allocation.
func (s Stream) Alloc(size int64) (Buffer, error) {
	b, err := heap.Stream(s).Alloc(size)
	return Buffer(b), err
}

// TryAlloc is Alloc and [Buffer.On] in one call, but succeeds only if a cached block can serve
// the request. It makes no driver call and never waits for the device, so an adapter can call
// it under a lock of its own. If ok is false, call Alloc, which also reports any error.
func (s Stream) TryAlloc(size int64) (_ Buffer, _ cuda.DevicePtr, ok bool) {
	b := heap.Stream(s).TryAlloc(size)
	return Buffer(b), b.Addr(), b.Size() > 0
}

// AllocAligned is Alloc at a multiple of align, a power of two up to 2 MiB.
func (s Stream) AllocAligned(size, align int64) (Buffer, error) {
	b, err := heap.Stream(s).AllocAligned(size, align)
	return Buffer(b), err
}

// Do runs f for your own driver calls and kernel launches, on a locked OS thread
// with the allocator's context current, and then restores the thread.
func (s Stream) Do(f func(raw cuda.Stream) error) error { return heap.Stream(s).Do(f) }

// Capturing reports whether work queued on the stream now goes into a graph, ours or
// other code's.
func (s Stream) Capturing() (bool, error) {
	part, err := heap.Stream(s).Route()
	if errors.Is(err, ErrForeignCapture) {
		return true, nil
	}
	return part != nil, err
}

// Sync waits until the stream's work has finished or ctx ends. If ctx ends, the
// work goes on, and may still read and write pinned buffers.
func (s Stream) Sync(ctx context.Context) error { return heap.Stream(s).Sync(ctx) }

// Event is a point in a stream's work. It is a small value that needs no
// closing, and outlasts the lease. The zero Event is always done.
type Event graph.Event

// Record returns an event after the stream's work so far.
func (s Stream) Record() (Event, error) {
	e, err := graph.Record(heap.Stream(s))
	return Event(e), err
}

// Wait makes the stream's later work wait for e on the device. e may belong to another
// allocator. If e was recorded in a capture, the stream joins that capture. If the stream is
// capturing and e was recorded outside any capture, the graph's launches wait for e.
func (s Stream) Wait(e Event) error { return graph.Event(e).Precede(heap.Stream(s)) }

// Done reports whether the work before the event has finished.
func (e Event) Done() (bool, error) { return graph.Event(e).Done() }

// Wait blocks until the event is done or ctx ends.
func (e Event) Wait(ctx context.Context) error { return graph.Event(e).Wait(ctx) }
