package heap

import (
	"slices"

	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/snapshot"
)

// A program with undeclared uses may free a graph's inputs, and count on that memory to stay with its
// stream. PyTorch and CuPy give it up only for a shortage or a trim of their own, never for the
// other's. So while a graph lives whose inputs we cannot learn, the caches that it could use are
// anchored: they give nothing away, except during a shortage or a trim of their own pool.

// Anchor adds delta to such graphs. It does not take the heap's lock, since the graph may be another device's.
func (h *Heap) Anchor(delta int32) { h.state.index.shared.Anchor(delta) }

func anchored(c *Cache) bool {
	return c.Anchored() && c.Role == Ordinary && c.Pool.unanchored == 0 && !c.Pool.dead
}

// KeepsIdle reports whether a graph may use the cache's freed memory, so that no wait sets it free.
// The caller holds the heap's lock.
func (c *Cache) KeepsIdle() bool { return c.InGraph() || anchored(c) }

// unanchored runs f while some pools' caches may give their memory away. A graph may have been
// launched since that memory was freed, so it first waits for the device, as cuMemFree does.
// A trim's demand has no pool, and its wait is not counted.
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

// library returns the pool in which the user of p keeps its ordinary buffers. CuPy has an eager
// pool of its own, while PyTorch has the default pool and caller-ordered ones.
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

// anchoredFrom returns the freed memory that anchors keep from a pool's requests.
func (st *State) anchoredFrom(p *Pool) (bytes int64) {
	own := st.library(p)
	for _, other := range st.pools {
		if other != p && other != own {
			bytes += anchoredBytes(other)
		}
	}
	return bytes
}
