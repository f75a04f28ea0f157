package graph

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/graph/launch"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// A piece is one of the driver's graphs, with any eager work that follows it. [Capture.Split]
// cuts a capture into pieces.
type piece struct {
	exec  cuda.GraphExec
	reads []*launch.Member // the graphs whose transient outputs it, or an earlier piece, uses
	then  func(heap.Stream) error
}

// Run captures the work that body queues on s. However body ends, the stream is no longer
// capturing afterwards. If Run returns no graph, it has undone everything.
func Run(ctx context.Context, s heap.Stream, pool *Pool, body func(*Capture) error) (*Graph, error) {
	if err := fault.RequireContext(ctx); err != nil {
		return nil, err
	}
	if err := cmp.Or(context.Cause(ctx), s.Running("begin another capture")); err != nil {
		return nil, err
	}
	c, err := pool.begin(s, heap.Recorded)
	if err != nil {
		return nil, err
	}
	c.ctx = ctx
	defer context.AfterFunc(ctx, c.reportOverdue)()
	done := false
	defer func() { // also on a panic or Goexit
		if !done {
			c.stopRecording()
			c.abort()
		}
	}()
	g, err := c.record(body)
	if err != nil {
		return nil, fmt.Errorf("gpumem: capture %q: %w", c.name.Load(), err)
	}
	done = true
	return g, nil
}

func (c *Capture) record(body func(*Capture) error) (*Graph, error) {
	err := c.whileOpen(func() error { return c.parts[0].freeze() })
	if err == nil {
		err = c.recordPiece()
	}
	if err == nil {
		err = body(c)
	}
	if err = cmp.Or(err, c.broken, context.Cause(c.ctx)); err == nil {
		err = c.instantiatePiece(nil)
	}
	if err != nil {
		return nil, err
	}
	g := &Graph{footprint: c.footprint}
	g.users.Store(1)
	return g, c.finish(g)
}

func (c *Capture) reportOverdue() {
	c.overdue.Store(true)
	c.set.heap.Device.Log.Warn("gpumem: a capture is still open after its context ended",
		"capture", c.name.Load(), "pool", c.pool.Name, "age", time.Since(c.began).Round(time.Millisecond), "began", c.caller.String())
}

// recordPiece starts the driver's capture. Relaxed mode ties it to no thread, and
// lets no other thread's call break it.
func (c *Capture) recordPiece() error {
	d, raw := c.set.heap.Device, c.origin.Line.Raw
	var info cuda.CaptureInfo
	err := d.Do(func() (err error) {
		if err = d.Driver.StreamBeginCapture(raw, cuda.CaptureRelaxed); err == nil {
			c.inDriver = true
			info, err = d.Driver.StreamGetCaptureInfo(raw, nil)
		}
		return err
	})
	c.set.locked(func() {
		c.driverID, c.allRead = info.ID, false
		c.parts[0].join()
	})
	c.asking.Lock()
	defer c.asking.Unlock()
	c.askable = err == nil
	return err
}

// instantiatePiece ends the driver's capture, and adds the result to the graph as a piece.
func (c *Capture) instantiatePiece(then func(heap.Stream) error) error {
	d := c.set.heap.Device
	graph, err := timeline.Call(d, c.endInDriver)
	if err != nil {
		return err
	}
	c.inDriver = false
	defer d.Undo(func() error { return d.Driver.GraphDestroy(graph) })
	if err := c.keepOperands(graph); err != nil {
		return err
	}
	c.endPiece(false) // first, since instantiating is slow, and other streams need their freed memory
	exec, err := timeline.Call(d, func() (cuda.GraphExec, error) { return cuda.InstantiateCaptured(d.Driver, graph, c.origin.Line.Raw) })
	if err != nil {
		return fmt.Errorf("instantiate: %w", err)
	}
	made := piece{exec: exec, then: then}
	c.set.locked(func() { made.reads = c.reads })
	c.set.heap.Inspect(func(*heap.State) { c.pieces = append(c.pieces, made) })
	return nil
}

// Split ends the current piece and begins the next. Each launch calls the function then
// between the two pieces.
func (c *Capture) Split(then func(heap.Stream) error) error {
	if !c.zero() && c.foreign() {
		return fmt.Errorf("%w: other code's capture cannot be split", fault.ErrUnsupported)
	}
	if err := c.whileOpen(func() error { return c.broken }); err != nil {
		return err
	}
	if c.broken = c.instantiatePiece(then); c.broken == nil {
		c.broken = c.recordPiece()
	}
	return c.broken
}

// stopRecording ends the driver's capture, if a failed end has not done so.
func (c *Capture) stopRecording() {
	if !c.inDriver {
		return
	}
	d, raw := c.set.heap.Device, c.origin.Line.Raw
	d.Undo(func() error {
		if status, err := d.Driver.StreamIsCapturing(raw); err != nil || status == cuda.CaptureNone {
			return err
		}
		graph, err := c.endInDriver()
		switch {
		case err == nil:
			d.Undo(func() error { return d.Driver.GraphDestroy(graph) })
		case errors.Is(err, cuda.ErrCaptureInvalidated), errors.Is(err, cuda.ErrCaptureUnjoined):
		default:
			return err
		}
		return nil
	})
}

// endInDriver is cuStreamEndCapture, inside Do.
func (c *Capture) endInDriver() (cuda.Graph, error) {
	c.asking.Lock()
	defer c.asking.Unlock()
	c.askable = false
	return c.set.heap.Device.Driver.StreamEndCapture(c.origin.Line.Raw)
}
