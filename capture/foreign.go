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

// Announce says that other code is about to capture one graph on s. While it
// does, Alloc on s and its forks draws on pool, as under [Run]. The allocator
// cannot order that graph's launches, so it shares no scratch with others unless
// pool is [CallerOrdered]. One thread at a time may add work to the capture.
func Announce(s alloc.Stream, pool *Pool) (*Foreign, error) {
	f, err := graph.Announce(heap.Stream(s), (*graph.Pool)(pool))
	return (*Foreign)(f), err
}

// Scope returns the open capture, for declaring what it uses.
func (f *Foreign) Scope() *Scope { return (*Scope)(f.inner().Capture()) }

// End says that the capture has ended. Call it before the first launch, and launch
// on the announced stream or after its work so far.
//
// captured is read for the buffers that it uses. Pass 0 if you do not have it: then
// only those noted, declared or freed during the capture are kept. If End fails
// other than with [alloc.ErrCapturing], the graph must not be launched.
func (f *Foreign) End(captured cuda.Graph) error { return f.inner().End(captured) }

// Close says that the graph will not be launched again. Its memory is reused after the
// work so far of every stream of the allocator. Launches on any other stream must have
// finished, unless the announced stream has [alloc.UndeclaredUses]. Before End, Close gives the
// capture up and, unless its pool is [CallerOrdered], frees its buffers.
func (f *Foreign) Close() error { return f.inner().Close() }
