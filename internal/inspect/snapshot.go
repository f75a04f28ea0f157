package inspect

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/arena"
	"github.com/gpumem/gpumem/internal/blocks"
	"github.com/gpumem/gpumem/internal/graph"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/history"
	"github.com/gpumem/gpumem/internal/pages"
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
	h := v.Heap()
	d := h.Device
	s := &snapshot.Snapshot{Device: snapshot.Device{Index: int(d.Ordinal), Name: d.Name, Total: d.Total, Limit: v.Store.Limit}}
	if free, _, err := v.DeviceUse(); err == nil {
		s.Device.Free = free
	}
	for _, p := range v.sortedPools() {
		s.Pools = append(s.Pools, describePool(p))
	}
	windows := v.describeGraphs(s)
	unowned := v.unowned(windows)
	arena.Together(v.AllArenas(), func() {
		s.Time = time.Now()
		s.Segments = listSegments(&v.Arenas, windows, unowned)
		if v.Log != nil {
			h.Events.Paused(func() { events = v.Log.View() })
		}
	})
	v.Host.Inspect(func(arenas *arena.Shared, _ int64) {
		if arenas.Index.Len() > 0 {
			s.HostSegments = listSegments(arenas, nil, nil)
		}
	})
	v.describePages(s.Segments, windows)
	v.describeRequests(s)
	if v.SparsestStacks > 1 {
		s.StackRate = v.SparsestStacks
	}
	return func() *snapshot.Snapshot {
		s.History, s.Sites = events.Events(), h.Sites.Table()
		return s
	}
}

// A windowShare is the part of a pool's pages that one window counts: those that it is
// the first to map. A sum over segments then counts each page once.
type windowShare struct {
	graph.Description
	counted pages.Units
}

func (v View) describeGraphs(s *snapshot.Snapshot) map[snapshot.GraphID]windowShare {
	windows, seen := map[snapshot.GraphID]windowShare{}, map[*pages.Page]bool{}
	for _, g := range v.Graphs.Describe(v.State) {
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

// listSegments merges the segments of arenas, which are all locked, with unowned ones,
// in order of address.
func listSegments(arenas *arena.Shared, windows map[snapshot.GraphID]windowShare, unowned []snapshot.Segment) []snapshot.Segment {
	all := make([]snapshot.Segment, 0, arenas.Index.Len()+len(unowned))
	listers := map[*arena.Arena]*arena.Lister{}
	for seg := range arenas.Segments() {
		a, out := seg.Owner.Arena, describeSegment(seg, windows)
		if listers[a] == nil {
			listers[a] = a.Lister()
		}
		out.Blocks = listers[a].Add(seg)
		for len(unowned) > 0 && unowned[0].Addr < out.Addr {
			all, unowned = append(all, unowned[0]), unowned[1:]
		}
		all = append(all, out)
	}
	for a, lister := range listers {
		if heap.CacheOf(a).InGraph() {
			lister.Fill(snapshot.Scratch)
		} else {
			lister.Fill(snapshot.Idle)
		}
	}
	return append(all, unowned...)
}

func describeSegment(seg *arena.Segment, windows map[snapshot.GraphID]windowShare) snapshot.Segment {
	c := heap.CacheOf(seg.Owner.Arena)
	out := snapshot.Segment{
		Addr: uint64(seg.Addr), Size: seg.Size, Reserved: seg.Size, Pool: seg.Pool, Stream: c.Stream(),
		Graph: c.Graph, Kind: c.Kind, Small: seg.Owner.Class == blocks.Small,
	}
	if c.SharesPages {
		w := windows[c.Graph]
		out.Reserved = int64(w.counted.Count(w.Range.Run(seg.Span))) * pages.UnitSize
	} else if c.Account.Suspended() {
		out.Reserved = 0
	}
	return out
}

// unowned returns the memory that is in no arena, in order of address.
func (v View) unowned(windows map[snapshot.GraphID]windowShare) (all []snapshot.Segment) {
	add := func(span segments.Span, kind snapshot.SegmentKind, pool pools.ID) *snapshot.Segment {
		all = append(all, snapshot.Segment{
			Addr: uint64(span.Addr), Size: span.Size, Reserved: span.Size, Pool: pool, Stream: snapshot.NoStream, Kind: kind,
			Blocks: []snapshot.Block{{Addr: uint64(span.Addr), Size: span.Size}},
		})
		return &all[len(all)-1]
	}
	for run := range v.Home.Range.Idle(nil).Runs() {
		add(v.Home.Range.Span(run), snapshot.Mapped, pools.Default)
	}
	for _, span := range v.IdlePlain {
		add(span, snapshot.Plain, pools.Default)
	}
	for _, w := range windows {
		for run := range w.counted.Without(w.Range.Owned, nil).Runs() {
			add(w.Range.Span(run), snapshot.Window, w.Pool).Graph = w.ID
		}
	}
	spare := v.Store.SpareBytes()
	for _, p := range v.sortedPools() {
		if aside := v.Store.SetAside(&p.Account); aside > 0 {
			add(segments.Span{Size: aside}, snapshot.Spare, p.Account.Pool)
			spare -= aside
		}
	}
	if spare > 0 {
		add(segments.Span{Size: spare}, snapshot.Spare, pools.Default)
	}
	slices.SortStableFunc(all, func(a, b snapshot.Segment) int { return cmp.Compare(a.Addr, b.Addr) })
	return all
}
