package graph

import (
	"fmt"
	"sync"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/graph/nodes"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/snapshot"
)

// Foreign is the memory of a graph that other code captures and launches.
type Foreign struct {
	capture *Capture
	ending  sync.Mutex // makes the capture end once
}

// Announce prepares for a capture that other code begins on s.
func Announce(s heap.Stream, pool *Pool) (*Foreign, error) {
	if err := s.Check(); err != nil {
		return nil, err
	}
	c, err := pool.begin(s, heap.Foreign)
	if err != nil {
		return nil, err
	}
	return &Foreign{capture: c}, nil
}

func (*Foreign) busy() bool               { return false }
func (*Foreign) describe(*snapshot.Graph) {}

// Launches returns a fence for every stream that we know, since the graph may have been
// launched on any of them. If it was captured on a stream with undeclared uses, it returns a
// fence for the whole device, to cover unknown streams too.
func (f *Foreign) Launches() timeline.Fences {
	h := f.capture.set.heap
	if f.capture.origin.Line.Undeclared {
		return timeline.Fences{h.Device.Whole().Now()}
	}
	return h.Device.Fences()
}

// Capture returns the capture, whose methods fail if it has ended or f is nil or zero.
func (f *Foreign) Capture() *Capture {
	if f == nil {
		return nil
	}
	return f.capture
}

// End is called once other code's capture has ended. graph is the result, or 0 if the caller
// does not have it.
func (f *Foreign) End(graph cuda.Graph) error {
	c := f.Capture()
	if c.zero() {
		return errZero
	}
	f.ending.Lock()
	defer f.ending.Unlock()
	err := c.checkDriverEnded()
	if err != nil {
		return err
	}
	if graph != 0 {
		err = c.keepOperands(graph)
	} else {
		err = c.keepFreed(nodes.AllMemory)
	}
	if err == nil {
		err = c.finish(f)
	}
	if err != nil {
		c.abort()
	}
	return err
}

// Open reports whether the capture is still open: neither End nor Close has ended it.
func (f *Foreign) Open() bool { return f.capture.checkOpen() == nil }

// CheckAwake fails if a launch would touch memory that is asleep. The capture must have ended.
func (f *Foreign) CheckAwake() error { return f.capture.checkAwake() }

// Close closes the graph, or gives up on its capture.
func (f *Foreign) Close() error {
	if f.Capture().zero() {
		return errZero
	}
	return f.CloseAfter(f.Launches())
}

// CloseAfter is like Close, for a caller that knows that last follows all the graph's launches.
func (f *Foreign) CloseAfter(last timeline.Fences) error {
	c := f.capture
	f.ending.Lock()
	defer f.ending.Unlock()
	device := c.set.heap.Device
	if !c.ended { // only this type's methods end it
		if err := c.checkDriverEnded(); err != nil && device.Failure() == nil {
			return err
		}
		c.abort()
		return device.Failure()
	}
	return c.set.heap.Exclusive(func(st *heap.State) error {
		if c.stage == nil {
			return errClosed
		}
		c.destroy(st, last)
		return device.Failure()
	})
}

func (c *Capture) checkDriverEnded() error {
	return c.whileOpen(func() error {
		capturing, err := c.origin.Line.Capturing()
		if capturing {
			return fmt.Errorf("%w: the other code has not ended its capture", fault.ErrCapturing)
		}
		return err
	})
}
