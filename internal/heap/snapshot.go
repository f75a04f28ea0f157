package inspect

import (
	"cmp"
	"iter"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/graph"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/history"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// Snapshot returns the allocator at one instant, but for who else uses the device.
func (v View) Snapshot() *snapshot.Snapshot { return v.BeginSnapshot()() }

// BeginSnapshot does the part of Snapshot that needs locks. finish does the rest with none,
// so that a long history holds nobody up. It must be called once.
func (v View) BeginSnapshot() (finish func() *snapshot.Snapshot) {
	var events history.View
	h, s, all := v.Heap(), v.emptySnapshot(), v.sortedPools()
	if free, _, err := v.DeviceUse(); err == nil {
		s.Device.Free = free
	}
	for _, p := range all {
		s.Pools = append(s.Pools, describePool(p))
	}
	windows := v.describeGraphs(s, v.Graphs.Describe(v.State))
	unowned := v.unowned(all, windows)
	arena.Together(v.AllArenas(), func() {
		s.Time = time.Now()
		s.Segments = listSegments(v.Arenas.Segments(), v.Arenas.Index.Len(), windows, unowned)
		if v.Log != nil {
			h.Events.Paused(func() { events = v.Log.View() })
		}
	})
	v.Host.Inspect(func(arenas *arena.Shared, _ int64) {
		if arenas.Index.Len() > 0 {
			s.HostSegments = listSegments(arenas.Segments(), arenas.Index.Len(), nil, nil)
		}
	})
	v.describePages(s.Segments, windows)
	v.describeRequests(s)
	return func() *snapshot.Snapshot {
		s.History, s.Sites = events.Events(), h.Sites.Table()
		return s
	}
}

func (v View) emptySnapshot() *snapshot.Snapshot {
	d := v.Heap().Device
	s := &snapshot.Snapshot{Device: snapshot.Device{Index: int(d.Ordinal), Name: d.Name, Total: d.Total, Limit: v.Store.Limit}}
	if v.SparsestStacks > 1 {
		s.StackRate = v.SparsestStacks
	}
	return s
}

// A windowShare is the part of a pool's pages that one window counts: those that it is
// the first to map. A sum over segments then counts each page once.
type windowShare struct {
	graph.Description
	counted pages.Units
}

func (v View) describeGraphs(s *snapshot.Snapshot, graphs []graph.Description) map[snapshot.GraphID]windowShare {
	windows, seen := map[snapshot.GraphID]windowShare{}, map[*pages.Page]bool{}
	for _, g := range graphs {
		if !g.Closed {
			s.Graphs = append(s.Graphs, g.Graph)
		}
		if g.Range == nil {
			continue
		}
		share := windowShare{Description: g}
		if !v.Pools[g.Pool].Account.Suspended() {
			for _, b := range g.Range.Bindings(g.Range.Backed) {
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

// listSegments merges at most count segments, whose arenas are all locked, with unowned
// ones. All are in order of address.
func listSegments(owned iter.Seq[*arena.Segment], count int, windows map[snapshot.GraphID]windowShare, unowned []snapshot.Segment) []snapshot.Segment {
	all := make([]snapshot.Segment, 0, count+len(unowned))
	listers, sparse := map[*arena.Arena]*arena.Lister{}, map[uint64]*pages.Range{}
	for seg := range owned {
		a, out := seg.Owner.Arena, describeSegment(seg, windows)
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
		if c := heap.CacheOf(a); c.InGraph() || c.Lent && c.SharesPages {
			lister.Fill(snapshot.Scratch)
		} else {
			lister.Fill(snapshot.Idle)
		}
	}
	return splitSparse(append(all, unowned...), sparse)
}

func describeSegment(seg *arena.Segment, windows map[snapshot.GraphID]windowShare) snapshot.Segment {
	c := heap.CacheOf(seg.Owner.Arena)
	out := snapshot.Segment{
		Addr: uint64(seg.Addr), Size: seg.Size, Reserved: seg.Size, Pool: seg.Pool, Stream: c.Stream(),
		Graph: c.Graph, Kind: c.Kind, Small: seg.Owner.Class == blocks.Small,
	}
	if c.SharesPages && c.Sparse == nil {
		w := windows[c.Graph]
		out.Reserved = int64(w.counted.Count(w.Range.Run(seg.Span))) * pages.UnitSize
	} else if c.Account.Suspended() {
		out.Reserved = 0
	}
	return out
}

// unowned returns the memory of some pools that is in no arena, in order of address.
func (v View) unowned(of []*heap.Pool, windows map[snapshot.GraphID]windowShare) (all []snapshot.Segment) {
	add := func(span segments.Span, kind snapshot.SegmentKind, pool pools.ID) *snapshot.Segment {
		all = append(all, snapshot.Segment{
			Addr: uint64(span.Addr), Size: span.Size, Reserved: span.Size, Pool: pool, Stream: snapshot.NoStream, Kind: kind,
			Blocks: []snapshot.Block{{Addr: uint64(span.Addr), Size: span.Size}},
		})
		return &all[len(all)-1]
	}
	for _, w := range windows {
		for run := range w.counted.Without(w.Range.Owned, nil).Runs() {
			add(w.Range.Span(run), snapshot.Window, w.Pool).Graph = w.ID
		}
	}
	for _, p := range of {
		if aside := v.Store.SetAside(&p.Account); aside > 0 {
			add(segments.Span{Size: aside}, snapshot.Spare, p.Account.Pool)
		}
	}
	if slices.Contains(of, v.Default) { // it counts what is nobody's
		for run := range v.Home.Range.Idle(nil).Runs() {
			add(v.Home.Range.Span(run), snapshot.Mapped, pools.Default)
		}
		for _, span := range v.IdlePlain {
			add(span, snapshot.Plain, pools.Default)
		}
		for _, span := range v.IdleManaged {
			add(span, snapshot.Managed, pools.Default)
		}
		if spare := v.Store.Spare(nil); spare > 0 {
			add(segments.Span{Size: spare}, snapshot.Spare, pools.Default)
		}
	}
	slices.SortStableFunc(all, func(a, b snapshot.Segment) int { return cmp.Compare(a.Addr, b.Addr) })
	return all
}
