package heap

import (
	"slices"

	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/snapshot"
)

// Under PyTorch or CuPy, a program may free a graph's inputs and still launch the graph,
// counting on the freed memory to stay with its stream. Each library's own allocator releases
// that memory only for its own shortage or trim, never for the other library's.
//
// We keep the same promise. While a graph lives whose inputs we cannot learn, the caches that it could
// use are anchored: they give no memory away, except during a shortage or a trim of their own pool.

// Anchor adds delta to the count of live graphs whose inputs are unknown. It does not take the
// heap's lock, since the graph may be another device's.
func (h *Heap) Anchor(delta int32) { h.state.index.shared.Anchor(delta) }

func anchored(c *Cache) bool {
	return c.Anchored() && c.Role == Ordinary && c.Pool.unanchored == 0 && !c.Pool.dead
}

// KeepsIdle reports whether a graph may use the cache's freed memory, in which case waiting
// for work cannot make that memory available. The caller holds the heap's lock.
func (c *Cache) KeepsIdle() bool { return c.InGraph() || anchored(c) }

// unanchored lifts the anchors of some pools while it runs f. If those pools have anchored
// memory, it first waits for the device, as cuMemFree does, since a graph may have been
// launched after that memory was freed. The wait counts as a retry unless d has no pool, which
// means that it is a trim.
func (st *State) unanchored(d Demand, some []*Pool, f func() error) error {
	if slices.ContainsFunc(some, func(p *Pool) bool { return anchoredBytes(p) > 0 }) {
		if d.Pool != nil {
			st.external.retries.Change(1)
		}
		if err := st.Await(d.Context, st.heap.Device.Whole().Now()); err != nil {
			return err
		}
	}
	for _, p := range some {
		p.unanchored++
		defer func() { p.unanchored-- }()
	}
	return f()
}

// library returns the main pool of the library that uses p. CuPy has an eager pool of its own.
// PyTorch has the default pool, which also stands for its caller-ordered pools.
func (st *State) library(p *Pool) *Pool {
	if p.standsFor != nil {
		p = p.standsFor
	}
	if p.Role == Ordinary && p.Kind != snapshot.GraphPool {
		return p
	}
	return st.defaultPool
}

// anchoredBytes returns the freed memory that anchors keep in a pool.
func anchoredBytes(p *Pool) (bytes int64) {
	for c := range p.caches {
		if anchored(c) && !c.Account.Suspended() {
			c.Exclusive(func() {
				bytes += c.holeBytes()
				c.EachPending(func(size int64, _ timeline.Fences, _ timeline.Fence) { bytes += size })
			})
		}
	}
	return bytes
}

// anchoredFrom returns the freed memory that p's requests cannot have because it is anchored
// in other pools.
func (st *State) anchoredFrom(p *Pool) (bytes int64) {
	own := st.library(p)
	for _, other := range st.pools {
		if other != p && other != own {
			bytes += anchoredBytes(other)
		}
	}
	return bytes
}
