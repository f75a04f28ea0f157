package graph

import (
	"cmp"
	"context"
	"fmt"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/snapshot"
)

// Event is a point in a stream's work, running or captured. The stream's timeline owns the
// driver's event behind it, so there is nothing to destroy.
type Event struct {
	heap    *heap.Heap
	fence   timeline.Fence
	capture *Capture // set if it was recorded in that capture
}

// partIn returns the stream's part in a capture, or nil.
func partIn(s heap.Stream) (*part, error) {
	routed, err := s.Route()
	p, _ := routed.(*part)
	return p, err
}

// Record returns an event after the stream's work so far.
func Record(s heap.Stream) (Event, error) {
	p, err := partIn(s)
	if err != nil {
		return Event{}, err
	}
	e := Event{heap: s.Heap(), fence: s.Entry().Line.Now()}
	if p != nil {
		e.fence, e.capture = p.lane.Now(), p.capture
	}
	if err := e.fence.Seal(); err != nil {
		return Event{}, fmt.Errorf("gpumem: record an event: %w", err)
	}
	return e, nil
}

var errCapturedEvent = fmt.Errorf("%w: the event was recorded in a capture", fault.ErrOutsideCapture)

func (e Event) checkOnHost() error {
	switch {
	case e.heap == nil:
		return nil
	case e.capture != nil:
		return errCapturedEvent
	}
	return e.heap.Err()
}

// Done reports whether the event's work has finished.
func (e Event) Done() (bool, error) {
	if err := e.checkOnHost(); err != nil {
		return false, err
	}
	return e.fence.Poll()
}

// Wait waits for the event's work on the host.
func (e Event) Wait(ctx context.Context) error {
	if err := cmp.Or(fault.RequireContext(ctx), e.checkOnHost()); err != nil {
		return err
	}
	return e.fence.Wait(ctx)
}

// Precede makes the later work of s wait for the event, on the device.
func (e Event) Precede(s heap.Stream) error {
	p, err := partIn(s)
	switch {
	case err != nil:
		return err
	case e.capture != nil:
		return e.capture.waitInside(s, p, e.fence)
	case p != nil:
		return p.capture.waitOutside(e.fence)
	}
	if e.heap == s.Heap() && e.fence.Line != s.Entry().Line {
		e.heap.Events.Add(snapshot.Event{Action: snapshot.Wait, Stream: s.ID(), Addr: uint64(e.fence.Line.ID)})
	}
	return e.fence.Order(s.Entry().Line)
}

// waitInside makes s wait for a fence of the capture. p is the part that s has in a capture,
// or nil, in which case the wait forks s into this one.
func (c *Capture) waitInside(s heap.Stream, p *part, fence timeline.Fence) error {
	if s.Heap() != c.set.heap {
		return fault.ErrOtherAllocator
	}
	return c.whileOpen(func() error {
		if fence.Passed() || p != nil && p.capture != c {
			return errCapturedEvent
		}
		if p != nil || c.foreign() {
			return fence.Order(c.partOf(s.Entry()).lane)
		}
		fork := c.partOf(s.Entry())
		if err := fork.freeze(); err != nil {
			return err
		}
		if err := fence.Order(fork.lane); err != nil {
			fork.leave()
			return err
		}
		fork.join()
		return nil
	})
}

// waitOutside makes the graph's launches wait for work from outside the capture. Making the
// capturing stream itself wait would break the capture.
func (c *Capture) waitOutside(fence timeline.Fence) error {
	return c.whileOpen(func() error {
		c.before.Add(fence)
		return nil
	})
}
