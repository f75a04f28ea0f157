package capture

import (
	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/internal/graph"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
)

// CallerOrdered makes a graph pool that works as PyTorch's do: other code captures and
// launches the graphs, and the graphs share memory. The pool has one set of free blocks for
// each stream. A freed block can be reused at once, by any capture on that stream or by
// [Pool.Alloc], and each launch rewrites all the memory that its capture allocated. The caller
// must order the launches so that none overwrites data that is still needed.
//
// Until its last handle and graph are closed, the pool keeps all its memory at the same
// addresses, even when memory is short. It works with [Announce] but not with [Run], has no
// lasting or transient buffers, and can sleep only with [alloc.Sleepable].
func CallerOrdered() alloc.PoolOption { return func(o *heap.PoolOptions) { o.Ordered = true } }

// Alloc allocates from a [CallerOrdered] pool, whether s is running or capturing.
func (p *Pool) Alloc(s alloc.Stream, size int64) (alloc.Buffer, error) {
	part, err := heap.Stream(s).Route()
	if err != nil {
		return alloc.Buffer{}, err
	}
	b, err := (*graph.Pool)(p).Alloc(heap.Stream(s), part, arena.Request{N: size})
	return alloc.Buffer(b), err
}

// Place is a buffer's stream, address and size. It is a plain value that holds no memory.
type Place graph.Place

// PlaceOf returns the place of a live buffer of a [CallerOrdered] pool. For a view it
// returns that of the whole buffer.
func (p *Pool) PlaceOf(b alloc.Buffer) (Place, error) {
	place, err := (*graph.Pool)(p).PlaceOf(heap.Buffer(b))
	return Place(place), err
}

// AllocAt returns a new buffer at a place that [Pool.PlaceOf] returned for this pool, and
// leaves the bytes there as they are. If another stream is still using a buffer that was freed
// there, AllocAt waits for that work. If a buffer there is still live, or is kept by another
// pool's graph, the error is [alloc.ErrBusy].
func (p *Pool) AllocAt(place Place) (alloc.Buffer, error) {
	b, err := (*graph.Pool)(p).AllocAt(graph.Place(place))
	return alloc.Buffer(b), err
}

// ReleaseInputs stops the present and future graphs of a [CallerOrdered] pool from keeping
// other pools' buffers alive once their captures have ended. It is for callers that check a
// graph's inputs themselves before each launch.
func (p *Pool) ReleaseInputs() error { return (*graph.Pool)(p).ReleaseInputs() }
