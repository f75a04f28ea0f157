package donors

import (
	"slices"

	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/mem/place"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// givesTo reports whether other could take over c's holes as they are.
func givesTo(c, other *heap.Cache) bool {
	return c != other && c.Source() == other.Source() && c.Graph == other.Graph && c.Phase() != heap.Claimed && !c.Pool.Ordered && c.Account.Awake()
}

// Neighbours implements [heap.Donors]. They are c's own family, and those of the streams
// that its stream has waited for. Unless asked for all, it keeps to the latest few of each.
func (l *List) Neighbours(c *heap.Cache, all bool) []*heap.Cache {
	latest := func(key family) []*heap.Cache {
		members := l.families[key]
		return members[max(0, len(members)-arena.PatienceFor(all)):]
	}
	clear(l.near)
	l.near = l.near[:0]
	for _, donor := range latest(familyOf(c)) {
		if givesTo(donor, c) {
			l.near = append(l.near, donor)
		}
	}
	for _, f := range c.Line.Followed() {
		for _, donor := range latest(family{backing: c.Source(), line: f.Line}) {
			if givesTo(donor, c) && !notesOn(donor).spared {
				l.near = append(l.near, donor)
			}
		}
	}
	return l.near
}

// Take implements [heap.Donors].
func (l *List) Take(c, donor *heap.Cache, size int64) (took bool) {
	return l.takeHoles(c, donor, size, nil) > 0
}

// takeHoles moves about size bytes of donor's holes to c, largest first. It takes those
// that c's stream may use at once, or that wait lets it use. The caller holds c's lock.
func (l *List) takeHoles(c, donor *heap.Cache, size int64, wait func(timeline.Fence) bool) (took int64) {
	donor.Exclusive(func() {
		donor.Drain()
		grain := max(c.Grain, donor.Grain)
		l.holes = donor.Holes(l.holes[:0], grain)
		slices.Reverse(l.holes)
		wanted := pages.RoundUp(size, grain)
		for hole := range l.byAge(donor, l.holes) {
			class := blocks.Large
			if c.Whole {
				class = place.PlainClass(hole.Size, size)
			} else if hole.Span = donor.Portion(hole.Span, wanted-took, &c.Arena); hole.Size == 0 {
				continue
			}
			if hole.Size < size && c.Whole || c.Account != donor.Account && c.Account.Admit(hole.Size) != nil {
				continue
			}
			if past := donor.After(hole); !past.Precedes(c.Line.ForMemory()) && (wait == nil || !wait(past)) {
				continue
			}
			donor.Cut(hole)
			c.Adopt(hole.Span, class, c.Now().Epoch)
			c.List()
			if took += hole.Size; took >= wanted {
				return
			}
		}
	})
	return took
}
