package capture

import (
	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/graph"
	"github.com/gpumem/gpumem/internal/heap"
)

// Foreign is the memory of a graph that other code captures and launches.
type Foreign graph.Foreign

func (f *Foreign) inner() *graph.Foreign { return (*graph.Foreign)(f) }

// Announce tells the allocator that other code is about to capture one graph on s. During that
// capture, Alloc on s and on streams forked from s allocates from pool, as under [Run]. The
// allocator cannot order the graph's launches, so the graph shares no scratch memory with
// others unless pool is [CallerOrdered]. One thread at a time may add work to the capture.
func Announce(s alloc.Stream, pool *Pool) (*Foreign, error) {
	f, err := graph.Announce(heap.Stream(s), (*graph.Pool)(pool))
	return (*Foreign)(f), err
}

// Scope returns the open capture, for declaring what it uses.
func (f *Foreign) Scope() *Scope { return (*Scope)(f.inner().Capture()) }

// End tells the allocator that the capture has ended. Call it before the first launch. Launch
// on the announced stream, or on a stream that waits for that stream's work so far.
//
// End reads the nodes of captured to find the buffers that the graph uses. Pass 0 if you do not have
// the graph: End then keeps only the buffers that were given to On, declared or freed during the
// capture. If End fails with any error but [alloc.ErrCapturing], the graph must not be launched.
func (f *Foreign) End(captured cuda.Graph) error { return f.inner().End(captured) }

// Close tells the allocator that the graph will not be launched again. The graph's memory is
// reused after the work queued so far on every stream of the allocator. Launches on any other
// stream must have finished, unless the announced stream has [alloc.UndeclaredUses].
//
// If End has not been called, Close abandons the capture and, unless the pool is
// [CallerOrdered], frees the capture's buffers.
func (f *Foreign) Close() error { return f.inner().Close() }
