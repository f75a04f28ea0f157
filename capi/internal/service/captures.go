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

// A graph is one that C captures and launches.
type graph struct {
	object
	*graphs.Foreign
	pool *pool
	// open is set until its capture ends. It changes under both ending and the device's lock.
	open   *openCapture
	ending sync.Mutex
	// finished is set if that was said of it before then.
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

// EndCapture is told that a capture has ended, and made a graph unless that is 0.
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
	for peer := range g.device.peers { // the graph may hold a buffer that C has reused
		peer.runJobs()
	}
	err = g.End(made) // it may wait for the device, so other calls must be free to go on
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
	case err != nil: // End has closed it
		g.pool.forget(id)
	case g.finished:
		err = g.closeAfter(nil)
	case g.pool.opens == 0:
		err = g.closeWithPool()
	}
	return errors.Join(err, g.device.closeCapture(open))
}

// GraphFinished has a graph closed by its device's next call. It makes no driver call.
func (s *Service) GraphFinished(id ID) {
	stored, _ := s.objects.Load(id)
	g, ok := stored.(*graph)
	if !ok {
		return
	}
	g.device.soon(func() error {
		switch {
		case g.pool.members[id] == nil: // it went with its pool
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
	if g.open != nil { // its end will find the pool closed
		return nil
	}
	return g.closeAfter(timeline.Fences{g.device.heap.Device.Whole().Now()})
}

// closeAfter closes a graph whose launches are all before last.
func (g *graph) closeAfter(last timeline.Fences) error {
	g.pool.forget(g.id)
	return g.CloseAfter(last)
}
