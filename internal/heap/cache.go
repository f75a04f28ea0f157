package heap

import (
	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/snapshot"
)

// Cache is an arena, with what the heap needs to know of it: its pool, role, backing and phase.
type Cache struct {
	device *timeline.Device
	// direct is the cache's own stream if the cache serves eager work, or nil. On need not
	// record a use on that stream.
	direct   *streamState
	observer FreeObserver // may be nil
	arena.Arena

	// Pool pays for the cache's memory.
	Pool *Pool
	Role Role
	// Graph is the tenant's id. It means nothing in a cache that has no tenant.
	Graph   snapshot.GraphID
	tenant  Tenant
	backing Backing

	phase   Phase // changes under both the heap's lock and the arena's
	missing atomic.Int32

	// The heap's lock guards the rest.
	asDonor   donorNotes
	busyUntil timeline.Fences // the work that it waits for while it is in donors.retiring
}

// A Role is what a cache's memory is for.
type Role uint8

// The roles.
const (
	Ordinary      Role = iota // the eager buffers of one stream
	Elastic                   // one elastic buffer
	CallerOrdered             // one stream's buffers in a pool whose graphs other code launches, in an order of its own
	Recorded                  // one graph that we capture and launch
	Foreign                   // one graph that other code captures and launches
	Lent                      // eager work that takes turns with a pool's launches
)

// HasTenant reports whether a cache with this role belongs to one graph, or to one pool's lent work.
func (r Role) HasTenant() bool { return r >= Recorded }

// A Tenant is the graph, or the lent work, that some caches belong to.
type Tenant interface {
	// CacheRemoved is told of a retired cache that has given up all its memory.
	CacheRemoved(*Cache)
}

// A Phase is where a cache is in its life:
//
//	Eager ──────────────────┐
//	Capturing → Launchable ─┼─→ Retired → Removed
//	Claimed ────────────────┘
type Phase uint8

// The phases.
const (
	Eager      Phase = iota // it serves its stream, and gives idle memory to others
	Capturing               // it serves a capture, outside which its buffers cannot be used
	Launchable              // its graph needs all of its memory, free or not
	Claimed                 // it keeps memory for a request that waits on the host
	Retired                 // nobody allocates from it, and it is removed once it is empty
	Removed
)

func (st *State) addCache(p *Pool, role Role, backing Backing, line *timeline.Timeline) *Cache {
	c := st.index.add(p, backing.Traits(p), line)
	if c.Role, c.backing = role, backing; p.keepers.watching {
		c.SetReaders(p)
	}
	st.watch(c)
	p.caches[c] = struct{}{}
	return c
}

// NewTenantCache returns a cache for one stream of a capture, or for a graph pool's lent work.
func (st *State) NewTenantCache(p *Pool, tenant Tenant, role Role, id snapshot.GraphID, backing Backing, line *timeline.Timeline) *Cache {
	c := st.addCache(p, role, backing, line)
	if c.tenant, c.Graph = tenant, id; role != Lent {
		c.phase = Capturing
	}
	return c
}

// EndCapture hands a capture's cache, and the buffers left in it, to a running stream.
func (st *State) EndCapture(c *Cache, line *timeline.Timeline) {
	c.Exclusive(func() {
		c.Drain()
		c.SetLine(line)
		c.phase = Launchable
	})
}

// Retire says that nobody will allocate from the cache again, and that others may
// have its memory once some work has finished.
func (st *State) Retire(c *Cache, after timeline.Fences) {
	c.busyUntil.Merge(after)
	st.retiring.Add(c, c.busyUntil)
	c.Exclusive(func() {
		c.phase = Retired
		c.List()
	})
}

// Capturing reports whether the cache's capture is open. The caller holds the heap's
// lock or the cache's.
func (c *Cache) Capturing() bool { return c.phase == Capturing }

// InGraph reports whether the cache's free memory is a graph's scratch. The caller holds
// the heap's lock.
func (c *Cache) InGraph() bool {
	return c.phase == Capturing || c.phase == Launchable || c.Role == CallerOrdered && !c.Pool.dead
}

// serves returns an error unless the cache takes requests. The caller holds its lock.
func (c *Cache) serves() error {
	switch {
	case c.Role == Lent && c.phase != Eager:
		return errPoolClosed
	case (c.Role == Recorded || c.Role == Foreign) && c.phase != Capturing:
		return fault.ErrOutsideCapture
	case c.phase == Removed:
		return fault.ErrClosed
	case !c.Account.Awake():
		return fault.ErrAsleep
	}
	return nil
}

// removeIfEmpty forgets a cache that is retired and has no memory. The caller holds its lock.
func (st *State) removeIfEmpty(c *Cache) {
	if c.phase != Retired || c.Size()+c.HostSize() > 0 {
		return
	}
	c.phase = Removed
	c.Watch(nil, 0)
	c.Pool.past.Add(c.Counts())
	delete(c.Pool.caches, c)
	delete(st.index.caches, &c.Arena)
	if c.direct != nil {
		c.direct.forget(c)
	} else if c.tenant != nil {
		c.tenant.CacheRemoved(c)
	}
	st.forgetIfEmpty(c.Pool)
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

// LetGo undoes a Hold on a block. The block can be reused once the fences in last have passed.
func (c *Cache) LetGo(i blocks.Index, last timeline.Fences) {
	c.Exclusive(func() { c.Unhold(i, last) })
	c.tellObserver()
}

func (c *Cache) tellObserver() {
	if c.observer != nil {
		c.observer.Freed()
	}
}

// TryLetGo is LetGo with no fences. It does nothing and returns false if the cache is locked.
func (c *Cache) TryLetGo(i blocks.Index) (done bool) {
	done = c.TryExclusive(func() { c.Unhold(i, nil) })
	if done {
		c.tellObserver()
	}
	return done
}
