package heap

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// SnapshotOf returns some pools, with their graphs, at one instant, and looks at no others. It skips the ids
// of pools that are gone.
func (st *State) SnapshotOf(ids []pools.ID, graphs []GraphInfo) *snapshot.Snapshot {
	var chosen []*Pool
	var arenas []*arena.Arena
	for _, id := range slices.Compact(slices.Sorted(slices.Values(ids))) {
		p := st.pools[id]
		if p == nil {
			continue
		}
		chosen = append(chosen, p)
		for _, c := range p.Caches() {
			arenas = append(arenas, &c.Arena)
		}
	}
	slices.SortFunc(graphs, func(a, b GraphInfo) int { return cmp.Compare(a.ID, b.ID) })
	s, windows, unowned := st.outline(chosen, graphs)
	arena.Together(arenas, func() {
		var owned []*arena.Segment
		for _, a := range arenas {
			owned = a.AppendSegments(owned)
		}
		slices.SortFunc(owned, func(a, b *arena.Segment) int { return cmp.Compare(a.Addr, b.Addr) })
		s.Time = time.Now()
		s.Segments = st.index.list(slices.Values(owned), len(owned), windows, unowned)
	})
	st.describePages(s.Segments, windows)
	if used := renumberSites(s.Segments); len(used) > 1 {
		s.Sites = st.heap.Sites.Pick(used)
	}
	return s
}

// renumberSites renumbers the call sites in segments without gaps. It returns the old ids,
// indexed by the new ones.
func renumberSites(segments []snapshot.Segment) (used []snapshot.SiteID) {
	used, renumbered := []snapshot.SiteID{0}, map[snapshot.SiteID]snapshot.SiteID{}
	for _, seg := range segments {
		for i, b := range seg.Blocks {
			if b.Site == 0 {
				continue
			}
			if renumbered[b.Site] == 0 {
				renumbered[b.Site], used = snapshot.SiteID(len(used)), append(used, b.Site)
			}
			seg.Blocks[i].Site = renumbered[b.Site]
		}
	}
	return used
}
