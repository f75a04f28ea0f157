//go:build linux

package service

import (
	"errors"
	"fmt"
	"os"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/sizes"
)

// spillFromEnvironment lets a launcher allow spill in every process of a job.
func (s *Service) spillFromEnvironment() error {
	text := os.Getenv("GPUMEM_SPILL")
	if text == "" {
		return nil
	}
	bytes, err := sizes.Parse(text)
	if err != nil {
		return fmt.Errorf("%w: GPUMEM_SPILL, which --spill sets: %w", alloc.ErrInvalid, err)
	}
	return s.SetSpill(bytes)
}

// SetSpill changes how much host memory each device may spill to. It does not open any device.
func (s *Service) SetSpill(bytes int64) error {
	err := fault.NotNegative("the memory to spill to", bytes)
	if err != nil {
		return err
	}
	before := s.spill.Swap(bytes)
	for d := range s.inUseOrOpening {
		err = errors.Join(err, d.SetSpill(bytes))
	}
	if err != nil { // a device that is opened later must not fail for a setting that was refused
		s.spill.Store(before)
	}
	return err
}

// PauseSpill adds delta to the count of pauses. No allocation spills while the count is above 0.
func (s *Service) PauseSpill(delta int32) error {
	if s.spillPauses.Add(delta) < 0 {
		s.spillPauses.Sub(delta)
		return fmt.Errorf("%w: spill has been resumed more often than it was paused", alloc.ErrInvalid)
	}
	return nil
}

// AllocSpilling is like Alloc, but spills without asking the caller first. site, if not empty, names the
// request in the log and in snapshots.
func (s *Service) AllocSpilling(on Stream, size uint64, from ID, tag Tag, site string) (cuda.DevicePtr, error) {
	request := arena.Request{Tag: tag}
	if d, err := s.open(on.Device); err == nil && site != "" {
		request.SpillSite = d.heap.Sites.Labelled(0, site)
	}
	return s.allocate(on, size, from, request)
}

// SpillStats is a gpumem_spill_stats.
type SpillStats struct{ Spilled, Reserved, PeakReserved, Limit, Spills int64 }

// SpillStats returns what a device has spilled.
func (s *Service) SpillStats(ordinal cuda.Device) (SpillStats, error) {
	d, err := s.device(ordinal)
	stats := SpillStats{Limit: s.spill.Load()}
	if err == nil && d.opened.Load() {
		d.heap.Inspect(func(st *heap.State) {
			all := st.Totals()
			stats = SpillStats{all.Spilled, all.SpillReserved, all.PeakSpillReserved, all.SpillLimit, all.Spills}
		})
	}
	return stats, err
}
