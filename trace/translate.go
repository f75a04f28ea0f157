package trace

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// past is what a trace keeps of the snapshot that it was made from.
type past struct {
	sites     []snapshot.Site
	stackRate int
	pyTorch   bool
	// servedPeak is the peak of live bytes before the trace repeats a request that failed, or -1 if it repeats
	// none.
	servedPeak int64
	// siteOf has the site of each operation that allocates.
	siteOf []snapshot.SiteID
	// pools and streams map the trace's numbers to the snapshot's pools and streams.
	pools   map[uint64]snapshot.Pool
	streams map[uint64]snapshot.StreamID
}

// tagSite labels a new buffer with the number of its past site, for translate to replace.
func (p *player) tagSite(b alloc.Buffer) {
	if past := p.trace.past; past != nil && p.watcher != nil && past.siteOf[p.next] != 0 {
		_ = b.SetLabel(strconv.Itoa(int(past.siteOf[p.next]))) // the snapshot is still useful without the label
	}
}

// poolName returns the name for one of the trace's pools.
func (t *Trace) poolName(index int) string {
	if t.past == nil {
		return fmt.Sprint("pool ", t.pools[index])
	}
	return t.past.pools[t.pools[index]].Name
}

// poolIDs maps each pool of the replay to the id that the user knows from the trace. The allocator's own ids
// count up across the whole process, and mean nothing to the user.
func (p *player) poolIDs() map[pools.ID]pools.ID {
	known := make([]pools.ID, len(p.trace.pools))
	for i, number := range p.trace.pools {
		known[i] = pools.ID(number)
		if p.trace.past != nil {
			known[i] = p.trace.past.pools[number].ID
		}
	}
	// In a snapshot, pool 0 is the default pool, so a trace's pool 0 takes the first id that is free.
	if i := slices.Index(known, pools.Default); i >= 0 {
		free := pools.ID(0)
		for _, id := range slices.Sorted(slices.Values(known)) {
			if id == free {
				free++
			}
		}
		known[i] = free
	}
	ids := map[pools.ID]pools.ID{}
	for id, index := range p.poolIndexes {
		ids[id] = known[index]
	}
	return ids
}

// translateError gives an out-of-memory error the trace's pool ids.
func (p *player) translateError(err error) {
	if failure, is := errors.AsType[*alloc.OutOfMemoryError](err); is {
		ids := p.poolIDs()
		failure.Pool = ids[failure.Pool]
		for i, pool := range failure.Stats.Pools {
			failure.Stats.Pools[i].ID = ids[pool.ID]
		}
	}
}

// translate puts a snapshot of the replay in the trace's terms.
func (p *player) translate(s *snapshot.Snapshot) {
	ids, streams := p.poolIDs(), map[snapshot.StreamID]snapshot.StreamID{snapshot.NoStream: snapshot.NoStream}
	for i, number := range p.trace.streams {
		known := snapshot.StreamID(number)
		if p.trace.past != nil {
			known = p.trace.past.streams[number]
		}
		streams[p.streams[i].ID()] = known
	}
	for i, pool := range s.Pools {
		s.Pools[i].ID = ids[pool.ID]
	}
	slices.SortFunc(s.Pools, func(a, b snapshot.Pool) int { return cmp.Compare(a.ID, b.ID) })
	for i, g := range s.Graphs {
		s.Graphs[i].Pool, s.Graphs[i].Origin = ids[g.Pool], snapshot.Frame{}
	}
	for i, seg := range s.Segments {
		s.Segments[i].Pool, s.Segments[i].Stream = ids[seg.Pool], streams[seg.Stream]
	}
	for i, e := range s.History {
		s.History[i].Pool, s.History[i].Stream = ids[e.Pool], streams[e.Stream]
		if e.Action == snapshot.Wait {
			s.History[i].Addr = uint64(streams[snapshot.StreamID(e.Addr)])
		}
	}
	// The requests' own stacks show only the replay. A spill records its stack even while stacks are off.
	for i := range s.Sites {
		s.Sites[i].Frames = nil
	}
	s.Peak.Pool, s.Peak.Stream, s.Peak.Site = ids[s.Peak.Pool], streams[s.Peak.Stream], snapshot.Site{}
	if p.trace.past != nil {
		p.trace.past.restoreSites(s)
	}
	if f := s.Failure; f != nil {
		f.Pool, f.Stream, f.Site = ids[f.Pool], streams[f.Stream], p.trace.siteAt(p.next)
		f.RunPeak = p.trace.peakLive
		for _, e := range s.History {
			if e.Action == snapshot.OutOfMemory && e.Site != 0 {
				s.Sites[e.Site] = f.Site
			}
		}
	}
}

// siteAt returns an operation's past site if it has one, and else its line as a label.
func (t *Trace) siteAt(op int) snapshot.Site {
	switch {
	case op >= len(t.ops):
		return snapshot.Site{}
	case t.past != nil && t.past.siteOf[op] != 0:
		return t.past.sites[t.past.siteOf[op]]
	}
	return snapshot.Site{Label: t.lineName(op)}
}

// restoreSites replaces the labels of tagSite with the sites that they stand for.
func (p *past) restoreSites(s *snapshot.Snapshot) {
	s.StackRate = p.stackRate
	for i, site := range s.Sites {
		if id, err := strconv.Atoi(site.Label); err == nil {
			s.Sites[i] = p.sites[id]
		}
	}
	// A buffer gets its label after it is allocated, but PyTorch's viewer looks for the site on the allocation's
	// event.
	later := map[uint64]snapshot.SiteID{}
	for b := range s.All().Buffers() {
		later[b.Addr] = b.Site
	}
	for i, e := range slices.Backward(s.History) {
		switch e.Action {
		case snapshot.Free:
			later[e.Addr] = e.Site
		case snapshot.Alloc:
			s.History[i].Site = later[e.Addr]
		}
	}
}
