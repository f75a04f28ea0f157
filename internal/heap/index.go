package heap

import (
	"cmp"
	"iter"
	"maps"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// An Index finds the caches of one kind of memory, device or pinned, by their addresses. Its
// owner guards it with a lock.
type Index struct {
	shared arena.Shared
	caches map[*arena.Arena]*Cache
}

// NewIndex returns an index with no cache.
func (h *Heap) NewIndex() *Index {
	x := &Index{caches: map[*arena.Arena]*Cache{}}
	x.shared.Index, x.shared.Sites, x.shared.Externals = segments.NewIndex[arena.Owner](), &h.Sites, new(arena.Externals)
	return x
}

func (x *Index) add(p *Pool, traits arena.Traits, line *timeline.Timeline) *Cache {
	c := &Cache{device: p.heap.Device, Pool: p}
	c.Traits, c.Account = traits, &p.account
	c.ExternalBytes = p.externalBytes
	c.Init(&x.shared, line)
	x.caches[&c.Arena] = c
	return c
}

// A FreeObserver is told, with no arena's lock held, whenever a block may have become free.
type FreeObserver interface{ Freed() }

// NewHostCache returns a cache of host memory. The heap does not count it, and the caller adds
// and removes its segments. The cache has no stream, so every use counts as another stream's,
// and must finish before a block is reused. observer may be nil.
func (h *Heap) NewHostCache(x *Index, traits arena.Traits, observer FreeObserver) *Cache {
	c := x.add(&Pool{heap: h}, traits, nil)
	c.observer = observer
	return c
}

// Drop closes a host cache whose only segment contains p. The caller holds the cache's lock.
func (x *Index) Drop(c *Cache, p cuda.DevicePtr) {
	c.Close()
	x.shared.Index.Delete(x.shared.Index.Find(p))
	delete(x.caches, &c.Arena)
}

// Clear closes every cache, and forgets all segments.
func (x *Index) Clear() {
	x.each((*Cache).Close)
	clear(x.caches)
	x.shared.Index.Clear()
}

// Caches returns the caches in the order that they were made.
func (x *Index) Caches() []*Cache { return inOrder(maps.Values(x.caches)) }

func inOrder(caches iter.Seq[*Cache]) []*Cache {
	return slices.SortedFunc(caches, func(a, b *Cache) int { return cmp.Compare(a.Serial, b.Serial) })
}

// each calls f under the lock of each cache, in no fixed order.
func (x *Index) each(f func(*Cache)) {
	for _, c := range x.caches {
		c.Exclusive(func() { f(c) })
	}
}

// together runs f under the locks of all caches.
func (x *Index) together(f func()) { arena.Together(slices.Collect(maps.Keys(x.caches)), f) }

// Locate calls found, with the cache locked, if p is in a block that is live, pending or held.
func (x *Index) Locate(p cuda.DevicePtr, found func(*Cache, blocks.Index)) {
	s := x.shared.Index.Find(p)
	if s == nil || x.caches[s.Owner.Arena] == nil {
		return
	}
	c := x.caches[s.Owner.Arena]
	c.Exclusive(func() {
		if i := c.Locate(s, p); i != blocks.None {
			found(c, i)
		}
	})
}

// Segments describes the segments of host caches at one instant.
func (x *Index) Segments() (all []snapshot.Segment) {
	if count := x.shared.Index.Len(); count > 0 {
		x.together(func() { all = x.list(x.shared.Segments(), count, nil, nil) })
	}
	return all
}

// Locate is [Index.Locate] for device memory.
func (st *State) Locate(p cuda.DevicePtr, found func(*Cache, blocks.Index)) {
	st.index.Locate(p, found)
}
