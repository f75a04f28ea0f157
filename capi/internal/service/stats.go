//go:build linux

package service

import (
	"cmp"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
)

// Counter is a gpumem_counter.
type Counter = arena.Counter

// Stats is a gpumem_stats.
type Stats struct {
	All, Small, Large                            arena.Tally
	Reserved, PeakReserved, Pending, Held, Limit int64
	Failures, Retries                            int64
}

// Stats returns a device's counters.
func (s *Service) Stats(ordinal cuda.Device) (stats Stats, err error) {
	d, err := s.device(ordinal)
	if err != nil {
		return stats, err
	}
	err = d.locked(func() error {
		if stats.Limit = min(cmp.Or(d.limit, d.defaultLimit), cmp.Or(d.defaultLimit, d.limit)); d.opened.Load() {
			all, tallies := d.Stats(), d.heap.Externals().Tallies(nil)
			stats = Stats{
				tallies[0], tallies[1], tallies[2], all.Reserved, all.PeakReserved, all.Pending, all.Held, all.Limit,
				d.failures.Load(), d.retries() - d.atReset.retries,
			}
		}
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
		layout.Segments, layout.Reserved = since(layout.Segments, base.Segments), since(layout.Reserved, base.Reserved)
		layout.DeviceWaits -= base.DeviceWaits
		return nil
	})
	return layout, err
}

func (d *device) measure() Layout {
	var now heap.Layout
	buffers := d.heap.Externals().Tallies(nil)[0].Buffers
	calls := buffers.Added + buffers.Removed
	d.heap.Inspect(func(st *heap.State) {
		// PyTorch asks at every memory_allocated, so among many blocks the calls since must pay for a new look.
		const few = 256
		now = st.Layout()
		blocks, since := buffers.Current+d.freeBlocks.Current, calls-d.measuredAt.calls
		if blocks <= few || since < 0 || since >= blocks/16 || now.Reserved != d.measuredAt.reserved {
			d.stranded.Change(st.Stranded(st.Stats().Cached) - d.stranded.Current)
			d.freeBlocks.Change(st.FreeBlocks() - d.freeBlocks.Current)
			d.measuredAt.calls, d.measuredAt.reserved = calls, now.Reserved
		}
	})
	return Layout{
		Segments:   Counter{Current: now.Made - now.Released, Peak: now.Peak, Added: now.Made, Removed: now.Released},
		Reserved:   Counter{Current: now.Reserved, Peak: now.PeakReserved, Added: now.Bytes, Removed: now.Bytes - now.Reserved},
		FreeBlocks: d.freeBlocks, Stranded: d.stranded, DeviceWaits: d.heap.Device.HostWaits(),
	}
}

func since(c, base Counter) Counter {
	c.Added, c.Removed = c.Added-base.Added, c.Removed-base.Removed
	return c
}

func (d *device) resetCounters(reset func(*Counter)) {
	reset(&d.freeBlocks)
	reset(&d.stranded)
	d.heap.Externals().Tallies(reset)
}

// ResetPeaks sets each peak to the current value.
func (s *Service) ResetPeaks(ordinal cuda.Device) error {
	return s.ifInUse(ordinal, func(d *device) error {
		d.ResetPeaks()
		d.measure()
		d.resetCounters(func(c *Counter) { c.Peak = c.Current })
		return nil
	})
}

// ResetTotals zeroes the counters that only grow.
func (s *Service) ResetTotals(ordinal cuda.Device) error {
	return s.ifInUse(ordinal, func(d *device) error {
		d.failures.Store(0)
		d.atReset = totals{d.measure(), d.retries()}
		d.resetCounters(func(c *Counter) { c.Added, c.Removed = 0, 0 })
		return nil
	})
}
