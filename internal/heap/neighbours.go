package heap

import (
	"slices"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/mem/place"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// givesTo reports whether other could take over c's holes as they are.
func givesTo(c, other *Cache) bool {
	return c != other && c.backing == other.backing && c.Graph == other.Graph && c.phase != Claimed && c.Role != CallerOrdered && c.Account.Awake() && !anchored(c)
}

// neighbours returns the caches whose freed memory c may be able to take with no wait, even
// while work on it is unfinished. They are c's own family, and the families of the streams
// that c's stream has waited for. Unless all is set, it returns only the latest few of each
// family. The slice is valid until the next call.
func (st *State) neighbours(c *Cache, all bool) []*Cache {
	latest := func(key family) []*Cache {
		members := st.families[key]
		return members[max(0, len(members)-arena.PatienceFor(all)):]
	}
	clear(st.near)
	st.near = st.near[:0]
	for _, donor := range latest(familyOf(c)) {
		if givesTo(donor, c) {
			st.near = append(st.near, donor)
		}
	}
	for _, f := range c.Line().Followed() {
		for _, donor := range latest(family{backing: c.backing, line: f.Line}) {
			if givesTo(donor, c) && !donor.asDonor.spared {
				st.near = append(st.near, donor)
			}
		}
	}
	return st.near
}

// takeHoles moves about size bytes of donor's holes to c, largest first. It takes a hole if
// c's stream already follows the hole's work. Otherwise it calls wait, if that is set, and
// takes the hole if wait has made the stream follow that work. The caller holds c's lock.
func (st *State) takeHoles(c, donor *Cache, size int64, wait func(timeline.Fence) bool) (took int64) {
	donor.Exclusive(func() {
		donor.Drain()
		grain := max(c.Grain, donor.Grain)
		st.holes = donor.Holes(st.holes[:0], grain)
		slices.Reverse(st.holes)
		wanted := pages.RoundUp(size, grain)
		for hole := range st.byAge(donor, st.holes) {
			if hole.Class == blocks.Intact {
				continue // c's hits would split its pages
			}
			if wait == nil && hole.Class != blocks.Small && place.NeedsFinePage(&c.Arena, size) {
				continue // c needs a small page and this hole may be on large ones, so c would take hole after hole in vain
			}
			class := blocks.Large
			if c.Whole {
				class = place.PlainClass(hole.Size, size)
			} else if hole.Span = donor.Portion(hole.Span, wanted-took, &c.Arena); hole.Size == 0 {
				continue
			}
			if hole.Size < size && c.Whole || c.Account != donor.Account && c.Account.Admit(hole.Size) != nil {
				continue
			}
			if past := donor.After(hole); !past.Precedes(c.Line().ForMemory()) && (wait == nil || !wait(past)) {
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
