//go:build linux

package service

import (
	"errors"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/snapshot"
)

// Tag is a gpumem_tag.
type Tag uint64

// maxHistory is the longest history that package alloc keeps. PyTorch asks for an
// endless one by default.
const maxHistory = 1 << 28

// A note is what we know of an event in the allocator's history, and it does not.
type note struct {
	action    snapshot.Action
	address   cuda.DevicePtr
	requested int64
	tag       Tag
}

// SetHistory starts an empty history on each device, or ends it.
func (s *Service) SetHistory(events uint64) error {
	return s.locked(func() (err error) {
		s.history = int(min(events, maxHistory))
		s.updateQueue()
		for _, d := range s.devicesInUse() {
			d.notes = nil
			err = errors.Join(err, d.SetHistory(s.history))
		}
		return err
	})
}

func (s *Service) note(d *device, n note) {
	if s.history > 0 {
		d.addNote(n, s.history)
	}
}

func (d *device) addNote(n note, keep int) {
	if len(d.notes) >= 2*keep {
		d.notes = slices.Delete(d.notes, 0, keep)
	}
	d.notes = append(d.notes, n)
}

// annotate gives each event its requested size, and as its Site one more than the
// index of its note. Events and notes of one address come in the same order and end
// at the same time, so they are paired from the end.
func (s *Service) annotate(d *device, history []snapshot.Event) {
	type key struct {
		action  snapshot.Action
		address cuda.DevicePtr
	}
	unpaired := map[key][]int{}
	for i, n := range d.notes {
		unpaired[key{n.action, n.address}] = append(unpaired[key{n.action, n.address}], i)
	}
	freedLater := map[cuda.DevicePtr]bool{}
	for i := range slices.Backward(history) {
		e := &history[i]
		k := key{e.Action, cuda.DevicePtr(e.Addr)}
		e.Site = 0
		switch e.Action {
		case snapshot.Free:
			freedLater[k.address] = true
		case snapshot.Alloc: // one that is still under way has no note yet
			if _, known := s.buffers[k.address]; !known && !freedLater[k.address] {
				continue
			}
		}
		if notes := unpaired[k]; len(notes) > 0 {
			last := notes[len(notes)-1]
			unpaired[k], e.Site, e.Size = notes[:len(notes)-1], snapshot.SiteID(last+1), d.notes[last].requested
		}
	}
	for i := 1; i < len(history); i++ {
		if before := history[i-1]; history[i].Action == snapshot.Release && (before.Action == snapshot.Trim || before.Action == snapshot.Release) {
			history[i].Site = before.Site
		}
	}
}
