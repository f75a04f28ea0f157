//go:build linux

package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
)

// A work is a running C callback whose work a scratch pool is recording as a graph, or lending its scratch to.
// It is a [capture.Scope] or a [capture.Lent].
type work interface{ Transient(alloc.Buffer) error }

type recordedGraph struct {
	object
	*capture.Graph
	pool *pool
}

var errUnseenByLaunches = fmt.Errorf("%w: a scratch pool with %s", alloc.ErrUnsupported, unseen)

// withScratch checks that id names a scratch pool, and then runs f through scratchCall.
func (s *Service) withScratch(on Stream, id ID, f func(*pool, alloc.Stream) error) error {
	return s.withPool(id, func(p *pool) error {
		if err := p.require(ScratchPool); err != nil {
			return err
		}
		return p.device.scratchCall(on, func(lease alloc.Stream) error { return f(p, lease) })
	})
}

// scratchCall checks that a scratch pool can serve the stream, and runs f on it with no lock held. Close fails
// while f runs.
func (d *device) scratchCall(on Stream, f func(alloc.Stream) error) error {
	if err := d.locked(func() error { d.scratchCalls.Inc(); return nil }); err != nil {
		return err
	}
	defer d.scratchCalls.Dec()
	lease, err := d.lasting(on, errUnseenByLaunches)
	if err != nil {
		return err
	}
	return f(alloc.Stream(lease))
}

// run calls the C callback, and lists w in d.works meanwhile so that MarkTransient can find it.
func (d *device) run(w work, function func() error) error {
	d.mu.Lock()
	d.works = append(d.works, w)
	d.mu.Unlock()
	defer func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.works = slices.DeleteFunc(d.works, func(other work) bool { return other == w })
	}()
	return function()
}

// LendPool runs a C callback eagerly, and lets it allocate from a pool's scratch.
func (s *Service) LendPool(on Stream, id ID, function func() error) error {
	return s.withScratch(on, id, func(p *pool, lease alloc.Stream) error {
		p.device.shelves.Pause(1) // the stream's requests must get scratch, and not shelved buffers
		defer p.device.shelves.Pause(-1)
		return (*capture.Pool)(p.graphs).Lend(lease, func(l *capture.Lent) error { return p.device.run(l, function) })
	})
}

// Record captures the work that a C callback queues, and returns the graph's id.
func (s *Service) Record(on Stream, into ID, function func() error) (id ID, err error) {
	err = s.withScratch(on, into, func(p *pool, lease alloc.Stream) error {
		d := p.device
		d.countCapture()
		defer s.captures.Dec()
		d.mu.Lock()
		open := d.openCapture(on.raw())
		d.mu.Unlock()
		g, err := capture.Run(context.Background(), lease, (*capture.Pool)(p.graphs), func(c *capture.Scope) error {
			if err := d.run(c, function); err != nil {
				return err
			}
			_, err := d.pool(into) // the callback may have closed the pool
			return err
		})
		d.mu.Lock()
		defer d.mu.Unlock()
		report(d.closeCapture(open))
		if err == nil && p.opens == 0 {
			err = cmp.Or(g.Close(), errNoPool(into))
		}
		if err == nil {
			recorded := &recordedGraph{d.newObject(), g, p}
			id = recorded.id
			p.adopt(id, recorded)
		}
		return err
	})
	return id, err
}

// MarkTransient turns a scratch buffer of a running callback into a transient output, which stays valid until
// the pool's next launch or lend.
func (s *Service) MarkTransient(p cuda.DevicePtr) error {
	b, d, err := s.find(p)
	if err != nil {
		return err
	}
	return d.locked(func() error {
		for _, w := range d.works {
			// ErrInvalid means that the buffer is not this callback's, so try the next.
			if err := w.Transient(alloc.Buffer(b)); !errors.Is(err, alloc.ErrInvalid) {
				return err
			}
		}
		return fmt.Errorf("%w: only scratch of work that has not returned can be made transient", alloc.ErrInvalid)
	})
}

func errNoRecorded(id ID) error {
	return fmt.Errorf("%w: no recorded graph with id %d is open", alloc.ErrClosed, id)
}

// Launch launches a recorded graph.
func (s *Service) Launch(id ID, on Stream) error {
	g, err := objectOf[*recordedGraph](s, id, errNoRecorded)
	if err != nil {
		return err
	}
	return g.device.scratchCall(on, g.Launch)
}

// CloseRecorded closes a recorded graph.
func (s *Service) CloseRecorded(id ID) error {
	return onObject(s, id, errNoRecorded, (*recordedGraph).closeWithPool)
}

func (g *recordedGraph) closeWithPool() error {
	g.pool.forget(g.id)
	return g.Close()
}
