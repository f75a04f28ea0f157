package heap

import (
	"maps"
	"slices"

	"github.com/gpumem/gpumem/internal/arena"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

func addCounters(t *snapshot.Tally, c arena.Counters) {
	addTally(t, snapshot.Tally{Live: c.Live, PeakLive: c.PeakLive, Allocs: c.Allocs, Frees: c.Frees})
}

// addTally adds all but the reserved bytes, whose peaks do not add up.
func addTally(t *snapshot.Tally, other snapshot.Tally) {
	t.Live += other.Live
	t.PeakLive += other.PeakLive
	t.Pending += other.Pending
	t.Held += other.Held
	t.Cached += other.Cached
	t.Allocs += other.Allocs
	t.Frees += other.Frees
}

// tally counts what the pool owns or has set aside. The caller holds mu.
func (p *Pool) tally() snapshot.Tally {
	t := p.retiredTally
	p.eachCache(func(c *cache) {
		addCounters(&t, c.Counters)
		pending, held := c.Parked()
		t.Pending += pending
		t.Held += held
		if c.graph == nil && !p.account.Suspended() {
			t.Cached += c.Size - c.Live - pending - held
		}
	})
	if !p.account.Suspended() {
		aside := p.heap.store.SetAside(&p.account)
		t.Reserved, t.Cached = p.account.Bytes+aside, t.Cached+aside
	}
	t.PeakReserved = max(p.account.Peak, t.Reserved)
	t.PeakLive = max(t.Live, min(t.PeakLive, t.PeakReserved))
	return t
}

func (p *Pool) describe() snapshot.Pool {
	d := snapshot.Pool{ID: p.account.Pool, Name: p.name, Kind: p.kind, Limit: p.account.Limit, Asleep: p.account.Suspended(), Handles: 1}
	if p.life != nil {
		counts := p.life.Counts()
		d.Handles, d.Captures, d.Graphs = counts[pools.Handle], counts[pools.Capture], counts[pools.Graph]
	}
	return d
}

// Stats returns the pool's counters, even if the handle is closed.
func (p *Handle) Stats() snapshot.PoolStats {
	if p.unmade() {
		return snapshot.PoolStats{}
	}
	h := p.pool.heap
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.pools[p.ID()] == nil {
		return snapshot.PoolStats{Pool: p.pool.describe(), Tally: snapshot.Tally{PeakReserved: p.pool.account.Peak}}
	}
	return snapshot.PoolStats{Pool: p.pool.describe(), Tally: p.pool.tally()}
}

// Stats returns the heap's counters.
func (h *Heap) Stats() snapshot.Stats {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.stats()
}

func (h *Heap) sortedPools() []*Pool {
	sorted := make([]*Pool, 0, len(h.pools))
	for _, id := range slices.Sorted(maps.Keys(h.pools)) {
		sorted = append(sorted, h.pools[id])
	}
	return sorted
}

func (h *Heap) stats() snapshot.Stats {
	s := snapshot.Stats{
		Tally: h.retiredTally, Limit: h.store.Limit, Misses: h.misses, OutOfMemory: h.failures,
		Stitches: h.home.Made, KeptMappings: h.home.Len(), PinnedReserved: h.host.account.Bytes,
	}
	s.Reserved, s.PeakReserved, s.GraphPeakReserved = h.store.Reserved, h.store.Peak, h.graphPools.Peak
	unowned := s.Reserved
	for _, p := range h.sortedPools() {
		t := p.tally()
		addTally(&s.Tally, t)
		unowned -= t.Reserved
		s.Pools = append(s.Pools, snapshot.PoolStats{Pool: p.describe(), Tally: t})
	}
	if len(s.Pools) > 0 {
		first := &s.Pools[0]
		first.Reserved += unowned
		first.Cached += unowned
		first.PeakReserved = max(first.PeakReserved, first.Reserved)
		s.Cached += unowned
	}
	s.PeakLive = max(s.Live, min(s.PeakLive, s.PeakReserved))
	h.host.cache.locked(func() { s.PinnedLive = h.host.cache.Live })
	h.leases.mu.Lock()
	defer h.leases.mu.Unlock()
	s.Streams, s.LeasedStreams = len(h.leases.all), len(h.leases.all)-len(h.leases.idle)
	return s
}

// ResetPeaks makes each peak the current value.
func (h *Heap) ResetPeaks() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.store.Peak, h.graphPools.Peak, h.retiredTally.PeakLive = h.store.Reserved, h.graphPools.Bytes, 0
	for _, p := range h.pools {
		p.account.Peak, p.retiredTally.PeakLive = p.account.Bytes, 0
	}
	h.eachCache(func(c *cache) { c.PeakLive = c.Live })
}

// DeviceUse returns the device's free bytes, and those that others hold.
func (h *Heap) DeviceUse() (free, outside int64, err error) {
	if err := h.lock(); err != nil {
		return 0, 0, err
	}
	defer h.mu.Unlock()
	return h.deviceUse()
}

// deviceUse returns -1 for both with an error.
func (h *Heap) deviceUse() (free, outside int64, err error) {
	_, onDevice, err := h.store.Room()
	if err != nil {
		return -1, -1, err
	}
	free = onDevice + h.store.Headroom
	return free, max(0, h.info.Total-free-h.store.Reserved), nil
}
