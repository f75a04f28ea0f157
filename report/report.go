// Package report explains snapshots: as text, as JSON, as one self-contained HTML
// page, and over HTTP. Importing it registers and opens nothing.
package report

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gpumem/gpumem/snapshot"
)

// Options say what a report covers. The zero Options cover everything. Each
// method takes valid snapshots, one for each device.
type Options struct {
	// Pool, if set, narrows the report to one pool. It is an error, which lists
	// the pools, if no device has it.
	Pool *snapshot.Pair
	// File names the file that the snapshots were read from.
	File string
	// Old, if set, adds what has changed since those snapshots, which were read from
	// OldFile. Devices are matched by index, unless each side has just one.
	Old     []*snapshot.Snapshot
	OldFile string
}

// selected is the part of one device's snapshot that a report covers.
type selected struct {
	// part is what the report covers. whole also has the other pools, whose blocks may share pages with part's.
	whole, part *snapshot.Snapshot
	memory      snapshot.Selection // of whole
}

func (s selected) narrowed() bool { return s.part != s.whole }

func (o Options) selectFrom(snap *snapshot.Snapshot) (s selected, found bool) {
	if o.Pool == nil {
		return selected{snap, snap, snap.All()}, true
	}
	for _, pool := range snap.Pools {
		if pool.Pair() == *o.Pool {
			return selected{snap, snap.Only(pool.ID), snap.Pool(pool.ID)}, true
		}
	}
	return selected{whole: snap, part: &snapshot.Snapshot{}}, false
}

// Narrow returns the parts of the snapshots that o covers.
func (o Options) Narrow(snaps ...*snapshot.Snapshot) (parts []*snapshot.Snapshot, err error) {
	for _, snap := range snaps {
		if s, found := o.selectFrom(snap); found {
			parts = append(parts, s.part)
		}
	}
	if o.Pool != nil && len(parts) == 0 {
		return nil, noSuchPool(*o.Pool, snaps)
	}
	return parts, nil
}

// devices returns what there is to say of each device that o covers.
func (o Options) devices(snaps []*snapshot.Snapshot) (devices []*device, err error) {
	// A device that appears only in the old snapshots is reported as having lost all of its memory.
	alone := len(snaps) == 1 && len(o.Old) == 1
	for _, old := range o.Old {
		if !alone && onDevice(snaps, old.Device.Index) == nil {
			snaps = append(slices.Clip(snaps), &snapshot.Snapshot{Device: snapshot.Device{Index: old.Device.Index}})
		}
	}
	for _, snap := range snaps {
		now, found := o.selectFrom(snap.Estimated().Printable())
		var before *selected
		if len(o.Old) > 0 {
			old := onDevice(o.Old, snap.Device.Index)
			if alone {
				old = o.Old[0]
			} else if old == nil {
				old = &snapshot.Snapshot{}
			}
			s, foundBefore := o.selectFrom(old.Estimated().Printable())
			before, found = &s, found || foundBefore
		}
		if found {
			devices = append(devices, newDevice(o, now, before))
		}
	}
	if o.Pool != nil && len(devices) == 0 {
		return nil, noSuchPool(*o.Pool, snaps)
	}
	return devices, nil
}

// failuresFirst orders the devices as a reader wants them: those where a request failed, then the others.
func failuresFirst(devices []*device) []*device {
	var failed, others []*device
	for _, d := range devices {
		if d.part.LatestFailure() != nil {
			failed = append(failed, d)
		} else {
			others = append(others, d)
		}
	}
	return append(failed, others...)
}

func onDevice(snaps []*snapshot.Snapshot, index int) *snapshot.Snapshot {
	if i := slices.IndexFunc(snaps, func(s *snapshot.Snapshot) bool { return s.Device.Index == index }); i >= 0 {
		return snaps[i]
	}
	return nil
}

func noSuchPool(pair snapshot.Pair, snaps []*snapshot.Snapshot) error {
	var others []string
	for _, snap := range snaps {
		for _, pool := range snap.Pools {
			others = append(others, snapshot.Printable(poolTitle(pool)))
		}
	}
	asked := strings.TrimPrefix(pair.String(), "0,")
	switch {
	case len(others) == 0:
		return fmt.Errorf("there is no pool %s: the snapshot has no pools", asked)
	case len(snaps) > 1:
		others = slices.Compact(slices.Sorted(slices.Values(others)))
	}
	return fmt.Errorf("there is no pool %s; the pools are: %s", asked, strings.Join(others, "; "))
}
