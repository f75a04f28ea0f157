package capture

import (
	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/internal/graph"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
)

// CallerOrdered makes a graph pool for other code's graphs that share memory, as PyTorch's
// do. The pool has one set of free blocks for each stream. A freed block is reused at once,
// by any capture on that stream or by [Pool.Alloc], and each launch rewrites all that its
// capture allocated. It is the caller who keeps launches from overwriting what is still needed.
//
// Until its last handle and graph are closed, the pool keeps all its memory at the same
// addresses, even under pressure. It takes [Announce] and not [Run], has no lasting or
// transient buffers, and can sleep only with [alloc.Sleepable].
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

// AllocAt returns a new buffer at a place of this pool, and leaves the bytes there as they
// are. If a buffer that was freed there is still in use on another stream, it waits for that
// work. If one is live, or held by another pool's graph, the error is [alloc.ErrBusy].
func (p *Pool) AllocAt(place Place) (alloc.Buffer, error) {
	b, err := (*graph.Pool)(p).AllocAt(graph.Place(place))
	return alloc.Buffer(b), err
}

// ReleaseInputs makes the graphs of a [CallerOrdered] pool, present and future, keep no buffer
// of other pools alive once their captures have ended. It is for callers that check a graph's
// inputs before each launch.
func (p *Pool) ReleaseInputs() error { return (*graph.Pool)(p).ReleaseInputs() }
