package heap

import (
	"slices"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// Sweep returns to the backings the idle memory whose work has finished. It lets busy caches
// keep some idle memory (see [slackPolicy]), and stops after it has met a few of them.
func (st *State) Sweep() { st.sweep(nil, false) }

// SweepAll is Sweep that looks at every donor, and leaves no slack. It takes free host memory from the caches too.
func (st *State) SweepAll() {
	st.sweep(nil, true)
	st.sweepHost(nil)
}

// sweep is Sweep or, if all is set, a sweep of every donor with no slack. It skips the cache
// except, whose lock the caller may hold.
func (st *State) sweep(except *Cache, all bool) {
	clear(st.poller)
	finished := func(_ *Cache, f timeline.Fence) bool { return !st.poller.Busy(f) }
	st.retiring.Release(arena.PatienceFor(all), func(c *Cache) *timeline.Fences { return &c.busyUntil }, finished, func(c *Cache) { c.busyUntil = nil })
	visit := func(c *Cache) (fruitful, stays bool) {
		if c == except {
			return false, true
		}
		c.Exclusive(func() {
			before := c.Size()
			stays = !st.collect(c, all)
			fruitful = c.Size() < before
			if !stays {
				c.Unlist()
			}
		})
		if !stays {
			st.leaveFamily(c)
		}
		return fruitful, stays
	}
	st.listed = arena.Rotate(st.listed, arena.PatienceFor(all), visit)
	st.fresh = st.index.shared.Donors(st.fresh[:0])
	for _, a := range st.fresh {
		c := st.index.caches[a]
		if c == nil { // it has been removed since
			continue
		}
		key := familyOf(c)
		c.asDonor.family, st.families[key] = key, append(st.families[key], c)
		if _, stays := visit(c); stays {
			st.listed = append(st.listed, c)
		}
	}
	clear(st.fresh)
}

func (st *State) leaveFamily(c *Cache) {
	key := c.asDonor.family
	if rest := slices.DeleteFunc(st.families[key], func(other *Cache) bool { return other == c }); len(rest) > 0 {
		st.families[key] = rest
	} else {
		delete(st.families, key)
	}
}

// collect returns to the backing the cache's holes whose work has finished. It reports whether the
// cache can leave the list of donors until its next free. The caller holds the cache's lock.
func (st *State) collect(c *Cache, all bool) (spent bool) {
	c.asDonor.spared = c.phase == Eager && !all && !c.Line().Retired() && c.asDonor.spares(c)
	// Others can use the pages of lent work's window only once they are unmapped, which is
	// worth doing only in a shortage. The cache stays listed, since closing a graph can leave
	// it with more to give.
	lentWindow := c.Role == Lent && c.SharesPages && c.phase == Eager
	switch {
	case c.phase == Capturing || !all && lentWindow || anchored(c):
		return false
	case c.InGraph() || c.phase == Claimed || c.phase == Removed:
		return true
	case c.Pool.SleepState().InTransition() && !c.Whole:
		return false
	case c.asDonor.spared || len(c.busyUntil) > 0 || !all && st.poller.Busy(c.asDonor.nextLook):
		return false
	}
	c.DrainUpTo(arena.PatienceFor(all), false)
	st.holes = c.Holes(st.holes[:0], c.Grain)
	latest := c.Fence(0)
	for _, hole := range st.holes {
		latest.Epoch = max(latest.Epoch, hole.Stamp)
	}
	busy := st.poller.Busy(latest)
	st.spans = st.spans[:0]
	oldest, left := latest, 0
	for hole := range st.byAge(c, st.holes) {
		if c.Account.Suspended() && !c.Pool.keepsPages || c.After(hole).Passed() { // no work can touch a sleeping pool
			c.Cut(hole)
			st.spans = append(st.spans, hole.Span)
		} else {
			oldest.Epoch, left = min(oldest.Epoch, hole.Stamp), left+1
		}
	}
	const many = 128
	c.asDonor.nextLook = timeline.Fence{}
	if (left > many || left > 0 && oldest.Line.IsWhole()) && !c.HasPending() {
		c.asDonor.nextLook = oldest
	}
	c.backing.Release(st, c, st.spans)
	st.removeIfEmpty(c)
	if len(st.spans) > 0 && !all && c.asDonor.quietSweeps == 0 {
		c.asDonor.gaveWhileBusy = true
	}
	// A cache that gave memory while busy stays listed, so that later sweeps notice when it falls quiet.
	return !lentWindow && !busy && !c.HasPending() && !isLeaving(c) && (c.phase != Eager || !c.asDonor.gaveWhileBusy)
}
