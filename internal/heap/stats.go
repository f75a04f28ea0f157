// Package inspect has the read-only views of an allocator: counters, snapshots, and the
// consistency check. None of them changes a use count or moves memory.
package inspect

import (
	"maps"
	"slices"

	"github.com/gpumem/gpumem/internal/graph"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/pinned"
	"github.com/gpumem/gpumem/internal/sleep"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// View is an allocator's parts, while the heap's lock is held.
type View struct {
	*heap.State
	Graphs  *graph.Set
	Host    *pinned.Cache
	Sleeper *sleep.Sleeper
}

func tallyOf(c arena.Counters) snapshot.Tally {
	return snapshot.Tally{Live: c.Live, PeakLive: c.PeakLive, Allocs: c.Allocs, Frees: c.Frees}
}

// add adds all but the reserved bytes, whose peaks do not add up.
func add(t *snapshot.Tally, other snapshot.Tally) {
	t.Live += other.Live
	t.PeakLive += other.PeakLive
	t.Pending += other.Pending
	t.Held += other.Held
	t.Scratch += other.Scratch
	t.Cached += other.Cached
	t.Saved += other.Saved
	t.Allocs += other.Allocs
	t.Frees += other.Frees
}

// tally counts what a pool owns or has set aside.
func (v View) tally(p *heap.Pool) snapshot.Tally {
	t, suspended := tallyOf(p.Past), p.Account.Suspended()
	p.EachCache(func(c *heap.Cache) {
		own := tallyOf(c.Counters)
		own.Pending, own.Held = c.Parked()
		if c.Graph == 0 && !suspended {
			own.Cached = c.Memory() - c.Live - own.Pending - own.Held
		}
		add(&t, own)
	})
	if !suspended {
		aside := v.Store.SetAside(&p.Account)
		t.Reserved, t.Cached = p.Account.Bytes+aside, t.Cached+aside
		t.Scratch = max(0, t.Reserved-t.Live-t.Pending-t.Held-t.Cached) // transient outputs may overlap
	}
	t.Saved = v.Sleeper.Saved(v.State, p)
	t.PeakReserved = max(p.Account.Peak, t.Reserved)
	t.PeakLive = max(t.Live, min(t.PeakLive, t.PeakReserved))
	return t
}

func describePool(p *heap.Pool) snapshot.Pool {
	counts := p.Counts()
	return snapshot.Pool{
		ID: p.Account.Pool, Name: p.Name, Kind: p.Kind, Limit: p.Account.Limit, Asleep: p.Account.Suspended(),
		Handles: counts[pools.Handle], Captures: counts[pools.Capture], Graphs: counts[pools.Graph],
	}
}

// PoolStats returns a pool's counters, even if the pool is gone.
func (v View) PoolStats(p *heap.Pool) snapshot.PoolStats {
	if v.Pools[p.Account.Pool] == nil {
		return snapshot.PoolStats{Pool: describePool(p), Tally: snapshot.Tally{PeakReserved: p.Account.Peak}}
	}
	return snapshot.PoolStats{Pool: describePool(p), Tally: v.tally(p)}
}

func (v View) sortedPools() []*heap.Pool {
	sorted := make([]*heap.Pool, 0, len(v.Pools))
	for _, id := range slices.Sorted(maps.Keys(v.Pools)) {
		sorted = append(sorted, v.Pools[id])
	}
	return sorted
}

// Stats returns the allocator's counters.
func (v View) Stats() snapshot.Stats {
	s := snapshot.Stats{
		Tally: tallyOf(v.Past), Limit: v.Store.Limit, Misses: v.Misses, OutOfMemory: v.Failures,
		Stitches: v.Home.Made, KeptMappings: v.Home.Len(), GraphPeakReserved: v.GraphPools.Peak,
	}
	s.Reserved, s.PeakReserved = v.Store.Reserved, v.Store.Peak
	unowned := s.Reserved
	for _, p := range v.sortedPools() {
		pool := v.PoolStats(p)
		add(&s.Tally, pool.Tally)
		unowned -= pool.Reserved
		s.Pools = append(s.Pools, pool)
	}
	if len(s.Pools) > 0 { // the default pool is first, and counts what is nobody's
		first := &s.Pools[0]
		first.Reserved += unowned
		first.Cached += unowned
		first.PeakReserved = max(first.PeakReserved, first.Reserved)
		s.Cached += unowned
	}
	s.PeakLive = max(s.Live, min(s.PeakLive, s.PeakReserved))
	s.PinnedReserved, s.PinnedLive = v.Host.Bytes()
	s.PinnedLive -= s.Saved
	s.Streams, s.LeasedStreams = v.Heap().Leases.Count()
	return s
}

// Layout is how the reserved bytes are cut up.
type Layout struct {
	pages.Traffic
	Reserved, PeakReserved int64
	// FreeBlocks counts those of all caches. Stranded is as in alloc.OutOfMemoryError.
	FreeBlocks, Stranded int64
}

// Layout takes time in proportion to the caches and their holes.
func (v View) Layout() Layout {
	l := Layout{Traffic: v.Store.Traffic, Reserved: v.Store.Reserved, PeakReserved: v.Store.Peak}
	l.Stranded = max(0, v.Stats().Cached-v.Releasable(nil))
	for _, p := range v.Pools {
		p.EachCache(func(c *heap.Cache) { l.FreeBlocks += int64(c.FreeBlocks()) })
	}
	return l
}
