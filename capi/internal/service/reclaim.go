//go:build linux

package service

import (
	"cmp"
	"context"
	"errors"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/snapshot"
)

// caughtUp does what callers have left for later, and reports whether there was anything.
func (s *Service) caughtUp() bool {
	return (s.queue.waiting() || s.anyFinished.Load()) && s.locked(func() error { return nil }) == nil
}

// withRetry calls f, without mu, and again if it lacked memory that others have freed meanwhile.
func (s *Service) withRetry(f func() error) error {
	err := f()
	if errors.Is(err, alloc.ErrOutOfMemory) && s.caughtUp() {
		return f()
	}
	return err
}

// Trim gives idle memory back: all of it if pool is nil, or else as much as the
// pools of that name hold.
func (s *Service) Trim(ordinal cuda.Device, pool *string, tag Tag) error {
	var d *device
	var declared []alloc.Stream
	var ofPool int64
	err := s.ifInUse(ordinal, func(used *device) error {
		d = used
		if pool != nil {
			ofPool = d.heldUnderName(*pool)
		}
		for _, st := range d.streams {
			if !st.undeclared && !d.heap.Device.KnowsOfCapture() {
				declared = append(declared, st.lease)
			}
		}
		return nil
	})
	if d == nil || pool != nil && ofPool == 0 {
		return err
	}
	for _, lease := range declared {
		// One that has been retired, or has begun a capture, just keeps its memory.
		if err := lease.Sync(context.Background()); errors.As(err, new(cuda.Result)) {
			return err
		}
	}
	var keep int64
	if pool != nil {
		keep = max(0, d.Stats().Reserved-ofPool)
	}
	_, err = d.heap.TrimPatiently(keep)
	return errors.Join(err, s.locked(func() error {
		s.note(d, note{action: snapshot.Trim, tag: tag})
		return nil
	}))
}

// heldUnderName returns the bytes of the pools of a name, open or not.
func (d *device) heldUnderName(name string) (bytes int64) {
	d.heap.Inspect(func(st *heap.State) { bytes, _ = st.HeldUnderName(name) })
	return bytes
}

// SetLimit bounds a device's reserved bytes. It does not open the device.
func (s *Service) SetLimit(ordinal cuda.Device, bytes int64) error {
	var d *device
	err := s.locked(func() error {
		err := cmp.Or(s.checkOrdinal(ordinal), fault.NotNegative("the limit", bytes))
		if err == nil {
			d, s.limits[ordinal] = s.devices[ordinal], bytes
		}
		return err
	})
	if d == nil {
		return err
	}
	return d.SetLimit(bytes) // which may wait
}

// Available returns the size of a buffer that could be had without waiting.
func (s *Service) Available(ordinal cuda.Device) (bytes int64, err error) {
	err = s.onDevice(ordinal, func(d *device) (err error) {
		bytes, err = d.Available()
		return err
	})
	return bytes, err
}
