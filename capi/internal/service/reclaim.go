//go:build linux

package service

import (
	"context"
	"errors"
	"slices"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/snapshot"
)

// settle gives an allocator the memory that streams unknown to it may be using:
// closed graph pools, and parked buffers. The only way to know that they are done
// is to wait for the whole device, so that happens only if there is such memory,
// and never during a capture.
func (s *Service) settle(d *device) (waited bool, err error) {
	s.deviceWait.Lock()
	defer s.deviceWait.Unlock()
	jobs, devices := s.takeAfterWait(d)
	if len(jobs) == 0 {
		return false, nil
	}
	for _, each := range devices {
		err = errors.Join(err, each.Do(each.Driver().CtxSynchronize))
	}
	imports, err := s.runAfterWait(d, jobs, err)
	for _, m := range imports {
		err = errors.Join(err, m.Close())
	}
	return true, err
}

// runAfterWait runs the jobs or, if the wait failed, keeps them for the next.
func (s *Service) runAfterWait(d *device, jobs []func() error, failure error) (imports []*alloc.Import, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if failure != nil {
		d.afterWait = append(jobs, d.afterWait...)
		return nil, failure
	}
	for _, job := range jobs {
		err = errors.Join(err, job())
	}
	imports, d.toUnmap = d.toUnmap, nil
	return imports, errors.Join(err, d.dropUnusedStandIns())
}

func (s *Service) takeAfterWait(d *device) (jobs []func() error, devices []*device) {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = s.catchUp() // Close settles too
	if s.captures > 0 {
		return nil, nil
	}
	jobs, d.afterWait, devices = d.afterWait, nil, []*device{d}
	for _, in := range d.standIns {
		if parked := in.parked; len(parked) > 0 {
			in.parked = nil
			jobs = append(jobs, func() error { return s.waitsEnded(parked) })
			if !slices.Contains(devices, in.owner) {
				devices = append(devices, in.owner)
			}
		}
	}
	return jobs, devices
}

// Trim gives idle memory back: all of it if pool is nil, or else as much as the
// pools of that name hold.
func (s *Service) Trim(ordinal cuda.Device, pool *string, tag Tag) error {
	var d *device
	var streams []alloc.Stream
	var ofPool int64
	err := s.ifInUse(ordinal, func(used *device) error {
		d = used
		if pool != nil {
			for _, p := range d.pools[*pool] {
				ofPool += p.Stats().Reserved
			}
		}
		if s.captures == 0 && (pool == nil || ofPool > 0) {
			streams = d.leases()
		}
		return nil
	})
	if d == nil || pool != nil && ofPool == 0 {
		return err
	}
	if _, err := s.settle(d); err != nil {
		return err
	}
	for _, lease := range streams {
		// One that has been retired, or has begun a capture, just keeps its memory.
		if err := lease.Sync(context.Background()); errors.As(err, new(cuda.Result)) {
			return err
		}
	}
	var keep int64
	if pool != nil {
		keep = max(0, d.Stats().Reserved-ofPool)
	}
	_, err = d.Trim(keep)
	return errors.Join(err, s.locked(func() error {
		s.note(d, note{action: snapshot.Trim, tag: tag})
		return d.dropUnusedStandIns()
	}))
}

// leases returns the streams that C's work may be on.
func (d *device) leases() (leases []alloc.Stream) {
	for _, st := range d.streams {
		leases = append(leases, st.lease)
	}
	for _, in := range d.standIns {
		leases = append(leases, in.lease)
	}
	return leases
}

// SetLimit bounds a device's reserved bytes.
func (s *Service) SetLimit(ordinal cuda.Device, bytes int64) error {
	var d *device
	err := s.onDevice(ordinal, func(opened *device) error {
		d = opened
		return nil
	})
	if err != nil {
		return err
	}
	return d.SetLimit(bytes) // which may free plain segments, and so wait
}

// Available returns the size of a buffer that could be had without waiting.
func (s *Service) Available(ordinal cuda.Device) (bytes int64, err error) {
	err = s.onDevice(ordinal, func(d *device) (err error) {
		bytes, err = d.Available()
		return err
	})
	return bytes, err
}
