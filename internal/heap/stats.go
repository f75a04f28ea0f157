package heap

import (
	"cmp"
	"iter"
	"maps"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// The functions in this file and in snapshot*.go only read the heap. They change no use count,
// and move no memory.

func tallyOf(c arena.Counters) snapshot.Tally {
	return snapshot.Tally{Live: c.Live, PeakLive: c.PeakLive, Allocs: c.Allocs, Frees: c.Frees}
}

// add adds other to t, except for the reserved bytes, whose peaks cannot be summed.
func add(t *snapshot.Tally, other snapshot.Tally) {
	t.Live += other.Live
	t.PeakLive += other.PeakLive
	t.Pending += other.Pending
	t.Held += other.Held
	t.Scratch += other.Scratch
	t.Cached += other.Cached
	t.Saved += other.Saved
	t.Spilled += other.Spilled
	t.Allocs += other.Allocs
	t.Frees += other.Frees
}

// tally counts what a pool owns or has set aside.
func (st *State) tally(p *Pool) snapshot.Tally {
	t, suspended := tallyOf(p.past), p.account.Suspended()
	p.EachCache(func(c *Cache) {
		own := tallyOf(c.Counts())
		own.Pending, own.Held = c.Parked()
		if !c.Role.HasTenant() && !suspended {
			own.Spilled = c.Spilled()
			own.Cached = c.Memory() + own.Spilled - c.Counts().Live - own.Pending - own.Held
		}
		add(&t, own)
	})
	if !suspended {
		aside := st.store.SetAside(&p.account)
		t.Reserved, t.Cached = p.account.Bytes()+aside, t.Cached+aside
		t.Scratch = max(0, t.Reserved+t.Spilled-t.Live-t.Pending-t.Held-t.Cached) // transient outputs may overlap
	} else if p.keepsPages {
		t.Reserved = st.resident(p)
	}
	t.Saved = p.saved
	t.PeakReserved = max(p.account.Peak(), t.Reserved)
	t.PeakLive = max(t.Live, min(t.PeakLive, t.PeakReserved+st.store.HostBytes().Peak))
	return t
}

func describePool(p *Pool) snapshot.Pool {
	counts := p.Counts()
	return snapshot.Pool{
		ID: p.account.Pool, Name: p.Name, Kind: p.Kind, Limit: p.account.Limit(), Asleep: p.account.Suspended(),
		Handles: counts[pools.Handle], Captures: counts[pools.Capture], Graphs: counts[pools.Graph],
	}
}

// PoolStats returns a pool's counters, even if the pool is gone.
func (st *State) PoolStats(p *Pool) snapshot.PoolStats {
	if st.pools[p.account.Pool] == nil {
		return snapshot.PoolStats{Pool: describePool(p), Tally: snapshot.Tally{PeakReserved: p.account.Peak()}}
	}
	return snapshot.PoolStats{Pool: describePool(p), Tally: st.tally(p)}
}

// Pools returns the pools that are in use or still hold memory, in order.
func (st *State) Pools() []*Pool {
	return slices.SortedFunc(maps.Values(st.pools), func(a, b *Pool) int { return cmp.Compare(a.ID(), b.ID()) })
}

// Stats returns the allocator's counters, except those of pinned memory.
func (st *State) Stats() snapshot.Stats { return st.stats(slices.Values(st.Pools()), true) }

// Totals is Stats without the list of pools, which takes most of its time.
func (st *State) Totals() snapshot.Stats { return st.stats(maps.Values(st.pools), false) }

func (st *State) stats(all iter.Seq[*Pool], listed bool) snapshot.Stats {
	s := snapshot.Stats{
		Tally: tallyOf(st.past), Limit: st.store.LeastLimit(), Misses: st.misses, OutOfMemory: st.failures,
		Stitches: st.home.Made, KeptMappings: st.home.Len(), GraphPeakReserved: st.graphPools.Peak(),
	}
	s.Reserved, s.PeakReserved = st.store.Reserved(), st.store.Peak()
	s.SpillReserved, s.PeakSpillReserved = st.store.HostBytes().Current, st.store.HostBytes().Peak
	s.SpillLimit, s.Spills = st.store.HostLimit(), st.spills.count
	unowned := s.Reserved
	for p := range all {
		tally := st.tally(p)
		add(&s.Tally, tally)
		if unowned -= tally.Reserved; listed {
			s.Pools = append(s.Pools, snapshot.PoolStats{Pool: describePool(p), Tally: tally})
		}
	}
	s.Cached += unowned
	if len(s.Pools) > 0 { // the default pool is first, and memory of no pool is counted under it
		first := &s.Pools[0]
		first.Reserved += unowned
		first.Cached += unowned
		first.PeakReserved = max(first.PeakReserved, first.Reserved)
	}
	s.PeakLive = max(s.Live, min(s.PeakLive, s.PeakReserved+s.PeakSpillReserved))
	s.Streams, s.LeasedStreams = st.heap.Leases.Count()
	return s
}

// stranded returns how much of cached, which is Stats.Cached, shares a page or a plain segment
// with memory in use. It looks at every hole.
func (st *State) stranded(cached int64) int64 { return max(0, cached-st.releasable(nil)) }
