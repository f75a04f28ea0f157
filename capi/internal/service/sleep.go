//go:build linux

package service

import (
	"context"
	"fmt"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
)

// findPool returns an open pool, for a call that may wait and so must not hold mu.
func (s *Service) findPool(id ID) (found *pool, err error) {
	err = s.onPool(id, func(p *pool) error {
		found = p
		return nil
	})
	return found, err
}

// Sleep puts a pool to sleep.
func (s *Service) Sleep(id ID, contents alloc.Contents) error {
	p, err := s.findPool(id)
	if err != nil {
		return err
	}
	return p.Sleep(context.Background(), contents)
}

// Wake wakes a pool.
func (s *Service) Wake(id ID) error {
	p, err := s.findPool(id)
	if err != nil {
		return err
	}
	return s.withRetry(p.Wake)
}

// MarkChanged makes a pool's next sleep copy the buffer at an address, or all if that is 0.
func (s *Service) MarkChanged(id ID, address cuda.DevicePtr) error {
	return s.onPool(id, func(p *pool) error {
		eager, ok := p.poolHandle.(*alloc.Pool)
		b, live := s.buffers[address]
		switch {
		case !ok:
			return fmt.Errorf("%w: pool %q is for graphs", alloc.ErrInvalid, p.name)
		case address == 0:
			return eager.MarkChanged()
		case !live:
			return errNoBuffer(address)
		}
		return eager.MarkChanged(b.Buffer)
	})
}
