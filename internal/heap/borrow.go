package heap

import (
	"errors"
	"slices"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// borrow gives the borrower about need bytes of freed memory whose work is unfinished,
// and has the device order the two uses.
func (st *State) borrow(d Demand, need int64, only *Pool) (took bool, err error) {
	c := d.Cache
	// The lease may have ended while the heap's lock was dropped, and must not end now:
	// a wait on a released stream is in no epoch, and could break another holder's capture.
	err = d.Borrower.While(func() (err error) {
		if !c.Line().Frozen() {
			c.Exclusive(func() {
				if err = c.serves(); err == nil { // a sweep may have removed it since the last try
					took, err = st.borrowFor(c, d.Size, need, only)
				}
			})
		}
		return err
	})
	return took, err
}

func (st *State) borrowFor(c *Cache, size, need int64, only *Pool) (took bool, err error) {
	var offers timeline.Offers
	var lenders []*Cache
	// A stream that other code is capturing cannot be sealed, and so not waited for. A wait
	// for a lane would pull the borrower into that capture. The whole device is sealed only
	// once it has been chosen, since that can break a capture.
	usable := func(f timeline.Fence) bool {
		return f.Passed() || !f.Line.IsLane() && !f.Collective() && (f.NeedsWholeDevice() || f.Seal() == nil)
	}
	allUsable := func(work timeline.Fences) bool {
		return !slices.ContainsFunc(work, func(f timeline.Fence) bool { return !usable(f) })
	}
	c.EachPending(func(bytes int64, others timeline.Fences, _ timeline.Fence) {
		if allUsable(others) {
			offers.Add(bytes, others...)
		}
	})
	for _, donor := range st.listed {
		if !givesTo(donor, c) || only != nil && donor.Pool != only {
			continue
		}
		lenders = append(lenders, donor)
		donor.Exclusive(func() {
			for hole := range st.holesByAge(donor) {
				if (!c.Whole || hole.Size >= size) && usable(donor.After(hole)) {
					offers.Add(hole.Size, donor.After(hole))
				}
			}
		})
	}
	chosen := offers.Choose(need)
	isChosen := func(work ...timeline.Fence) bool {
		key, _ := timeline.KeyOf(work...)
		return chosen[key] && allUsable(work)
	}
	got, err := c.Hasten(size, func(work timeline.Fences) bool { return isChosen(work...) })
	for _, donor := range lenders {
		if got < size && err == nil {
			got += st.takeHoles(c, donor, size, func(past timeline.Fence) bool {
				if err != nil || !isChosen(past) {
					return false
				}
				err = past.Order(c.Line().ForMemory())
				return err == nil
			})
		}
	}
	if errors.Is(err, fault.ErrCapturing) {
		err = nil
	}
	return got > 0, err
}
