//go:build linux

package service

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/pools"
)

// Trim gives idle memory back: all of it if pool is nil, or else as much as the
// pools of that name hold.
func (s *Service) Trim(ordinal cuda.Device, pool *string, tag Tag) error {
	d, err := s.device(ordinal)
	if err != nil || !d.opened.Load() {
		return err
	}
	return d.trim(pool, pools.Default, tag)
}

// TrimFor gives all of a device's idle memory back, on behalf of the user of one pool. Memory that an
// unannounced graph may still use is taken from that pool only.
func (s *Service) TrimFor(id ID, tag Tag) error {
	return s.withPool(id, func(p *pool) error { return p.device.trim(nil, p.handle.ID(), tag) })
}

func (d *device) trim(pool *string, asker pools.ID, tag Tag) error {
	d.catchUpWithPeers()
	d.room.granted.Store(0)
	var keep, ofPool int64
	asking := []pools.ID{asker}
	if pool != nil {
		if ofPool, asking = d.heldUnderName(*pool); ofPool == 0 {
			return nil
		}
	}
	d.mu.Lock()
	streams := slices.Collect(maps.Values(d.streams))
	d.mu.Unlock()
	for _, st := range streams {
		if st.undeclared || d.heap.Device.Capturing() {
			continue
		}
		// Only driver errors count. A stream that has been retired, or has begun a capture, just keeps its memory.
		if err := st.lease.Sync(context.Background()); errors.As(err, new(cuda.Result)) {
			return err
		}
	}
	if pool != nil {
		keep = max(0, d.Stats().Reserved-ofPool)
	}
	_, err := d.heap.TrimPatiently(keep, tag, asking...)
	return err
}

// heldUnderName returns the bytes and the ids of the pools of a name, open or not.
func (d *device) heldUnderName(name string) (bytes int64, ids []pools.ID) {
	d.heap.Inspect(func(st *heap.State) { bytes, ids = st.HeldUnderName(name) })
	return bytes, ids
}

// SetLimit bounds a device's reserved bytes. It does not open the device.
func (s *Service) SetLimit(ordinal cuda.Device, bytes int64) error {
	return s.setLimit(ordinal, bytes, func(d *device) { d.limit = bytes }, (*heap.Heap).SetLimit)
}

// SetDefaultLimit is like SetLimit, but bounds the default pool and the graph pools. Named eager pools may grow
// past it.
func (s *Service) SetDefaultLimit(ordinal cuda.Device, bytes int64) error {
	return s.setLimit(ordinal, bytes, func(d *device) { d.defaultLimit = bytes }, (*heap.Heap).SetDefaultLimit)
}

// SetHeadroom sets how many bytes of the device to leave free. It does not open the device.
func (s *Service) SetHeadroom(ordinal cuda.Device, bytes int64) error {
	return s.setLimit(ordinal, bytes, func(d *device) { d.headroom = bytes }, (*heap.Heap).SetHeadroom)
}

func (s *Service) setLimit(ordinal cuda.Device, bytes int64, remember func(*device), apply func(*heap.Heap, int64) error) error {
	d, err := s.device(ordinal)
	if err = cmp.Or(err, fault.NotNegative("the size", bytes)); err != nil {
		return err
	}
	d.mu.Lock()
	remember(d)
	d.mu.Unlock()
	if !d.opened.Load() {
		return nil
	}
	d.catchUp()
	return apply(d.heap, bytes)
}

// Available returns the size of a buffer that could be had without waiting.
func (s *Service) Available(ordinal cuda.Device) (int64, error) {
	d, err := s.open(ordinal)
	if err != nil {
		return 0, err
	}
	d.catchUp()
	return d.Available()
}
