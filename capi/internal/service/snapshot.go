//go:build linux

package service

import (
	"errors"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/torch"
)

// SetHistory starts an empty history on each device, or ends it.
func (s *Service) SetHistory(events uint64) (err error) {
	s.history.Store(int64(min(events, heap.MaxHistory))) // PyTorch asks for an unlimited history by default
	for _, d := range s.devices {
		d.shelves.Reset()
		d.catchUp()
		err = errors.Join(err, d.locked(func() error {
			if !d.opened.Load() {
				return nil
			}
			return d.SetHistory(int(s.history.Load()))
		}))
	}
	return err
}

// View is a device as gpumem_snapshot shows it.
type View struct {
	Segments  []snapshot.Segment
	Steps     []torch.Step
	PoolNames map[pools.ID]string
	// Handles maps each stream that has not been retired to the caller's handle for it. The legacy stream's handle
	// is 0.
	Handles map[snapshot.StreamID]cuda.Stream
}

// View describes a device. If pool is not nil, it describes only the device's pools of that name.
func (s *Service) View(ordinal cuda.Device, pool *string) (view View, err error) {
	err = s.ifInUse(ordinal, func(d *device) error {
		var snap *snapshot.Snapshot
		if pool == nil {
			snap = d.Snapshot()
		} else {
			_, ids := d.heldUnderName(*pool)
			snap = d.SnapshotOf(ids...)
		}
		// Give each release that follows a trim the tag of that trim.
		for i := 1; i < len(snap.History); i++ {
			if before, e := snap.History[i-1], &snap.History[i]; e.Action == snapshot.Release && (before.Action == snapshot.Trim || before.Action == snapshot.Release) {
				e.Tag = before.Tag
			}
		}
		view.Segments, view.Steps = torch.View(snap)
		view.PoolNames, view.Handles = map[pools.ID]string{}, map[snapshot.StreamID]cuda.Stream{}
		for _, p := range snap.Pools {
			view.PoolNames[p.ID] = p.Name
		}
		for raw, st := range d.streams {
			if raw != cuda.StreamLegacy {
				view.Handles[st.lease.ID()] = raw
			}
		}
		for _, st := range d.fleeting {
			view.Handles[st.lease.ID()] = st.raw
		}
		return nil
	})
	return view, err
}

// Allocators returns the allocator of each device in use.
func (s *Service) Allocators() (all []*alloc.Allocator) {
	for d := range s.inUse {
		d.keepUp()
		all = append(all, d.Allocator)
	}
	return all
}

// Snapshots returns a snapshot of each device in use.
func (s *Service) Snapshots() (snaps []*snapshot.Snapshot) {
	for d := range s.inUse {
		d.catchUp()
		snap := d.Snapshot()
		// The core's own peak is too high, since the core counts shelved buffers as live.
		if s.Standalone() && !d.hadElastic.Load() {
			snap.Peak.Live = max(d.heap.Externals().Tallies(nil)[0].Requested.Peak, d.Stats().Live)
		}
		snaps = append(snaps, snap)
	}
	return snaps
}
