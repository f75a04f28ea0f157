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

// Run captures the work that body queues on s, and on streams that it forks from
// s by events and joins again. Nothing runs until [Graph.Launch].
//
// Meanwhile Alloc on those streams draws on pool. Buffers that body frees are
// scratch. Those that it leaves live are the graph's outputs: they can be used
// outside once Run returns, each launch rewrites them, and you free them like any
// buffer. Drive the capture's streams from one goroutine at a time.
//
// If body fails, panics or breaks the capture, its buffers are freed and the
// streams run again. If ctx ends first, the capture is logged and marked overdue
// in snapshots at once, and fails when body returns.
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

// Keep declares buffers that the graph uses. It is needed only for those that the
// graph reaches through a pointer stored in device memory: it keeps by itself
// those given to On with a capturing stream, and those whose addresses are in its
// nodes.
func (c *Scope) Keep(buffers ...alloc.Buffer) error {
	for _, b := range buffers {
		if err := c.inner().Keep(heap.Buffer(b)); err != nil {
			return err
		}
	}
	return nil
}

// KeepPool is Keep for every buffer that is live in pool now or when the capture ends.
// The graph may also use the pool's later buffers: one that is freed is reused only
// after the launches that were queued by then.
func (c *Scope) KeepPool(pool *alloc.Pool) error { return c.inner().KeepPool((*heap.Handle)(pool)) }

// Transient lets an output stay on the pool's shared pages, where it costs nothing
// but is valid only until the pool's next launch. Call On again after each launch,
// so that the next one waits for your reads. No other graph of the pool can use it,
// and a use after such a graph's launch is [alloc.ErrTransient].
func (c *Scope) Transient(output alloc.Buffer) error {
	return c.inner().MarkTransient(heap.Buffer(output))
}

// AllocLasting returns a buffer in the graph's pool that never overlaps any
// scratch, for data that is written once, outside the graph. Other streams can
// use it at once.
func (c *Scope) AllocLasting(size int64) (alloc.Buffer, error) {
	b, err := c.inner().AllocLasting(arena.Request{N: size})
	return alloc.Buffer(b), err
}

// Eager splits the graph here, for work that cannot be captured. It does not call
// work: each launch does, between the two pieces, with the launch's stream. No
// other launch from the pool comes between them, so one that work starts is [alloc.ErrBusy].
//
// Forks must have joined. Buffers live across the split, and work may use the
// addresses that On gave for them during the capture, on its stream.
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
// It waits for the pool's lent work, and for another launch that is in its eager work, however
// long they take. After 2 s it logs a warning. If gpumem can see that the work is waiting for
// this launch, as when both are on one goroutine or one stream, the error is [alloc.ErrBusy].
func (g *Graph) Launch(s alloc.Stream) error { return g.LaunchContext(context.Background(), s) }

// LaunchContext is Launch that stops waiting for other work when ctx ends. It has then queued nothing.
func (g *Graph) LaunchContext(ctx context.Context, s alloc.Stream) error {
	return g.inner().Launch(ctx, heap.Stream(s))
}

// Close destroys the graph without waiting. Its scratch, and the freed buffers
// that it kept, are reused once its launches have finished. Its outputs stay
// valid until they are freed.
func (g *Graph) Close() error { return g.inner().Close() }
