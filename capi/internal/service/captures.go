//go:build linux

package service

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	graphs "github.com/gpumem/gpumem/internal/graph"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// A graph is one that C captures and launches.
type graph struct {
	*capture.Foreign
	id     ID
	pool   *pool
	origin alloc.Stream
	// finished is set if that was said of it before its capture ended.
	capturing, finished bool
}

// BeginCapture announces a capture.
func (s *Service) BeginCapture(on Stream, into ID) (id ID, err error) {
	err = s.onDevice(on.Device, func(d *device) error {
		p, err := s.poolOn(d, into)
		if err != nil {
			return err
		}
		handle, err := p.forGraphs()
		if err != nil {
			return err
		}
		st, err := d.visitToCapture(on)
		if err != nil {
			return err
		}
		defer st.leave()
		foreign, err := capture.Announce(st.lease, handle)
		if err != nil {
			return errors.Join(err, d.leaveCaptureStreams())
		}
		d.keepForCapture(st)
		id = s.newID()
		g := &graph{Foreign: foreign, id: id, pool: p, origin: st.lease, capturing: true}
		s.graphs[id], p.graphs[g], p.captured, d.captures = g, struct{}{}, true, append(d.captures, g)
		s.captures++
		s.updateQueue()
		return nil
	})
	return id, err
}

// EndCapture is told that a capture has ended, and made a graph unless that is 0.
func (s *Service) EndCapture(id ID, made cuda.Graph) error {
	return s.locked(func() error {
		g := s.graphs[id]
		if g == nil || !g.capturing {
			return fmt.Errorf("%w: no capture with id %d is open", alloc.ErrInvalid, id)
		}
		err := g.End(made)
		if errors.Is(err, alloc.ErrCapturing) {
			return err
		}
		d := g.pool.device
		g.capturing, d.captures = false, slices.DeleteFunc(d.captures, func(other *graph) bool { return other == g })
		s.captures--
		s.updateQueue()
		if err != nil { // End has closed it
			s.forgetGraph(g)
		} else if g.finished {
			err = s.closeGraph(g, nil)
		} else if g.pool.opens == 0 {
			err = s.closeGraph(g, d.wholeNow())
		}
		return errors.Join(err, d.leaveCaptureStreams())
	})
}

// capturePool returns the pool that an allocation which named none has come from,
// or nil for the default pool.
func (d *device) capturePool(lease alloc.Stream) *pool {
	if capturing, _ := lease.Capturing(); !capturing {
		return nil
	}
	// A forked stream does not say whose it is. Captures seldom overlap.
	i := slices.IndexFunc(d.captures, func(g *graph) bool { return g.origin == lease })
	return d.captures[max(i, 0)].pool
}

// GraphFinished has a graph closed by the next call. It makes no driver call.
func (s *Service) GraphFinished(id ID) {
	s.finishedMu.Lock()
	defer s.finishedMu.Unlock()
	s.finished = append(s.finished, id)
	s.anyFinished.Store(true)
}

func (s *Service) closeFinishedGraphs() {
	s.finishedMu.Lock()
	ids := s.finished
	s.finished = nil
	s.anyFinished.Store(false)
	s.finishedMu.Unlock()
	for _, id := range ids {
		switch g := s.graphs[id]; {
		case s.unannounced[id] != nil:
			report(s.closeUnannounced(s.unannounced[id]))
		case g == nil: // it went with its pool
		case g.capturing:
			g.finished = true
		default:
			report(s.closeGraph(g, nil))
		}
	}
}

// closeGraph closes a graph whose launches are all before last.
func (s *Service) closeGraph(g *graph, last timeline.Fences) error {
	s.forgetGraph(g)
	return (*graphs.Foreign)(g.Foreign).CloseAfter(last)
}

func (s *Service) forgetGraph(g *graph) {
	delete(s.graphs, g.id)
	delete(g.pool.graphs, g)
}
