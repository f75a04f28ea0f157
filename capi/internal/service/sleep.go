//go:build linux

package service

import (
	"context"
	"errors"
	"fmt"
	"slices"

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
	if err == nil {
		err = s.awaitUnseenStreams(p.device)
	}
	if err != nil {
		return err
	}
	return p.Sleep(context.Background(), contents)
}

// awaitUnseenStreams waits for the streams that use a device's buffers through stand-ins.
// They may be gone, so it waits for all of their devices.
func (s *Service) awaitUnseenStreams(d *device) error {
	s.deviceWait.Lock()
	defer s.deviceWait.Unlock()
	var owners []*device
	err := s.locked(func() error {
		for _, in := range d.standIns {
			if !slices.Contains(owners, in.owner) {
				owners = append(owners, in.owner)
			}
		}
		if len(owners) > 0 && s.captures > 0 {
			return fmt.Errorf("%w: a sleep must wait for the whole device, and a capture is open", alloc.ErrBusy)
		}
		return nil
	})
	for _, owner := range owners {
		if err == nil {
			err = owner.Do(owner.Driver().CtxSynchronize)
		}
	}
	return err
}

// Wake wakes a pool.
func (s *Service) Wake(id ID) error {
	p, err := s.findPool(id)
	if err != nil {
		return err
	}
	if err := p.Wake(); !errors.Is(err, alloc.ErrOutOfMemory) {
		return err
	}
	if _, err := s.settle(p.device); err != nil { // we may be keeping memory from the allocator
		return err
	}
	return p.Wake()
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
