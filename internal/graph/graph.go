package graph

import (
	"cmp"
	"context"
	"fmt"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/graph/launch"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/stream/lease"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/snapshot"
)

// Graph is a graph that we captured, and can launch.
type Graph struct {
	*footprint

	closed    atomic.Bool  // Close has been called
	users     atomic.Int32 // 1 until Close, plus 1 for each launch in progress
	launching atomic.Bool  // its launch has the pool's turn
	count     atomic.Int64
}

func (g *Graph) zero() bool                   { return g == nil || g.footprint == nil }
func (g *Graph) busy() bool                   { return g.launching.Load() }
func (g *Graph) describe(out *snapshot.Graph) { out.Launches = g.count.Load() }

// Launches implements [heap.Launcher].
func (g *Graph) Launches() timeline.Fences { return timeline.Fences{g.member.Last()} }

// ID returns the graph's number, or 0 if it is nil or zero.
func (g *Graph) ID() snapshot.GraphID {
	if g.zero() {
		return 0
	}
	return g.id
}

// Launch queues the graph on s, after the pool's earlier launches. ctx can cancel only the
// wait for the pool's turn.
func (g *Graph) Launch(ctx context.Context, s heap.Stream) error {
	if err := cmp.Or(fault.RequireContext(ctx), s.Running("launch a graph")); err != nil {
		return err
	}
	switch {
	case g.zero():
		return errZero
	case s.Heap() != g.set.heap:
		return cmp.Or(g.set.heap.Err(), fault.ErrOtherAllocator)
	case !g.addUser():
		return errClosed
	}
	defer g.dropUser()
	if err := g.turn.Take(ctx, g.pool.Name, s.Entry().Line); err != nil {
		return fmt.Errorf("gpumem: launch %q: %w", g.name.Load(), err)
	}
	defer g.turn.Give()
	// Close and Sleep change their state and then look for launches. A launch counts
	// itself and then reads their state, so one of the two always sees the other.
	g.launching.Store(true)
	defer g.launching.Store(false)
	if err := g.checkLaunchable(); err != nil {
		return err
	}
	return g.queue(s)
}

func (g *Graph) checkLaunchable() error {
	if err := g.set.heap.Admit(); err != nil {
		return err
	}
	if g.closed.Load() {
		return errClosed
	}
	return g.checkAwake()
}

// checkAwake fails if a pool that the graph uses is not awake. The capture must have ended.
func (f *footprint) checkAwake() error {
	for _, needed := range f.needs {
		if !needed.Awake() {
			return fmt.Errorf("%w: the graph uses pool %q", fault.ErrAsleep, needed.Name)
		}
	}
	return nil
}

// queue queues the pieces, and runs the eager work between them. The caller has the turn.
func (g *Graph) queue(s heap.Stream) error {
	line := s.Entry().Line
	err := admit(g.pieces[0].reads, line)
	if err == nil {
		err = g.before.Order(line)
	}
	if err == nil { // last, since it makes the pool's transient outputs stale
		err = g.member.Begin(line)
	}
	if err != nil {
		return fmt.Errorf("gpumem: order a launch of %q: %w", g.name.Load(), err)
	}
	g.before = nil
	defer g.launched(s.Entry()) // also if only some pieces were queued
	for _, piece := range g.pieces {
		if err := g.queuePiece(piece, s); err != nil {
			return fmt.Errorf("gpumem: launch %q: %w", g.name.Load(), err)
		}
	}
	return nil
}

func (g *Graph) queuePiece(piece piece, s heap.Stream) error {
	line := s.Entry().Line
	if err := admit(piece.reads, line); err != nil {
		return err
	}
	// Check the reads again after the launch, since another goroutine's launch may have
	// overwritten those outputs meanwhile.
	if err := cmp.Or(line.Launch(piece.exec), admit(piece.reads, line)); err != nil || piece.then == nil {
		return err
	}
	g.member.Queued(line.Now()) // the eager work may free a buffer of a pool given to KeepPool, which must wait for this piece
	return cmp.Or(g.turn.Eager(line, func() error { return piece.then(s) }), s.Running("go on with a launch"))
}

// admit lets line read the transient outputs of some graphs.
func admit(sources []*launch.Member, line *timeline.Timeline) (err error) {
	for _, source := range sources {
		err = cmp.Or(err, source.Admit(line))
	}
	return err
}

func (g *Graph) launched(stream *lease.Stream) {
	g.member.QueuedOn(stream.Line)
	g.count.Inc()
	g.log(snapshot.Launch, stream)
}

// Close destroys the graph. Launches that are queued still run.
func (g *Graph) Close() error {
	if g.zero() {
		return errZero
	}
	if err := g.set.heap.Err(); err != nil {
		return err
	}
	if g.closed.Swap(true) {
		return errClosed
	}
	g.dropUser()
	return g.set.heap.Device.Failure()
}

// addUser keeps the graph from being destroyed until dropUser. It returns false if the graph
// is being destroyed already.
func (g *Graph) addUser() bool {
	for n := g.users.Load(); n > 0; n = g.users.Load() {
		if g.users.CompareAndSwap(n, n+1) {
			return true
		}
	}
	return false
}

func (g *Graph) dropUser() {
	if g.users.Dec() == 0 {
		_ = g.set.heap.Exclusive(func(st *heap.State) error { // a heap that has failed is left to its Close
			g.destroy(st, g.Launches())
			return nil
		})
	}
}
