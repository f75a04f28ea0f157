package heap

import (
	"cmp"
	"iter"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/history"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// GraphInfo is a graph as a snapshot needs it.
type GraphInfo struct {
	snapshot.Graph
	// Closed means that the entry has memory but no graph to list: the graph was closed, or
	// the memory is lent work's.
	Closed bool
	// Range is the addresses of the graph's window, or nil.
	Range *pages.Range
}

// BeginSnapshot does the part of a snapshot of device memory that needs locks. finish does the rest
// without locks, so that copying a long history blocks nobody. finish must be called exactly once.
func (st *State) BeginSnapshot(graphs []GraphInfo) (finish func() *snapshot.Snapshot) {
	var events history.View
	s, windows, unowned := st.outline(st.Pools(), graphs)
	if free, _, err := st.DeviceUse(); err == nil {
		s.Device.Free = free
	}
	st.index.together(func() {
		s.Time = time.Now()
		s.Segments = st.index.list(st.index.shared.Segments(), st.index.shared.Index.Len(), windows, unowned)
		if st.log != nil {
			st.heap.Events.Paused(func() { events = st.log.View() })
		}
	})
	st.describePages(s.Segments, windows)
	st.describeRequests(s)
	return func() *snapshot.Snapshot {
		s.History, s.Sites = events.Events(), st.heap.Sites.Table()
		return s
	}
}

// outline begins a snapshot of some pools and their graphs, with all that needs no arena's lock.
func (st *State) outline(of []*Pool, graphs []GraphInfo) (s *snapshot.Snapshot, windows map[snapshot.GraphID]windowShare, unowned []snapshot.Segment) {
	d := st.heap.Device
	s = &snapshot.Snapshot{Device: snapshot.Device{Index: int(d.Ordinal), Name: d.Name, Total: d.Total, Limit: st.store.LeastLimit()}}
	if st.sparsestStacks > 1 {
		s.StackRate = st.sparsestStacks
	}
	for _, p := range of {
		s.Pools = append(s.Pools, describePool(p))
	}
	windows = st.describeGraphs(s, graphs)
	return s, windows, st.unowned(of, windows)
}

// A windowShare is the pages that a snapshot attributes to one window. A pool's windows share pages,
// so each page goes to the first window that maps it, and a sum over segments counts each page once.
type windowShare struct {
	GraphInfo
	counted pages.Units
}

func (st *State) describeGraphs(s *snapshot.Snapshot, graphs []GraphInfo) map[snapshot.GraphID]windowShare {
	windows, seen := map[snapshot.GraphID]windowShare{}, map[*pages.Page]bool{}
	for _, g := range graphs {
		if !g.Closed {
			s.Graphs = append(s.Graphs, g.Graph)
		}
		if g.Range == nil {
			continue
		}
		share := windowShare{GraphInfo: g}
		if !st.pools[g.Pool].account.Suspended() {
			for _, b := range g.Range.Bindings(g.Range.Backed()) {
				if !seen[b.Page] {
					seen[b.Page] = true
					share.counted.Add(b.Run())
				}
			}
		}
		windows[g.ID] = share
	}
	return windows
}

// list describes the owned segments, of which there are at most count, and merges them with
// the unowned ones. Both inputs and the result are in order of address. The caller holds the
// locks of all the owning arenas.
func (x *Index) list(owned iter.Seq[*arena.Segment], count int, windows map[snapshot.GraphID]windowShare, unowned []snapshot.Segment) []snapshot.Segment {
	all := make([]snapshot.Segment, 0, count+len(unowned))
	listers, sparse := map[*arena.Arena]*arena.Lister{}, map[uint64]*pages.Range{}
	for seg := range owned {
		a, out := seg.Owner.Arena, describeSegment(x.caches[seg.Owner.Arena], seg, windows)
		if listers[a] == nil {
			listers[a] = a.Lister()
		}
		out.Blocks = listers[a].Add(seg)
		if a.Sparse != nil {
			sparse[out.Addr] = a.Sparse
		}
		for len(unowned) > 0 && unowned[0].Addr < out.Addr {
			all, unowned = append(all, unowned[0]), unowned[1:]
		}
		all = append(all, out)
	}
	for a, lister := range listers {
		if c := x.caches[a]; c.InGraph() || c.Role == Lent && c.SharesPages {
			lister.Fill(snapshot.Scratch)
		} else {
			lister.Fill(snapshot.Idle)
		}
	}
	return splitSparse(append(all, unowned...), sparse)
}

func describeSegment(c *Cache, seg *arena.Segment, windows map[snapshot.GraphID]windowShare) snapshot.Segment {
	out := snapshot.Segment{
		Addr: uint64(seg.Addr), Size: seg.Size, Reserved: seg.Size, Pool: seg.Pool, Stream: c.Stream(),
		Graph: c.Graph, Kind: c.Kind, Small: seg.Owner.Class == blocks.Small,
	}
	switch {
	case seg.Owner.Class == blocks.Host:
		out.Kind, out.Reserved = snapshot.Spilled, 0
	case c.SharesPages && c.Role != Elastic:
		w := windows[c.Graph]
		out.Reserved = int64(w.counted.Count(w.Range.Run(seg.Span))) * pages.UnitSize
	case c.Account.Suspended():
		out.Reserved = c.Pool.heap.state.residentIn(c, seg)
	}
	return out
}

// unowned returns the memory of some pools that is in no arena, in order of address.
func (st *State) unowned(of []*Pool, windows map[snapshot.GraphID]windowShare) (all []snapshot.Segment) {
	add := func(span segments.Span, kind snapshot.SegmentKind, pool pools.ID) *snapshot.Segment {
		all = append(all, snapshot.Segment{
			Addr: uint64(span.Addr), Size: span.Size, Reserved: span.Size, Pool: pool, Stream: snapshot.NoStream, Kind: kind,
			Blocks: []snapshot.Block{{Addr: uint64(span.Addr), Size: span.Size}},
		})
		return &all[len(all)-1]
	}
	for _, w := range windows {
		for run := range w.counted.Without(w.Range.Owned(), nil).Runs() {
			add(w.Range.Span(run), snapshot.Window, w.Pool).Graph = w.ID
		}
	}
	for _, p := range of {
		if aside := st.store.SetAside(&p.account); aside > 0 {
			add(segments.Span{Size: aside}, snapshot.Spare, p.account.Pool)
		}
	}
	if slices.Contains(of, st.defaultPool) { // memory of no pool is counted under the default pool
		for run := range st.home.Range.Idle().Runs() {
			add(st.home.Range.Span(run), snapshot.Mapped, pools.Default)
		}
		for run := range st.home.Range.IdleHost(nil).Runs() {
			add(st.home.Range.Span(run), snapshot.Spilled, pools.Default).Reserved = 0
		}
		for _, kind := range wholeKinds {
			for _, span := range *st.idleOf(kind) {
				add(span, kind, pools.Default)
			}
		}
		if spare := st.store.Spare(nil); spare > 0 {
			add(segments.Span{Size: spare}, snapshot.Spare, pools.Default)
		}
	}
	slices.SortStableFunc(all, func(a, b snapshot.Segment) int { return cmp.Compare(a.Addr, b.Addr) })
	return all
}
