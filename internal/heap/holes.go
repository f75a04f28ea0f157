package heap

import (
	"iter"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/snapshot"
)

// byAge yields the given holes of c. It splits each hole that looks busy into parts by when
// they were freed, since work on the older parts may have finished.
func (st *State) byAge(c *Cache, holes []arena.Hole) iter.Seq[arena.Hole] {
	return func(yield func(arena.Hole) bool) {
		for _, hole := range holes {
			if c.After(hole).Passed() {
				st.parts = append(st.parts[:0], hole)
			} else {
				st.parts = c.AppendByAge(st.parts[:0], hole)
			}
			for _, part := range st.parts {
				if !yield(part) {
					return
				}
			}
		}
	}
}

// holesByAge is byAge for all of c's holes. The caller holds c's lock, and must not list other
// holes during the iteration, since the slices are reused.
func (st *State) holesByAge(c *Cache) iter.Seq[arena.Hole] {
	st.holes = c.Holes(st.holes[:0], c.Grain)
	return st.byAge(c, st.holes)
}

// holeBytes returns the size of c's holes. The caller holds c's lock.
func (c *Cache) holeBytes() (bytes int64) {
	for _, hole := range c.Holes(nil, c.Grain) {
		bytes += hole.Size
	}
	return bytes
}

// eachBusy calls f for each piece of c's freed memory that unfinished work may still use, with
// the fences of that work. It skips memory that waits for a collective, since another rank may
// be waiting for us before it joins that collective. The caller holds c's lock.
func (st *State) eachBusy(c *Cache, f func(bytes int64, work timeline.Fences)) {
	var work timeline.Fences
	report := func(bytes int64, others timeline.Fences, own timeline.Fence) {
		work = work[:0]
		work.Merge(others)
		work.Merge(c.busyUntil)
		work.Add(own)
		if bytes > 0 && len(work) > 0 && !slices.ContainsFunc(work, timeline.Fence.Collective) {
			f(bytes, work)
		}
	}
	reportBlock := report
	if sparse, ok := c.backing.(Sparse); ok {
		sparse.EachLeaving(func(bytes int64, work timeline.Fences) { report(bytes, work, timeline.Fence{}) })
		// An elastic buffer's one block spans all its addresses, so report the backed bytes instead.
		reportBlock = func(_ int64, others timeline.Fences, own timeline.Fence) {
			report(c.Sparse.Owned().Size(), others, own)
		}
	}
	for hole := range st.holesByAge(c) {
		reportBlock(hole.Size, nil, c.After(hole))
	}
	c.EachPending(reportBlock)
}

// workOnIdle returns the work that keeps freed memory from going back to the driver.
func (st *State) workOnIdle() (all timeline.Fences) {
	fillsPage := st.releasable(nil) > 0
	for _, c := range st.listed {
		c.Exclusive(func() {
			onlyStranded := c.Kind == snapshot.Mapped && !fillsPage && !c.HasPending()
			if !c.KeepsIdle() && !c.Account.Suspended() && !onlyStranded {
				st.eachBusy(c, func(_ int64, work timeline.Fences) { all.Merge(work) })
			}
		})
	}
	all.Sort()
	return all
}

// isLeaving reports whether c is an elastic buffer's cache with memory that was given back but
// is still mapped.
func isLeaving(c *Cache) bool {
	return c.Role == Elastic && c.Sparse.IdleBytes() > 0
}
