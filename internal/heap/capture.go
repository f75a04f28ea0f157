package heap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/history"
	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// Capture captures the work that body queues on s. However body ends, the stream
// is left running and, unless a graph is returned, everything is as it was.
func Capture(ctx context.Context, s Stream, pool *Handle, body func(*Graph) error) (*Graph, error) {
	if err := checkContext(ctx); err != nil {
		return nil, err
	}
	if err := cmp.Or(context.Cause(ctx), s.running("begin another capture")); err != nil {
		return nil, err
	}
	g, err := pool.newGraph(s, false)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, g.reportOverdue)()
	done := false
	defer func() { // also on a panic or Goexit
		if !done {
			g.abort()
		}
	}()

	if err = g.origin.line.Freeze(); err == nil {
		g.parts[0].froze = true
		err = g.beginPiece()
	}
	if err == nil {
		err = body(g)
	}
	if err = cmp.Or(err, g.broken, context.Cause(ctx)); err == nil {
		err = g.endPiece(nil)
	}
	if err == nil {
		err = g.finish()
	}
	if err != nil {
		return nil, fmt.Errorf("gpumem: capture %q: %w", g.name.Load(), err)
	}
	done = true
	return g, nil
}

// newGraph registers an open capture.
func (p *Handle) newGraph(s Stream, external bool) (*Graph, error) {
	caller := history.Caller()
	if err := p.lock(); err != nil {
		return nil, err
	}
	defer p.unlock()
	h, st := p.pool.heap, s.state
	switch {
	case h != st.heap:
		return nil, fault.ErrOtherAllocator
	case !p.pool.account.Awake():
		return nil, fault.ErrAsleep
	case st.announced.Load() != nil:
		return nil, fmt.Errorf("%w: a capture is announced on this stream", fault.ErrCapturing)
	}
	h.lastGraph++
	g := &Graph{
		heap: h, pool: p.pool, id: h.lastGraph, began: time.Now(), caller: caller,
		origin: st, external: external, holds: map[hold]bool{}, needs: []*Pool{p.pool}, era: h.era.Inc(),
	}
	g.use, _ = p.use.Acquire(pools.Capture) // handles are released under the lock that we hold
	g.name.Store(p.pool.name)
	g.partOf(st)
	if external {
		st.announced.Store(g)
	}
	h.graphs[g.id], p.pool.graphs[g], h.captures = g, struct{}{}, append(h.captures, g)
	h.device.CountCapture(1)
	// Any stream may be forked into the capture by raw calls, and no event can
	// then be recorded on it. One that cannot be sealed now is only slower to
	// give up its memory.
	for _, f := range h.leases.fences() {
		if f.Line != st.line || external {
			_ = f.Seal()
		}
	}
	g.log(snapshot.BeginCapture, st)
	return g, nil
}

// SetName names an open capture.
func (g *Graph) SetName(name string) error {
	return g.whileCapturing(func() error {
		g.name.Store(name)
		return nil
	})
}

func (g *Graph) reportOverdue() {
	g.overdue.Store(true)
	g.heap.device.Log.Warn("gpumem: a capture is still open after its context ended",
		"capture", g.name.Load(), "pool", g.pool.name, "age", time.Since(g.began).Round(time.Millisecond), "began", g.caller.String())
}

// beginPiece starts the driver's capture. Relaxed mode ties it to no thread, and
// lets no other thread's call break it.
func (g *Graph) beginPiece() error {
	h, raw := g.heap, g.origin.line.Raw
	var info cuda.CaptureInfo
	err := h.device.Do(func() (err error) {
		if err = h.device.Driver.StreamBeginCapture(raw, cuda.CaptureRelaxed); err == nil {
			g.inDriver = true
			info, err = h.device.Driver.StreamGetCaptureInfo(raw, nil)
		}
		return err
	})
	h.mu.Lock()
	defer h.mu.Unlock()
	g.driverID, g.era = info.ID, h.era.Inc()
	g.origin.part.Store(g.parts[0])
	return err
}

// endPiece ends the driver's capture and adds what it caught to the graph.
func (g *Graph) endPiece(then func(Stream) error) error {
	d := &g.heap.device
	var graph cuda.Graph
	err := d.Do(func() (err error) {
		graph, err = d.Driver.StreamEndCapture(g.origin.line.Raw)
		return err
	})
	if err != nil {
		return err
	}
	g.inDriver = false
	defer d.Undo(func() error { return d.Driver.GraphDestroy(graph) })
	if err := g.keepOperands(graph); err != nil {
		return err
	}
	var exec cuda.GraphExec
	err = d.Do(func() (err error) {
		exec, err = cuda.InstantiateCaptured(d.Driver, graph, g.origin.line.Raw)
		return err
	})
	if err != nil {
		return fmt.Errorf("instantiate: %w", err)
	}
	g.heap.mu.Lock()
	defer g.heap.mu.Unlock()
	g.pieces = append(g.pieces, piece{exec, then})
	g.leavePiece(false)
	return nil
}

