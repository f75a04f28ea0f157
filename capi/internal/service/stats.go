//go:build linux

package service

import (
	"cmp"
	"time"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/snapshot"
)

// Counter is a gpumem_counter.
type Counter = pages.Counter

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
	d.keepUp()
	err = d.locked(func() error {
		if stats.Limit = min(cmp.Or(d.limit, d.defaultLimit), cmp.Or(d.defaultLimit, d.limit)); d.opened.Load() {
			d.heap.Inspect(func(st *heap.State) {
				all, tallies := st.Totals(), d.heap.Externals().Tallies(nil)
				stats = Stats{tallies[0], tallies[1], tallies[2], all.Reserved, all.PeakReserved, all.Pending, all.Held, all.Limit, d.failures.Load(), st.Retries()}
			})
		}
		return nil
	})
	return stats, err
}

// Layout returns how a device's reserved bytes are laid out.
func (s *Service) Layout(ordinal cuda.Device) (layout heap.Layout, err error) {
	err = s.ifInUse(ordinal, func(d *device) error {
		d.heap.Inspect(func(st *heap.State) { layout = st.Layout() })
		return nil
	})
	return layout, err
}

// ResetPeaks sets each peak to the current value.
func (s *Service) ResetPeaks(ordinal cuda.Device) error {
	return s.ifInUse(ordinal, func(d *device) error {
		d.ResetPeaks()
		d.heap.Inspect(func(st *heap.State) { st.ResetCounters(func(c *Counter) { c.Peak = c.Current }) })
		return nil
	})
}

// ResetTotals zeroes the counters that only grow.
func (s *Service) ResetTotals(ordinal cuda.Device) error {
	return s.ifInUse(ordinal, func(d *device) error {
		d.failures.Store(0)
		d.heap.Inspect(func(st *heap.State) { st.ResetCounters(func(c *Counter) { c.Added, c.Removed = 0, 0 }) })
		return nil
	})
}

// users lists the processes that were using a device at one time.
type users struct {
	list []snapshot.Process
	at   time.Time
}

// processes returns the processes that use the device. The answer is cached for a second, because the query is
// slow and a caller that probes for the largest size that fits fails many times in a row.
func (d *device) processes() []snapshot.Process {
	last := d.lastUsers.Load()
	if last == nil || time.Since(last.at) > time.Second {
		last = &users{core.ProcessesOn(d.service.Monitor(), d.heap.Device.UUID), time.Now()}
		d.lastUsers.Store(last)
	}
	return last.list
}
