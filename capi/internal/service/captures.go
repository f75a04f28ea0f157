//go:build linux

package service

import (
	"errors"
	"fmt"
	"sync"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	graphs "github.com/gpumem/gpumem/internal/graph"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// A graph is a CUDA graph that the C caller captures and launches by itself.
type graph struct {
	object
	*graphs.Foreign
	pool *pool
	// open is non-nil until the capture ends. Changing it takes both ending and the device's lock.
	open   *openCapture
	ending sync.Mutex
	// finished is set if GraphFinished was called before the capture ended.
	finished bool
}

// BeginCapture announces a capture.
func (s *Service) BeginCapture(on Stream, into ID) (id ID, err error) {
	d, err := s.open(on.Device)
	if err != nil {
		return 0, err
	}
	defer d.heap.Device.ExpectCapture()()
	d.countCapture()
	err = d.locked(func() error {
		p, err := d.pool(into)
		if err == nil {
			err = p.require(GraphPool)
		}
		if err != nil {
			return err
		}
		st, open, err := d.visitToCapture(on)
		if err != nil {
			return err
		}
		defer st.leave()
		foreign, err := graphs.Announce(st.lease, p.graphs)
		if err != nil {
			return errors.Join(err, d.closeCapture(open))
		}
		g := &graph{object: d.newObject(), Foreign: foreign, pool: p, open: open}
		id, p.captured = g.id, true
		p.unshelved.Store(true)
		p.adopt(id, g)
		return nil
	})
	if err != nil {
		s.captures.Dec()
	}
	return id, err
}

func errNoCapture(id ID) error {
	return fmt.Errorf("%w: no capture with id %d is open", alloc.ErrInvalid, id)
}

// EndCapture records that a capture has ended. made is the resulting graph, or 0 if the capture failed or the
// graph is gone.
func (s *Service) EndCapture(id ID, made cuda.Graph) error {
	g, err := objectOf[*graph](s, id, errNoCapture)
	if err != nil {
		return err
	}
	g.ending.Lock()
	defer g.ending.Unlock()
	if g.open == nil {
		return errNoCapture(id)
	}
	// The graph may hold a peer's buffer that C has reused, so the core must first hear of that reuse.
	for peer := range g.device.peers {
		peer.runJobs()
	}
	err = g.End(made) // End may wait for the device, so it runs without the device's lock
	if errors.Is(err, alloc.ErrCapturing) && g.Open() {
		return err
	}
	g.device.mu.Lock()
	defer g.device.mu.Unlock()
	open := g.open
	g.open = nil
	s.captures.Dec()
	switch {
	case g.Open(): // the driver would not say whether its capture has ended
		err = errors.Join(err, g.closeAfter(nil))
	case err != nil: // End has already closed the graph
		g.pool.forget(id)
	case g.finished:
		err = g.closeAfter(nil)
	case g.pool.opens == 0:
		err = g.closeWithPool()
	}
	return errors.Join(err, g.device.closeCapture(open))
}

// GraphFinished arranges for the next call about the graph's device to close the graph. It makes no driver
// call, so a CUDA user object's destructor may call it.
func (s *Service) GraphFinished(id ID) {
	stored, _ := s.objects.Load(id)
	g, ok := stored.(*graph)
	if !ok {
		return
	}
	g.device.soon(func() error {
		switch {
		case g.pool.members[id] == nil: // the graph was closed with its pool
		case g.open != nil:
			g.finished = true
		default:
			return g.closeAfter(nil)
		}
		return nil
	})
}

// soon leaves a job for the device's next call, which runs it under the device's lock.
func (d *device) soon(job func() error) {
	d.later(func() error {
		d.mu.Lock()
		defer d.mu.Unlock()
		return job()
	})
	if !d.service.Standalone() { // the Go program may want the memory before C calls again
		go d.catchUp()
	}
}

func (g *graph) closeWithPool() error {
	if g.open != nil { // EndCapture will find the pool closed, and close the graph then
		return nil
	}
	return g.closeAfter(timeline.Fences{g.device.heap.Device.Whole().Now()})
}

// closeAfter closes a graph. All of its launches must come before the fences in last.
func (g *graph) closeAfter(last timeline.Fences) error {
	g.pool.forget(g.id)
	return g.CloseAfter(last)
}
