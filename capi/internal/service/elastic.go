//go:build linux

package service

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
)

// An elastic buffer is among the service's buffers, so that free, use and lookup work on it.
// Its size says nothing of its memory, so the counts leave it out.

func (b *buffer) isElastic() bool { return b.rare != nil && b.rare.elastic }

var errUnseenStream = fmt.Errorf("%w: an elastic buffer with a fleeting stream, or another device's, whose work gpumem cannot see", alloc.ErrUnsupported)

// AllocElastic returns the address of a new elastic buffer.
func (s *Service) AllocElastic(on Stream, size int64, from ID) (p cuda.DevicePtr, err error) {
	err = s.onDevice(on.Device, func(d *device) error {
		lease, err := d.lasting(on, errUnseenStream)
		if err != nil {
			return err
		}
		// The history has an event for each unit, and that of the first is at the buffer's address.
		b, allocate := buffer{device: d, requested: alloc.ElasticUnit, rare: &rare{elastic: true}}, lease.AllocElastic
		if from != 0 {
			if b.pool, err = s.poolOn(d, from); err != nil {
				return err
			}
			eager, ok := b.pool.poolHandle.(*alloc.Pool)
			if !ok {
				return fmt.Errorf("%w: an elastic buffer in graph pool %q", alloc.ErrUnsupported, b.pool.name)
			}
			allocate = func(size int64) (alloc.Elastic, error) { return eager.AllocElastic(lease, size) }
		}
		e, err := allocate(size)
		if err != nil {
			return err
		}
		b.Buffer = e.Buffer()
		if p, err = b.On(lease); err != nil {
			return errors.Join(err, e.Free())
		}
		s.buffers[p] = b
		if b.pool != nil {
			b.pool.live[p] = struct{}{}
		}
		return nil
	})
	return p, err
}

// onElastic runs f, with mu held, on the elastic buffer that starts at p.
func (s *Service) onElastic(p cuda.DevicePtr, f func(buffer, alloc.Elastic) error) error {
	return s.locked(func() error {
		b, live := s.buffers[p]
		if !live {
			return errNoBuffer(p)
		}
		e, err := b.Elastic()
		if err != nil {
			return err
		}
		return f(b, e)
	})
}

// Back gives memory to a range of an elastic buffer.
func (s *Service) Back(p cuda.DevicePtr, on Stream, offset, size int64) error {
	var back func() error // it may wait for the device, so it runs without mu
	err := s.onElastic(p, func(b buffer, e alloc.Elastic) error {
		lease, err := b.device.lasting(on, errUnseenStream)
		back = func() error { return e.Back(lease, offset, size) }
		return err
	})
	if err != nil {
		return err
	}
	return s.withRetry(back)
}

// GiveBack frees the memory of a range of an elastic buffer.
func (s *Service) GiveBack(p cuda.DevicePtr, offset, size int64) error {
	return s.onElastic(p, func(_ buffer, e alloc.Elastic) error { return e.GiveBack(offset, size) })
}
