package heap

import (
	"errors"
	"slices"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// borrow moves about need bytes of freed memory to the demand's cache, although work on that
// memory is unfinished. It makes the borrowing stream wait for that work on the device, so the
// host does not wait.
func (st *State) borrow(d Demand, need int64, only *Pool) (took bool, err error) {
	c := d.Cache
	// The lease may have ended while the heap's lock was dropped, and must not end during this
	// call. No epoch would cover a wait queued on a released stream, and the wait could break
	// the next holder's capture.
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
	// Some work cannot be waited for. No event can be recorded on a stream that other code is
	// capturing, and waiting for a lane (a stream's captured work) would pull the borrower
	// into that capture. An event for the whole device can break a capture, so it is recorded
	// only once that work has been chosen.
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
