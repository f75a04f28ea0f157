//go:build linux

package service

import (
	"fmt"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
)

// A checkpoint is the buffers that were live in a graph pool at one time.
type checkpoint struct {
	pool    *pool
	handle  *capture.Pool
	buffers []savedBuffer
}

type savedBuffer struct {
	place     capture.Place
	address   cuda.DevicePtr
	requested int64
}

// SaveCheckpoint notes a graph pool's live buffers.
func (s *Service) SaveCheckpoint(of ID) (id ID, err error) {
	err = s.onPool(of, func(p *pool) error {
		handle, err := p.forGraphs()
		if err != nil {
			return err
		}
		c := &checkpoint{pool: p, handle: handle}
		for _, address := range p.addresses() {
			b := s.buffers[address]
			place, err := handle.PlaceOf(b.Buffer)
			if err != nil {
				return err
			}
			c.buffers = append(c.buffers, savedBuffer{place, address, b.requested})
		}
		if err := handle.ReleaseInputs(); err != nil {
			return err
		}
		id = s.newID()
		s.checkpoints[id] = c
		return nil
	})
	return id, err
}

func (s *Service) onCheckpoint(id ID, f func(*checkpoint) error) error {
	return s.locked(func() error {
		if s.checkpoints[id] == nil {
			return fmt.Errorf("%w: there is no checkpoint with id %d", alloc.ErrInvalid, id)
		}
		return f(s.checkpoints[id])
	})
}

// RestoreCheckpoint makes exactly the noted buffers live.
func (s *Service) RestoreCheckpoint(id ID) error {
	return s.onCheckpoint(id, func(c *checkpoint) error {
		p := c.pool
		if p.opens == 0 {
			return errNoPool(p.id)
		}
		for g := range p.graphs {
			if g.capturing {
				return fmt.Errorf("%w: restore a checkpoint of its pool", alloc.ErrCapturing)
			}
		}
		defer s.updateQueue()
		for _, address := range p.addresses() {
			if err := s.free(address, 0); err != nil {
				return err
			}
		}
		for _, saved := range c.buffers {
			revived, err := c.handle.AllocAt(saved.place)
			if err != nil {
				return err
			}
			s.add(saved.address, &buffer{Buffer: revived, requested: saved.requested, device: p.device, pool: p}, 0)
		}
		return nil
	})
}

// DropCheckpoint forgets a checkpoint.
func (s *Service) DropCheckpoint(id ID) error {
	return s.onCheckpoint(id, func(*checkpoint) error {
		delete(s.checkpoints, id)
		return nil
	})
}
