//go:build linux

package service

import (
	"cmp"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/torch"
)

// View is a device as gpumem_snapshot shows it.
type View struct {
	Segments []snapshot.Segment
	// The Site of each step indexes Tags.
	Steps     []torch.Step
	Tags      []Tag
	PoolNames map[pools.ID]string
	Handles   map[snapshot.StreamID]cuda.Stream
}

// View describes a device or, unless pool is nil, its pools of that name.
func (s *Service) View(ordinal cuda.Device, pool *string) (view View, err error) {
	err = s.ifInUse(ordinal, func(d *device) error {
		var snap *snapshot.Snapshot
		if pool == nil {
			snap = d.Snapshot()
			s.annotate(d, snap.History)
			view.Tags = make([]Tag, 1+len(d.notes))
			for i, n := range d.notes {
				view.Tags[1+i] = n.tag
			}
		} else {
			var ids []pools.ID
			for _, p := range d.pools[*pool] {
				ids = append(ids, p.ID())
			}
			snap = d.SnapshotOf(ids...)
		}
		s.correctBlocks(snap)
		view.Segments, view.Steps = torch.View(snap)
		view.PoolNames, view.Handles = map[pools.ID]string{}, d.handles()
		for _, p := range snap.Pools {
			view.PoolNames[p.ID] = p.Name
		}
		return nil
	})
	return view, err
}

// handles returns the caller's handle of each stream that has not been retired.
// That of the legacy stream is 0.
func (d *device) handles() map[snapshot.StreamID]cuda.Stream {
	handles := map[snapshot.StreamID]cuda.Stream{}
	for raw, st := range d.streams {
		if raw != cuda.StreamLegacy {
			handles[st.lease.ID()] = raw
		}
	}
	for _, st := range d.fleeting {
		handles[st.lease.ID()] = st.raw
	}
	return handles
}

// correctBlocks shows sizes as they were before rounding.
func (s *Service) correctBlocks(snap *snapshot.Snapshot) {
	corrected := map[cuda.DevicePtr]bool{} // of the stitched buffers
	for _, segment := range snap.Segments {
		for i := range segment.Blocks {
			block := &segment.Blocks[i]
			if block.State != snapshot.Live {
				continue
			}
			p := cuda.DevicePtr(cmp.Or(block.Stitched, block.Addr))
			b, known := s.buffers[p]
			if !known {
				continue
			}
			if rounding := b.Size() - b.requested; !corrected[p] && block.Requested > rounding {
				block.Requested -= rounding
				if block.Stitched != 0 {
					corrected[p] = true
				}
			}
		}
	}
}

// Snapshots returns a snapshot of each device in use.
func (s *Service) Snapshots() (snaps []*snapshot.Snapshot, err error) {
	err = s.locked(func() error {
		for _, d := range s.devicesInUse() {
			snap := d.Snapshot()
			s.correctBlocks(snap)
			snaps = append(snaps, snap)
		}
		return nil
	})
	return snaps, err
}
