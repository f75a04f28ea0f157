package torch

import (
	"slices"

	"github.com/gpumem/gpumem/snapshot"
)

// growth gives addresses to the memory that a history reserves and releases without
// one, so that the viewer's segments add up to the reserved bytes at every step.
//
// Pages are taken from the driver before they have a place, so the history cannot say
// which addresses grew. Those that the following allocations were the first to use did.
type growth struct {
	// firstUsed has, by the index of an Alloc, the pages that it was the first to use.
	firstUsed map[int][]span
	// unused has pages that are not yet needed at the step being undone. The last
	// are needed soonest.
	unused []span
	// surplus is what the viewer's segments have beyond the reserved bytes.
	surplus int64
	// spareAddr is where pages with no known address go.
	spareAddr uint64
}

// newGrowth returns nil for a history that has all of its addresses, as PyTorch's do.
func newGrowth(history []snapshot.Event, final []snapshot.Segment) *growth {
	if !slices.ContainsFunc(history, lacksAddress) {
		return nil
	}
	g := &growth{firstUsed: map[int][]span{}, spareAddr: firstUnused(&snapshot.Snapshot{Segments: final, History: history})}
	used := newSpans()
	for i, e := range history {
		switch e.Action {
		case snapshot.Alloc, snapshot.Free:
			pages := inWholePages(spanOf(e))
			if fresh := used.gaps(pages); len(fresh) > 0 {
				used.put(pages)
				if e.Action == snapshot.Alloc {
					g.firstUsed[i] = fresh
				}
			}
		case snapshot.Release: // any of the pages may have gone, and come again
			used = newSpans()
		}
	}
	for _, seg := range final {
		for _, b := range seg.Blocks {
			if stateNames[b.State] != stateInactive {
				used.put(inWholePages(span{start: b.Addr, end: b.Addr + uint64(b.Size)}))
			}
		}
	}
	for _, seg := range slices.Backward(final) {
		g.unused = append(g.unused, used.gaps(span{start: seg.Addr, end: seg.Addr + uint64(seg.Size)})...)
	}
	return g
}

func lacksAddress(e snapshot.Event) bool {
	return (e.Action == snapshot.Reserve || e.Action == snapshot.Release) && e.Addr == 0
}

func inWholePages(s span) span {
	return span{start: s.start / smallPage * smallPage, end: (max(s.end, s.start+1) + smallPage - 1) / smallPage * smallPage}
}

// balance follows the undoing of the event at index i, and adds or removes segments
// until they add up to what was reserved before it.
func (u *undoer) balance(i int, e snapshot.Event) {
	g := u.growth
	_, reserved := e.Change()
	g.surplus += reserved
	g.unused = append(g.unused, g.firstUsed[i]...)
	if g.surplus < 0 {
		spare := span{start: g.spareAddr, end: g.spareAddr + uint64(-g.surplus), stream: snapshot.NoStream}
		g.spareAddr, g.unused = inWholePages(spare).end, append(g.unused, spare)
		u.restore(e.Time, spare, 1)
	}
	for g.surplus > 0 && len(g.unused) > 0 {
		pages := u.endingInFreePage(g.unused[len(g.unused)-1])
		g.unused = g.unused[:len(g.unused)-1]
		if rest := pages; rest.end-rest.start > uint64(g.surplus) {
			pages.start = pages.end - uint64(g.surplus)
			rest.end = pages.start
			g.unused = append(g.unused, rest)
		}
		for _, free := range u.blocks.gaps(pages) {
			u.remove(e.Time, free)
		}
	}
}

// endingInFreePage shortens s until its last byte is in a segment and in no block, or nothing is left.
// Without it, a surplus of a few bytes would step through the other addresses a few bytes at a time.
func (u *undoer) endingInFreePage(s span) span {
	for s.start < s.end {
		if block, held := u.blocks.around(s.end - 1); held {
			s.end = max(s.start, block.start)
		} else if gap, held := u.segments.around(s.end - 1); !held {
			s.end = max(s.start, gap.start)
		} else {
			break
		}
	}
	return s
}
