//go:build linux

package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
)

// A work is a call of C's function, for a scratch pool to record or to lend to.
type work struct {
	outputs
	pool      *pool
	lease     alloc.Stream
	recording bool
	buffers   map[cuda.DevicePtr]workBuffer // those that it has allocated and not freed
}

// outputs is a [capture.Scope] or a [capture.Lent].
type outputs interface {
	Transient(alloc.Buffer) error
	AllocLasting(int64) (alloc.Buffer, error)
}

type workBuffer struct {
	alloc.Buffer
	kept bool // it is lasting or transient
}

type recordedGraph struct {
	*capture.Graph
	pool *pool
}

var errUnseenByLaunches = fmt.Errorf("%w: a scratch pool with a fleeting stream, or another device's, whose work gpumem cannot see", alloc.ErrUnsupported)

// workFor returns the work that an allocation from a pool, or from none, is a part of, or nil.
func (d *device) workFor(lease alloc.Stream, from *pool) *work {
	capturing, _ := lease.Capturing()
	var found *work
	for _, w := range d.works {
		// A forked stream does not say whose it is. Captures seldom overlap.
		forked := w.recording && found == nil && len(d.captures) == 0
		if w.recording == capturing && (from == nil || from == w.pool) && (w.lease == lease || forked) {
			found = w
		}
	}
	return found
}

// add makes a new buffer the work's. One that named the pool is lasting.
func (w *work) add(p cuda.DevicePtr, b *buffer) {
	w.buffers[p], b.pool = workBuffer{b.Buffer, b.pool != nil}, w.pool
}

func (s *Service) newWork(on Stream, id ID, recording bool) (w *work, handle *capture.Pool, err error) {
	err = s.onPool(id, func(p *pool) (err error) {
		if p.kind != ScratchPool {
			return fmt.Errorf("%w: pool %q is not a scratch pool, whose launches gpumem orders", alloc.ErrUnsupported, p.name)
		}
		w, handle = &work{pool: p, recording: recording, buffers: map[cuda.DevicePtr]workBuffer{}}, p.poolHandle.(*capture.Pool)
		w.lease, err = p.device.lasting(on, errUnseenByLaunches)
		return err
	})
	return w, handle, err
}

// run calls C's function, and then frees the buffers that are not to outlive it. The allocator
// would do that too, but their addresses must be forgotten before they can be reused.
func (s *Service) run(w *work, of outputs, function func() error) (err error) {
	d := w.pool.device
	err = s.locked(func() error {
		w.outputs, d.works = of, append(d.works, w)
		return nil
	})
	if err != nil {
		return err
	}
	err = function()
	return errors.Join(err, s.locked(func() error {
		d.works = slices.DeleteFunc(d.works, func(other *work) bool { return other == w })
		return s.freeOf(w, func(b workBuffer) bool { return err != nil || !w.recording && !b.kept })
	}))
}

func (s *Service) freeOf(w *work, chosen func(workBuffer) bool) (err error) {
	defer s.updateQueue()
	for _, p := range slices.Sorted(maps.Keys(w.buffers)) {
		if b := w.buffers[p]; chosen(b) && s.buffers[p].Buffer == b.Buffer {
			err = errors.Join(err, s.free(p, 0))
		}
	}
	return err
}

// LendPool runs C's function on a pool's scratch.
func (s *Service) LendPool(on Stream, id ID, function func() error) error {
	w, handle, err := s.newWork(on, id, false)
	if err != nil {
		return err
	}
	return handle.Lend(w.lease, func(l *capture.Lent) error { return s.run(w, l, function) })
}

// Record captures what C's function queues.
func (s *Service) Record(on Stream, into ID, function func() error) (id ID, err error) {
	w, handle, err := s.newWork(on, into, true)
	if err == nil {
		err = s.countCapture()
	}
	if err != nil {
		return 0, err
	}
	g, err := capture.Run(context.Background(), w.lease, handle, func(c *capture.Scope) error { return s.run(w, c, function) })
	s.mu.Lock()
	defer s.mu.Unlock()
	s.captures--
	s.updateQueue()
	report(w.pool.device.leaveCaptureStreams())
	if err == nil && w.pool.opens == 0 {
		err = cmp.Or(g.Close(), errNoPool(into))
	}
	if err != nil {
		_ = s.freeOf(w, func(workBuffer) bool { return true }) // a failed capture has freed them already
		return 0, err
	}
	id = s.newID()
	s.recorded[id] = recordedGraph{g, w.pool}
	return id, nil
}

func (s *Service) countCapture() error {
	return s.locked(func() error {
		s.captures++
		s.updateQueue()
		return nil
	})
}

// MarkTransient makes a buffer of work in progress a transient output.
func (s *Service) MarkTransient(p cuda.DevicePtr) error {
	return s.locked(func() error {
		b, live := s.buffers[p]
		if !live {
			return errNoBuffer(p)
		}
		for _, w := range b.device.works {
			if _, own := w.buffers[p]; own {
				err := w.Transient(b.Buffer)
				if err == nil {
					w.buffers[p] = workBuffer{b.Buffer, true}
				}
				return err
			}
		}
		return fmt.Errorf("%w: only a buffer of work that has not returned can be made transient", alloc.ErrInvalid)
	})
}

func (s *Service) onRecorded(id ID, f func(recordedGraph) error) error {
	return s.locked(func() error {
		g, ok := s.recorded[id]
		if !ok {
			return fmt.Errorf("%w: no recorded graph with id %d is open", alloc.ErrClosed, id)
		}
		return f(g)
	})
}

// Launch launches a recorded graph.
func (s *Service) Launch(id ID, on Stream) error {
	var graph *capture.Graph
	var lease alloc.Stream
	err := s.onRecorded(id, func(g recordedGraph) (err error) {
		graph = g.Graph
		lease, err = g.pool.device.lasting(on, errUnseenByLaunches)
		return err
	})
	if err != nil {
		return err
	}
	return graph.Launch(lease) // it may wait for lent work, which needs mu
}

// CloseRecorded closes a recorded graph.
func (s *Service) CloseRecorded(id ID) error {
	return s.onRecorded(id, func(g recordedGraph) error {
		delete(s.recorded, id)
		return g.Close()
	})
}

func (s *Service) closeRecordedOf(p *pool) (err error) {
	for _, id := range slices.Sorted(maps.Keys(s.recorded)) {
		if g := s.recorded[id]; g.pool == p {
			delete(s.recorded, id)
			err = errors.Join(err, g.Close())
		}
	}
	return err
}
