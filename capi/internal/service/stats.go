//go:build linux

package service

import (
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/heap"
)

// smallSize is where PyTorch's statistics divide small buffers from large ones.
const smallSize = 1 << 20

// Counter is a gpumem_counter.
type Counter struct{ Current, Peak, Added, Removed int64 }

func (c *Counter) add(n int64) {
	c.Current, c.Added = c.Current+n, c.Added+n
	c.Peak = max(c.Peak, c.Current)
}

func (c *Counter) remove(n int64) { c.Current, c.Removed = c.Current-n, c.Removed+n }

// Tally is a gpumem_tally.
type Tally struct{ Buffers, Bytes, Requested Counter }

// Stats is a gpumem_stats.
type Stats struct {
	All                                          Tally
	BySize                                       [2]Tally // small, and then large
	Reserved, PeakReserved, Pending, Held, Limit int64
	Failures, Retries                            int64
}

// counts are the Stats that we keep ourselves. The allocator's own peak of live
// bytes is only a bound once there are several streams.
type counts Stats

// ofSize compiles to no branch, which mixed sizes would mispredict.
func (c *counts) ofSize(size int64) *Tally { return &c.BySize[uint64(smallSize-size)>>63] }

func (t *Tally) add(size, requested int64) {
	t.Buffers.add(1)
	t.Bytes.add(size)
	t.Requested.add(requested)
}

func (t *Tally) remove(size, requested int64) {
	t.Buffers.remove(1)
	t.Bytes.remove(size)
	t.Requested.remove(requested)
}

func (c *counts) add(size, requested int64) {
	c.All.add(size, requested)
	c.ofSize(size).add(size, requested)
}

func (c *counts) remove(size, requested int64) {
	c.All.remove(size, requested)
	c.ofSize(size).remove(size, requested)
}

func (d *device) eachCounter(f func(*Counter)) {
	c := &d.counts
	f(&d.freeBlocks)
	f(&d.stranded)
	for _, t := range []*Tally{&c.All, &c.BySize[0], &c.BySize[1]} {
		f(&t.Buffers)
		f(&t.Bytes)
		f(&t.Requested)
	}
}

// Stats returns a device's counters.
func (s *Service) Stats(ordinal cuda.Device) (stats Stats, err error) {
	err = s.locked(func() error {
		if err := s.checkOrdinal(ordinal); err != nil || s.devices[ordinal] == nil {
			stats.Limit = s.limits[ordinal]
			return err
		}
		d := s.devices[ordinal]
		all := d.Stats()
		stats = Stats(d.counts)
		stats.Reserved, stats.PeakReserved, stats.Limit = all.Reserved, all.PeakReserved, all.Limit
		stats.Pending, stats.Held, stats.Retries = all.Pending, all.Held, d.retries()-d.atReset.retries
		return nil
	})
	return stats, err
}

func (d *device) retries() (count int64) {
	d.heap.Inspect(func(st *heap.State) { count = st.DeviceWaits() })
	return count
}

// Layout is a gpumem_layout.
type Layout struct {
	Segments, Reserved, FreeBlocks, Stranded Counter
	DeviceWaits                              int64
}

// totals are the allocator's counts that only grow, as they were at the last ResetTotals.
type totals struct {
	layout  Layout
	retries int64
}

// Layout returns how a device's reserved bytes are laid out.
func (s *Service) Layout(ordinal cuda.Device) (layout Layout, err error) {
	err = s.ifInUse(ordinal, func(d *device) error {
		layout = d.measure()
		base := d.atReset.layout
		layout.Segments, layout.Reserved = layout.Segments.since(base.Segments), layout.Reserved.since(base.Reserved)
		layout.DeviceWaits -= base.DeviceWaits
		return nil
	})
	return layout, err
}

func (d *device) measure() Layout {
	var now heap.Layout
	d.heap.Inspect(func(st *heap.State) { now = st.Layout() })
	d.freeBlocks.moveTo(now.FreeBlocks)
	d.stranded.moveTo(now.Stranded)
	return Layout{
		Segments:   Counter{now.Made - now.Released, now.Peak, now.Made, now.Released},
		Reserved:   Counter{now.Reserved, now.PeakReserved, now.Bytes, now.Bytes - now.Reserved},
		FreeBlocks: d.freeBlocks, Stranded: d.stranded, DeviceWaits: d.heap.Device.HostWaits(),
	}
}

func (c *Counter) moveTo(value int64) {
	c.add(max(0, value-c.Current))
	c.remove(c.Current - value)
}

func (c Counter) since(base Counter) Counter {
	return Counter{c.Current, c.Peak, c.Added - base.Added, c.Removed - base.Removed}
}

// ResetPeaks sets each peak to the current value.
func (s *Service) ResetPeaks(ordinal cuda.Device) error {
	return s.ifInUse(ordinal, func(d *device) error {
		d.ResetPeaks()
		d.measure()
		d.eachCounter(func(c *Counter) { c.Peak = c.Current })
		return nil
	})
}

// ResetTotals zeroes the counters that only grow.
func (s *Service) ResetTotals(ordinal cuda.Device) error {
	return s.ifInUse(ordinal, func(d *device) error {
		d.counts.Failures, d.atReset = 0, totals{d.measure(), d.retries()}
		d.eachCounter(func(c *Counter) { c.Added, c.Removed = 0, 0 })
		return nil
	})
}
