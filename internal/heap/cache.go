package heap

import (
	"slices"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/internal/arena"
	"github.com/gpumem/gpumem/internal/blocks"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/internal/place"
	"github.com/gpumem/gpumem/internal/streams"
	"github.com/gpumem/gpumem/snapshot"
)

// A cache is an arena and its place in the heap.
type cache struct {
	heap *Heap
	// direct is the stream on which a use needs no note: the cache's own, unless
	// the cache is a graph's.
	direct *stream
	arena.Arena

	pool   *Pool   // nil for host memory
	stream *stream // nil for host memory
	graph  *Graph  // set if the cache is part of that graph's capture

	inCapture bool // the graph's capture is still open; guarded by the arena's lock
	removed   bool // guarded by the heap's lock
	pace
}

type cacheKey struct {
	stream *stream
	plain  bool
}

func cacheOf(a *arena.Arena) *cache { return a.Owner.(*cache) }

// newCache makes a cache of pool p. The caller holds mu.
func (h *Heap) newCache(p *Pool, st *stream, line *streams.Timeline, kind snapshot.SegmentKind) *cache {
	c := &cache{heap: h, pool: p, stream: st}
	c.Kind, c.Account, c.Owner = kind, &p.account, c
	c.Init(&h.arenas, line)
	c.Watch(h.log, h.stackEvery)
	p.caches[c] = struct{}{}
	return c
}

// eagerCache returns the cache for a pool on a running stream.
func (p *Pool) eagerCache(st *stream, plain bool) (*cache, error) {
	key, recent := cacheKey{st, plain || p.plain}, st.recentOf(p)
	if c := recent.Load(); c != nil && c.pool == p && c.key() == key {
		return c, nil
	}
	h := p.heap
	if err := h.lock(); err != nil {
		return nil, err
	}
	defer h.mu.Unlock()
	if p.dead {
		return nil, fault.ErrClosed
	}
	c := p.eager[key]
	if c == nil {
		c = p.addEagerCache(key)
	}
	recent.Store(c)
	return c, nil
}

// recentOf returns where the stream remembers its cache of a pool, unless another
// pool has taken that place since.
func (st *stream) recentOf(p *Pool) *atomic.Pointer[cache] {
	return &st.recent[uint64(p.account.Pool)%uint64(len(st.recent))]
}

func (c *cache) key() cacheKey { return cacheKey{c.stream, c.Kind == snapshot.Plain} }

// addEagerCache makes a cache that does not exist yet. The caller holds mu.
func (p *Pool) addEagerCache(key cacheKey) *cache {
	kind := snapshot.Mapped
	if key.plain {
		kind = snapshot.Plain
	}
	c := p.heap.newCache(p, key.stream, key.stream.line, kind)
	c.direct = key.stream
	p.eager[key] = c
	key.stream.caches[c] = struct{}{}
	return c
}

// obsolete reports whether the cache will never serve another allocation. The
// caller holds mu.
func (c *cache) obsolete() bool {
	if c.graph != nil {
		return c.graph.phase == closed
	}
	return c.pool.dead || c.stream.line.Retired()
}

// remove forgets an empty, obsolete cache. The caller holds mu and its lock.
func (c *cache) remove() {
	c.removed = true
	c.Watch(nil, 0)
	p := c.pool
	addCounters(&p.retiredTally, c.Counters)
	delete(p.caches, c)
	if g := c.graph; g != nil {
		g.caches = slices.DeleteFunc(g.caches, func(other *cache) bool { return other == c })
		g.forgetIfEmpty()
	} else {
		delete(p.eager, c.key())
		c.stream.recentOf(p).CompareAndSwap(c, nil)
		delete(c.stream.caches, c)
	}
	p.forgetIfEmpty()
}

// grain returns the size in which the cache owns memory.
func (c *cache) grain() int64 {
	if c.Kind == snapshot.Mapped && c.pool.sleepable {
		return pages.PageSize
	}
	return pages.UnitSize
}

// region returns the range that a paged cache's segments lie in.
func (c *cache) region() *place.Region {
	if c.graph != nil {
		return &c.graph.window.Region
	}
	return &c.heap.home
}

// buffer returns a live record as a Buffer. The caller holds the cache's lock.
func (c *cache) buffer(i blocks.Index) Buffer {
	b := c.At(i)
	return Buffer{c, c.RefOf(i), b.Addr, b.Size - int64(b.Slack)}
}

// locked runs f with the cache's lock held.
func (c *cache) locked(f func()) {
	c.Lock()
	defer c.Unlock()
	f()
}

// list makes the next sweep look at the cache.
func (c *cache) list() { c.locked(c.List) }

// eachCache calls f for each cache with its lock held. The caller holds mu.
func (h *Heap) eachCache(f func(*cache)) {
	for _, p := range h.pools {
		p.eachCache(f)
	}
	h.host.cache.locked(func() { f(h.host.cache) })
}

func (p *Pool) eachCache(f func(*cache)) {
	for c := range p.caches {
		c.locked(func() { f(c) })
	}
}
