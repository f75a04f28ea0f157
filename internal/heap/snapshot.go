package heap

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/arena"
	"github.com/gpumem/gpumem/internal/blocks"
	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// Snapshot returns the heap at one instant. It changes nothing.
func (h *Heap) Snapshot() *snapshot.Snapshot {
	h.mu.Lock()
	s := h.snapshot()
	h.mu.Unlock()
	s.Device.Processes = h.processes()
	return s
}

// processes returns who uses the device, or nil if that is not wholly known.
func (h *Heap) processes() []snapshot.Process {
	if h.config.Monitor == nil {
		return nil
	}
	usage, err := h.config.Monitor.Usage(h.uuid)
	if err != nil || usage.ProcessesUnknown {
		return nil
	}
	processes := make([]snapshot.Process, len(usage.Processes))
	for i, p := range usage.Processes {
		if p.Bytes < 0 {
			return nil
		}
		processes[i] = snapshot.Process(p)
	}
	return processes
}

func (h *Heap) snapshot() *snapshot.Snapshot {
	s := &snapshot.Snapshot{Device: h.info}
	s.Device.Limit = h.store.Limit
	if free, _, err := h.deviceUse(); err == nil {
		s.Device.Free = free
	}
	for _, p := range h.sortedPools() {
		s.Pools = append(s.Pools, p.describe())
	}
	counted := h.describeGraphs(s)

	_, unlock := h.lockAll()
	s.Time = time.Now()
	unowned, listed := h.unowned(counted), listing{}
	s.Segments = make([]snapshot.Segment, 0, h.arenas.Index.Len()+len(unowned))
	for seg := range h.arenas.Index.All() {
		if seg.Owner.Run == (blocks.Run{}) {
			continue
		}
		out := describeSegment(seg, counted)
		if out.Blocks = listed.add(seg); out.Kind == snapshot.Pinned {
			s.HostSegments = append(s.HostSegments, out)
		} else {
			for len(unowned) > 0 && unowned[0].Addr < out.Addr {
				s.Segments, unowned = append(s.Segments, unowned[0]), unowned[1:]
			}
			s.Segments = append(s.Segments, out)
		}
	}
	listed.fill()
	if h.log != nil {
		s.History = h.log.Events()
	}
	unlock()
	s.Sites = h.arenas.Sites.Table()
	s.Segments = append(s.Segments, unowned...)
	return s
}

// describeGraphs lists the graphs, and returns for each window the units whose
// pages it is the first to map.
func (h *Heap) describeGraphs(s *snapshot.Snapshot) map[*Graph]pages.Units {
	counted, seen := map[*Graph]pages.Units{}, map[*pages.Page]bool{}
	for _, g := range slices.SortedFunc(maps.Values(h.graphs), byID) {
		out := snapshot.Graph{
			ID: g.id, Pool: g.pool.account.Pool, Name: g.name.Load(), Began: g.began, Origin: g.caller, Holds: len(g.firm),
			Capturing: g.phase == capturing, Overdue: g.phase == capturing && g.overdue.Load(), Launches: g.launches.Load(),
		}
		if w := g.window; w != nil {
			out.Window = uint64(w.Range.Base())
			out.Shared, out.Private = w.Bytes()
			var units pages.Units
			for _, b := range w.Range.Bindings(w.Range.Backed) {
				if !seen[b.Page] && !g.pool.account.Suspended() {
					seen[b.Page] = true
					units.Add(b.Run())
				}
			}
			counted[g] = units
		}
		if g.phase != closed {
			s.Graphs = append(s.Graphs, out)
		}
	}
	return counted
}

// A listing gathers the blocks of segments whose arenas are locked.
type listing map[*arena.Arena]*arena.Lister

// add returns the segment's blocks, which are blank until fill.
func (l listing) add(seg *arena.Segment) []snapshot.Block {
	a := seg.Owner.Arena
	if l[a] == nil {
		l[a] = a.Lister()
	}
	return l[a].Add(seg)
}

func (l listing) fill() {
	for a, lister := range l {
		if g := cacheOf(a).graph; g != nil && g.phase != closed {
			lister.Fill(snapshot.Scratch)
		} else {
			lister.Fill(snapshot.Idle)
		}
	}
}

func describeSegment(seg *arena.Segment, counted map[*Graph]pages.Units) (out snapshot.Segment) {
	c := cacheOf(seg.Owner.Arena)
	out = snapshot.Segment{
		Addr: uint64(seg.Addr), Size: seg.Size, Reserved: seg.Size, Pool: seg.Pool, Stream: c.Stream(),
		Kind: c.Kind, Small: seg.Owner.Class == blocks.Small,
	}
	if c.graph != nil {
		out.Graph = c.graph.id
	}
	if c.Kind == snapshot.Window {
		out.Reserved = int64(counted[c.graph].Count(c.region().Range.Run(seg.Span))) * pages.UnitSize
	} else if c.Account.Suspended() {
		out.Reserved = 0
	}
	return out
}

// unowned returns the memory that is in no arena, in order of address.
func (h *Heap) unowned(counted map[*Graph]pages.Units) (all []snapshot.Segment) {
	add := func(span segments.Span, kind snapshot.SegmentKind, pool pools.ID) *snapshot.Segment {
		all = append(all, snapshot.Segment{
			Addr: uint64(span.Addr), Size: span.Size, Reserved: span.Size, Pool: pool, Stream: snapshot.NoStream, Kind: kind,
			Blocks: []snapshot.Block{{Addr: uint64(span.Addr), Size: span.Size}},
		})
		return &all[len(all)-1]
	}
	for run := range h.home.Range.Idle(nil).Runs() {
		add(h.home.Range.Span(run), snapshot.Mapped, pools.Default)
	}
	for _, span := range h.idlePlain {
		add(span, snapshot.Plain, pools.Default)
	}
	for g, units := range counted {
		for run := range units.Without(g.window.Range.Owned, nil).Runs() {
			add(g.window.Range.Span(run), snapshot.Window, g.pool.account.Pool).Graph = g.id
		}
	}
	spare := h.store.SpareBytes()
	for _, p := range h.sortedPools() {
		if aside := h.store.SetAside(&p.account); aside > 0 {
			add(segments.Span{Size: aside}, snapshot.Spare, p.account.Pool)
			spare -= aside
		}
	}
	if spare > 0 {
		add(segments.Span{Size: spare}, snapshot.Spare, pools.Default)
	}
	slices.SortStableFunc(all, func(a, b snapshot.Segment) int { return cmp.Compare(a.Addr, b.Addr) })
	return all
}
