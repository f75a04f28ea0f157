package heap

import (
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/arena"
	"github.com/gpumem/gpumem/internal/blocks"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/streams"
	"github.com/gpumem/gpumem/snapshot"
)

// Cache is an arena and its place in the heap.
type Cache struct {
	device *streams.Device
	// direct is the stream on which a use needs no note: the cache's own, if the
	// cache serves eager work.
	direct *streamState
	// afterFree, if set, runs with no arena's lock whenever a block may have become free.
	afterFree func()
	arena.Arena

	// Pool pays for the cache's memory.
	Pool *Pool
	// Graph is the graph whose capture the cache served, or 0.
	Graph snapshot.GraphID
	// Lent means that it serves eager work that takes turns with the pool's launches.
	// Graph is then the number of no graph.
	Lent    bool
	backing Backing
	family  family

	phase phase // changes under both the heap's lock and the arena's

	// These are guarded by the heap's lock.
	busyUntil streams.Fences // a retired cache keeps all its memory until these pass
	// nextLook is the first work to end under its holes, if too many are busy to list at every miss.
	nextLook streams.Fence
	onRemove func(*State, *Cache)
	slack    slackPolicy
}

// A phase is where a cache is in its life:
//
//	eager ──────────────────┐
//	capturing → launchable ─┼─→ retired → removed
//	claimed ────────────────┘
type phase uint8

const (
	eager      phase = iota // it serves its stream, and gives idle memory to others
	capturing               // it serves a capture, outside which its buffers cannot be used
	launchable              // its graph needs all of its memory, free or not
	claimed                 // it keeps memory for a request that waits on the host
	retired                 // nobody allocates from it, and it goes with its last buffer
	removed
)

// CacheOf returns the cache that an arena is part of.
func CacheOf(a *arena.Arena) *Cache { return a.Cache.(*Cache) }

func (p *Pool) newCache(shared *arena.Shared, traits arena.Traits, line *streams.Timeline) *Cache {
	c := &Cache{device: p.heap.Device, Pool: p}
	c.Traits, c.Account, c.Cache = traits, &p.Account, c
	c.Init(shared, line)
	return c
}

func (st *State) addCache(p *Pool, backing Backing, line *streams.Timeline, onRemove func(*State, *Cache)) *Cache {
	c := p.newCache(&st.Arenas, backing.Traits(p), line)
	c.backing, c.family, c.onRemove = backing, family{backing: backing, line: line}, onRemove
	c.SetReaders(p.Readers)
	c.Watch(st.Log, st.StackEvery)
	p.caches[c] = struct{}{}
	return c
}

// NewHostCache returns a cache that is outside the heap's books, and that the caller
// fills and empties. It has no stream, so every use counts as another stream's and
// must finish before a block is reused.
func (h *Heap) NewHostCache(shared *arena.Shared, traits arena.Traits, afterFree func()) *Cache {
	c := (&Pool{heap: h}).newCache(shared, traits, nil)
	c.afterFree = afterFree
	return c
}

// NewCaptureCache returns a cache for the allocations on one lane of a capture.
// onRemove is called when it has been retired and has given up all its memory.
func (st *State) NewCaptureCache(p *Pool, graph snapshot.GraphID, backing Backing, lane *streams.Timeline, onRemove func(*State, *Cache)) *Cache {
	c := st.addCache(p, backing, lane, onRemove)
	c.Graph, c.family, c.phase = graph, family{backing: backing, graph: graph}, capturing
	return c
}

// NewLentCache returns a cache for a graph pool's lent work. It goes with the pool.
func (st *State) NewLentCache(p *Pool, id snapshot.GraphID, backing Backing, line *streams.Timeline, onRemove func(*State, *Cache)) *Cache {
	c := st.NewCaptureCache(p, id, backing, line, onRemove)
	c.Lent, c.phase = true, eager
	return c
}

// EndCapture hands a capture's cache, and the buffers left in it, to a running stream.
func (st *State) EndCapture(c *Cache, line *streams.Timeline) {
	c.Exclusive(func() {
		c.Drain()
		c.SetLine(line)
		c.phase = launchable
	})
}

// Retire says that nobody will allocate from the cache again, and that others may
// have its memory once some work has finished.
func (st *State) Retire(c *Cache, after streams.Fences) {
	c.busyUntil.Merge(after)
	c.Exclusive(func() {
		c.phase = retired
		c.List()
	})
}

// Capturing reports whether the cache's capture is open. The caller holds the heap's
// lock or the cache's.
func (c *Cache) Capturing() bool { return c.phase == capturing }

// InGraph reports whether the cache's free memory is a graph's scratch. The caller holds
// the heap's lock.
func (c *Cache) InGraph() bool {
	return c.phase == capturing || c.phase == launchable || c.Pool.Ordered && !c.Pool.dead
}

// serves returns an error unless the cache takes requests. The caller holds its lock.
func (c *Cache) serves() error {
	switch {
	case c.Lent && c.phase != eager:
		return errPoolClosed
	case c.Graph != 0 && !c.Lent && c.phase != capturing:
		return fault.ErrOutsideCapture
	case c.phase == removed:
		return fault.ErrClosed
	case !c.Account.Awake():
		return fault.ErrAsleep
	}
	return nil
}

// remove forgets a retired cache that is empty. The caller holds its lock.
func (st *State) remove(c *Cache) {
	c.phase = removed
	c.Watch(nil, 0)
	c.Pool.Past.Add(c.Counters)
	delete(c.Pool.caches, c)
	c.onRemove(st, c)
	st.forgetIfEmpty(c.Pool)
}

// AllArenas returns the arena of every cache.
func (st *State) AllArenas() (arenas []*arena.Arena) {
	for _, p := range st.Pools {
		for c := range p.caches {
			arenas = append(arenas, &c.Arena)
		}
	}
	return arenas
}

// Buffer returns a live record as a Buffer. The caller holds the cache's lock.
func (c *Cache) Buffer(i blocks.Index) Buffer {
	b := c.At(i)
	return Buffer{c, c.RefOf(i), b.Addr, b.Size - int64(b.Slack)}
}

// LiveBuffers returns the cache's live buffers.
func (c *Cache) LiveBuffers() (buffers []Buffer) {
	c.Exclusive(func() {
		for i := range c.LiveBlocks() {
			buffers = append(buffers, c.Buffer(i))
		}
	})
	return buffers
}

// LetGo undoes a Hold on a block, all of whose work is before last.
func (c *Cache) LetGo(i blocks.Index, last streams.Fences) {
	c.Exclusive(func() { c.Unhold(i, last) })
	if c.afterFree != nil {
		c.afterFree()
	}
}

// TryLetGo is LetGo for a hold with no work, unless that would wait for the cache's lock.
func (c *Cache) TryLetGo(i blocks.Index) (done bool) {
	done = c.TryExclusive(func() { c.Unhold(i, nil) })
	if done && c.afterFree != nil {
		c.afterFree()
	}
	return done
}

// Locate calls found, with the cache locked, if a live or parked block of arenas
// contains p. The caller holds the lock that guards their index.
func Locate(arenas *arena.Shared, p cuda.DevicePtr, found func(*Cache, blocks.Index)) {
	s := arenas.Index.Find(p)
	if s == nil || s.Owner.Arena == nil {
		return
	}
	c := CacheOf(s.Owner.Arena)
	c.Exclusive(func() {
		if i := c.Locate(s, p); i != blocks.None {
			found(c, i)
		}
	})
}