// leavePiece lets the forked streams run again. All of a piece's work comes
// before the next piece's. The caller holds mu.
func (g *Graph) leavePiece(last bool) {
	g.driverID = 0
	for _, p := range g.parts {
		p.lane.Abandon(last)
		if p.stream != g.origin || last {
			p.stream.part.CompareAndSwap(p, nil)
			if p.froze {
				p.stream.line.Thaw()
			}
			p.froze = false
		}
	}
	g.dropHolds(false)
}

// Split ends a piece and begins the next. Each launch runs then between the two.
func (g *Graph) Split(then func(Stream) error) error {
	if g.external {
		return fmt.Errorf("%w: other code's capture cannot be split", fault.ErrUnsupported)
	}
	if err := g.whileCapturing(func() error { return g.broken }); err != nil {
		return err
	}
	if g.broken = g.endPiece(then); g.broken == nil {
		g.broken = g.beginPiece()
	}
	return g.broken
}

// finish turns the capture into a graph. After an error the caller aborts.
func (g *Graph) finish() error {
	h := g.heap
	if err := h.lock(); err != nil {
		return err
	}
	defer h.mu.Unlock()
	for _, p := range g.declared {
		if err := g.holdAll(p); err != nil {
			return err
		}
	}
	if g.external { // its launches follow the stream's work so far
		if err := g.before.Order(g.origin.line); err != nil {
			return err
		}
	}
	if g.window != nil {
		if err := g.settle(); err != nil {
			return err
		}
	}
	g.leave(live)
	g.use.Finish()
	g.users.Store(1)
	return nil
}

func (g *Graph) settle() error {
	var outputs pages.Units
	for _, c := range g.caches {
		c.locked(func() {
			for i := range c.LiveBlocks() {
				if c.Kind == snapshot.Window && !c.Transient(i) {
					c.Backing(i, func(span segments.Span) { outputs.Add(g.window.Range.Run(span)) })
				}
			}
		})
	}
	h, step := g.heap, g.window.Settle(outputs)
	return h.satisfy(demand{size: int64(outputs.Len()) * pages.UnitSize, pool: g.pool, stream: g.origin.line.ID, try: func(bool) error {
		h.sweep(nil, true)
		return step()
	}})
}

// leave ends the capture, and hands its buffers to their streams. The caller
// holds mu.
func (g *Graph) leave(next phase) {
	h := g.heap
	g.leavePiece(true)
	for _, c := range g.caches {
		c.locked(func() {
			if next == closed {
				c.freeAll()
			}
			c.Drain()
			c.SetLine(c.stream.line)
			c.inCapture = false
		})
	}
	g.phase, g.parts, g.declared = next, nil, nil
	g.origin.announced.CompareAndSwap(g, nil)
	h.captures = slices.DeleteFunc(h.captures, func(other *Graph) bool { return other == g })
	h.device.CountCapture(-1)
	g.log(snapshot.EndCapture, g.origin)
}

func (c *cache) freeAll() {
	for i := range c.LiveBlocks() {
		c.End(i, c.At(i))
	}
}

// abort unwinds a capture that failed.
func (g *Graph) abort() {
	h := g.heap
	if g.inDriver {
		h.device.Undo(g.stopDriver)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	g.leave(closed)
	for _, b := range g.lasting {
		b.cache.locked(func() {
			if block := b.cache.Block(b.ref); block != nil {
				b.cache.End(b.ref.Index(), block)
			}
		})
	}
	g.destroy()
}

// stopDriver ends the driver's capture, if a failed end has not done so.
func (g *Graph) stopDriver() error {
	d, raw := g.heap.device.Driver, g.origin.line.Raw
	if status, err := d.StreamIsCapturing(raw); err != nil || status == cuda.CaptureNone {
		return err
	}
	graph, err := d.StreamEndCapture(raw)
	switch {
	case err == nil:
		g.heap.device.Undo(func() error { return d.GraphDestroy(graph) })
	case errors.Is(err, cuda.ErrCaptureInvalidated), errors.Is(err, cuda.ErrCaptureUnjoined):
	default:
		return err
	}
	return nil
}
