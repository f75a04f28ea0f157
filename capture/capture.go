package capture

import (
	"context"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/graph"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/snapshot"
)

// Run captures into a graph the work that body queues on s, and on streams that body forks
// from s with events and joins again. Nothing runs until [Graph.Launch].
//
// During the capture, Alloc on those streams allocates from pool. Buffers that body frees are
// the graph's scratch memory. Buffers that body leaves live are the graph's outputs: they can
// be used outside the graph once Run returns, each launch rewrites them, and you free them
// like any buffer. Drive the capture's streams from one goroutine at a time.
//
// If body fails, panics or breaks the capture, its buffers are freed and the streams stop
// capturing. If ctx ends while body is running, the capture is at once logged and marked
// overdue in snapshots, and it fails when body returns.
func Run(ctx context.Context, s alloc.Stream, pool *Pool, body func(*Scope) error) (*Graph, error) {
	if err := fault.Require("the body", body != nil); err != nil {
		return nil, err
	}
	g, err := graph.Run(ctx, heap.Stream(s), (*graph.Pool)(pool), func(c *graph.Capture) error { return body((*Scope)(c)) })
	return (*Graph)(g), err
}

// Scope is an open capture.
type Scope graph.Capture

func (c *Scope) inner() *graph.Capture { return (*graph.Capture)(c) }

// SetName names the capture and its graph in logs, errors and snapshots. Until
// then they have the pool's name.
func (c *Scope) SetName(name string) error { return c.inner().SetName(name) }

// Keep declares that the graph uses buffers, so that their memory is not reused while the
// graph lives. It is needed only for a buffer that the graph reaches through a pointer stored
// in device memory. The graph automatically keeps the buffers that are given to On with a
// capturing stream, and those whose addresses appear in its nodes' parameters.
func (c *Scope) Keep(buffers ...alloc.Buffer) error {
	for _, b := range buffers {
		if err := c.inner().Keep(heap.Buffer(b)); err != nil {
			return err
		}
	}
	return nil
}

// KeepPool calls Keep for every buffer that is live in pool now or when the capture ends. The
// graph may also use buffers that are allocated in pool later. When one of those is freed, its
// memory is reused only after the launches that were queued before the free.
func (c *Scope) KeepPool(pool *alloc.Pool) error { return c.inner().KeepPool((*heap.Handle)(pool)) }

// Transient leaves an output on the pages that the pool's graphs share. The output then costs
// no memory of its own, but is valid only until the pool's next launch. Call On again after
// each launch, so that the next launch waits for your reads. No other graph of the pool can
// use the output, and a use after another of its graphs has been launched fails with
// [alloc.ErrTransient].
func (c *Scope) Transient(output alloc.Buffer) error {
	return c.inner().MarkTransient(heap.Buffer(output))
}

// AllocLasting returns a lasting buffer: one in the graph's pool that never overlaps any
// graph's scratch memory. It is for data that is written once, outside the graph. Other
// streams can use the buffer at once.
func (c *Scope) AllocLasting(size int64) (alloc.Buffer, error) {
	b, err := c.inner().AllocLasting(arena.Request{N: size})
	return alloc.Buffer(b), err
}

// Eager splits the graph in two at this point, for work that cannot be captured. Eager does
// not call work. Each launch calls it between the two pieces, with the launch's stream. No
// other launch from the pool can come between the pieces, so if work starts one, that launch
// fails with [alloc.ErrBusy].
//
// Forked streams must have joined before the split. Buffers stay live across it, and work may
// use, on the stream that it is given, the addresses that On returned during the capture.
func (c *Scope) Eager(work func(alloc.Stream) error) error {
	if work == nil {
		return c.inner().Split(nil)
	}
	return c.inner().Split(func(s heap.Stream) error { return work(alloc.Stream(s)) })
}

// Graph is a captured graph, ready to launch.
type Graph graph.Graph

func (g *Graph) inner() *graph.Graph { return (*graph.Graph)(g) }

// ID returns the graph's number in snapshots.
func (g *Graph) ID() snapshot.GraphID { return g.inner().ID() }

// Launch queues the graph on s, which may be any stream of its allocator that is
// not capturing. On the device it follows the pool's earlier launches.
//
// While the pool is running lent work ([Pool.Lend]) or another launch's eager work
// ([Scope.Eager]), Launch waits on the host, with no time limit. After 2 s it logs a warning.
// If gpumem can see that this would deadlock, as when that work and this launch are on the
// same goroutine or stream, the error is [alloc.ErrBusy].
func (g *Graph) Launch(s alloc.Stream) error { return g.LaunchContext(context.Background(), s) }

// LaunchContext is like Launch, but stops waiting for the pool's other work when ctx ends. In
// that case it queues nothing.
func (g *Graph) LaunchContext(ctx context.Context, s alloc.Stream) error {
	return g.inner().Launch(ctx, heap.Stream(s))
}

// Close destroys the graph without waiting. Its scratch, and the freed buffers
// that it kept, are reused once its launches have finished. Its outputs stay
// valid until they are freed.
func (g *Graph) Close() error { return g.inner().Close() }
