package heap

import "github.com/gpumem/gpumem/snapshot"

// A program with undeclared uses may free a graph's inputs, and count on that memory to stay with its
// stream. PyTorch and CuPy give it up only for a shortage or a trim of their own, never for the
// other's. So while a graph lives whose inputs we cannot learn, the caches that it could use are
// anchored: they give nothing away, except during a shortage or a trim of their own pool.

// Anchor adds delta to such graphs. It does not take the heap's lock, since the graph may be another device's.
func (h *Heap) Anchor(delta int32) { h.state.index.shared.Anchor(delta) }

func anchored(c *Cache) bool {
	return c.Anchored() && c.Role == Ordinary && c.Pool.unanchored == 0 && !c.Pool.dead && c.Pool.Awake()
}

// unanchor lets some pools' caches give their memory away until the result is called.
func unanchor(some ...*Pool) (restore func()) {
	for _, p := range some {
		p.unanchored++
	}
	return func() {
		for _, p := range some {
			p.unanchored--
		}
	}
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

// anchoredBytes returns the idle memory that anchors keep from everybody else.
func (st *State) anchoredBytes() (bytes int64) {
	for _, p := range st.pools {
		p.EachCache(func(c *Cache) {
			if anchored(c) {
				for _, hole := range c.Holes(nil, c.Grain) {
					bytes += hole.Size
				}
			}
		})
	}
	return bytes
}
