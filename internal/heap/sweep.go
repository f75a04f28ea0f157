package donors

import (
	"slices"

	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// Sweep implements [heap.Donors].
func (l *List) Sweep(except *heap.Cache, all bool) {
	clear(l.poller)
	visit := func(c *heap.Cache) (fruitful, stays bool) {
		if c == except {
			return false, true
		}
		c.Exclusive(func() {
			before := c.Size
			stays = !l.collect(c, all)
			fruitful = c.Size < before
			if !stays {
				c.Unlist()
			}
		})
		if !stays {
			l.leaveFamily(c)
		}
		return fruitful, stays
	}
	l.listed = arena.Rotate(l.listed, arena.PatienceFor(all), visit)
	l.fresh = l.heap.Arenas.Donors(l.fresh[:0])
	for _, a := range l.fresh {
		c := heap.CacheOf(a)
		l.families[familyOf(c)] = append(l.families[familyOf(c)], c)
		if _, stays := visit(c); stays {
			l.listed = append(l.listed, c)
		}
	}
	clear(l.fresh)
}

func (l *List) leaveFamily(c *heap.Cache) {
	key := familyOf(c)
	if rest := slices.DeleteFunc(l.families[key], func(other *heap.Cache) bool { return other == c }); len(rest) > 0 {
		l.families[key] = rest
	} else {
		delete(l.families, key)
	}
}

// collect takes the cache's finished holes, and reports whether it can leave the list
// until its next free. The caller holds its lock.
func (l *List) collect(c *heap.Cache, all bool) (spent bool) {
	notesOn(c).spared = c.Phase() == heap.Eager && !all && !c.Line.Retired() && notesOn(c).spares(c)
	// Nobody else can use a lent window's pages unless they are unmapped, which only a
	// shortage is worth. It stays listed, since closing a graph can leave it more to give.
	lentWindow := c.Lent && c.SharesPages && c.Phase() == heap.Eager
	switch {
	case c.Phase() == heap.Capturing || lentWindow && !all:
		return false
	case c.InGraph() || c.Phase() == heap.Claimed || c.Phase() == heap.Removed:
		return true
	case c.Account.InTransition() && !c.Whole:
		return false
	case notesOn(c).spared || slices.ContainsFunc(c.BusyUntil(), l.poller.Busy) || !all && l.poller.Busy(notesOn(c).nextLook):
		return false
	}
	c.DrainUpTo(arena.PatienceFor(all), false)
	l.holes = c.Holes(l.holes[:0], c.Grain)
	latest := c.Fence(0)
	for _, hole := range l.holes {
		latest.Epoch = max(latest.Epoch, hole.Stamp)
	}
	busy := l.poller.Busy(latest)
	l.spans = l.spans[:0]
	oldest, left := latest, 0
	for hole := range l.byAge(c, l.holes) {
		if c.Account.Suspended() || c.After(hole).Passed() { // no work can touch a sleeping pool
			c.Cut(hole)
			l.spans = append(l.spans, hole.Span)
		} else {
			oldest.Epoch, left = min(oldest.Epoch, hole.Stamp), left+1
		}
	}
	const many = 128
	notesOn(c).nextLook = timeline.Fence{}
	if (left > many || left > 0 && oldest.Line.IsWhole()) && !c.HasPending() {
		notesOn(c).nextLook = oldest
	}
	c.Source().Release(l.heap, c, l.spans)
	l.heap.RemoveIfEmpty(c)
	if len(l.spans) > 0 && !all && notesOn(c).quietSweeps == 0 {
		notesOn(c).gaveWhileBusy = true
	}
	// Later sweeps must see whether a cache that gave while busy falls quiet.
	return !lentWindow && !busy && !c.HasPending() && !isLeaving(c) && (c.Phase() != heap.Eager || !notesOn(c).gaveWhileBusy)
}
