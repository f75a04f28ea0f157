//go:build linux

package service

import (
	"fmt"

	"github.com/gpumem/gpumem/alloc"
	graphs "github.com/gpumem/gpumem/internal/graph"
)

// A checkpoint records which buffers were live in a graph pool at one time.
type checkpoint struct {
	object
	pool   *pool
	places []graphs.Place
}

// SaveCheckpoint notes a graph pool's live buffers.
func (s *Service) SaveCheckpoint(of ID) (id ID, err error) {
	err = s.onPool(of, func(p *pool) error {
		if err := p.require(GraphPool); err != nil {
			return err
		}
		// A restore frees and revives buffers in the core without telling the shelves, so C must stop shelving this
		// pool's buffers.
		p.unshelved.Store(true)
		p.withdrawAll()
		c := &checkpoint{object: p.device.newObject(), pool: p}
		for _, b := range p.buffers() {
			place, err := p.graphs.PlaceOf(b)
			if err != nil {
				return err
			}
			c.places = append(c.places, place)
		}
		if err := p.graphs.ReleaseInputs(); err != nil {
			return err
		}
		id = c.id
		s.objects.Store(id, c)
		return nil
	})
	return id, err
}

func errNoCheckpoint(id ID) error {
	return fmt.Errorf("%w: there is no checkpoint with id %d", alloc.ErrInvalid, id)
}

// RestoreCheckpoint makes the checkpoint's buffers live again, and frees the pool's other buffers.
func (s *Service) RestoreCheckpoint(id ID) error {
	var c *checkpoint
	err := onObject(s, id, errNoCheckpoint, func(found *checkpoint) error {
		c = found
		for _, member := range c.pool.members {
			if member.(*graph).open != nil {
				return fmt.Errorf("%w: restore a checkpoint of its pool", alloc.ErrCapturing)
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	revived, err := c.pool.graphs.Restore(c.places)
	for _, b := range revived {
		s.finder.Remember(b)
	}
	return err
}

// DropCheckpoint forgets a checkpoint.
func (s *Service) DropCheckpoint(id ID) error {
	return onObject(s, id, errNoCheckpoint, func(*checkpoint) error {
		s.objects.Delete(id)
		return nil
	})
}
