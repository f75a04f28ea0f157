package heap

import (
	"cmp"
	"fmt"
	"maps"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// PoolOptions describe a new pool.
type PoolOptions struct {
	Limit            int64
	Plain, Sleepable bool
	Ordered          bool
	ReadOnly         bool
	// Managed, if set, is the backing of a pool of managed memory.
	Managed *Managed
	// ExternalBytes, if set, counts the bytes of the pool's external buffers. Several pools
	// may share one counter.
	ExternalBytes *atomic.Int64
	// StandsFor, if set, is the pool whose requests the new pool serves during a capture.
	StandsFor *Pool
}

// PoolOption sets an option.
type PoolOption func(*PoolOptions)

// Pool is an eager pool or a graph pool.
type Pool struct {
	// These never change.
	Name             string
	Kind             snapshot.PoolKind
	Plain, Sleepable bool
	heap             *Heap
	first            *pools.Ref // its first handle, released or not; nil for the default pool
	// Role is the role of its streams' caches: Ordinary or CallerOrdered.
	Role Role
	// ReadOnly means that its bytes seldom change, so that its host copy is worth keeping between sleeps.
	ReadOnly bool
	// special, if set, replaces the usual backing.
	special       Backing
	externalBytes *atomic.Int64
	standsFor     *Pool

	recycling atomic.Bool // see SetRecycling

	// These are guarded by the heap's lock.
	account pages.Account
	// past keeps the counters of its caches that are gone.
	past    arena.Counters
	keepers keepers
	saved   int64 // the bytes of its contents on the host
	caches  map[*Cache]struct{}
	dead    bool // its use count has reached 0
	// unanchored counts the shortages and trims that may now take its anchored memory.
	unanchored int
	// keepsPages means that some of its pages had to stay on the device at its last sleep.
	keepsPages bool
}

// Handle is one holder's use of a pool.
type Handle struct {
	pool *Pool
	use  *pools.Ref
}

// NewPool makes a pool and returns its first handle. The pool's options are defaults with each
// of traits applied.
func NewPool[Option ~func(*PoolOptions)](h *Heap, name string, kind snapshot.PoolKind, defaults PoolOptions, traits []Option) (handle *Handle, err error) {
	var asked PoolOptions
	for _, apply := range traits {
		if err := fault.Require("an option", apply != nil); err != nil {
			return nil, err
		}
		apply(&asked)
		apply(&defaults)
	}
	if asked.Managed != nil {
		if asked.Plain || asked.Sleepable || asked.Ordered || kind == snapshot.GraphPool {
			return nil, fmt.Errorf("%w: a managed pool cannot be plain, sleep or serve graphs", fault.ErrUnsupported)
		}
		if err := cmp.Or(h.Err(), asked.Managed.Check(h.Device)); err != nil {
			return nil, err
		}
	}
	if asked.Plain && asked.Sleepable {
		return nil, fmt.Errorf("%w: a pool of plain segments cannot sleep, since they cannot keep their addresses", fault.ErrUnsupported)
	}
	if asked.ReadOnly && kind == snapshot.GraphPool {
		return nil, fmt.Errorf("%w: a graph pool cannot be read-only, since each launch rewrites its outputs", fault.ErrUnsupported)
	}
	if err := fault.NotNegative("the pool's limit", defaults.Limit); err != nil {
		return nil, err
	}
	err = h.Exclusive(func(st *State) error {
		use := pools.New()
		handle = &Handle{st.newPool(use, name, kind, defaults), use}
		return nil
	})
	return handle, err
}

func (st *State) newPool(first *pools.Ref, name string, kind snapshot.PoolKind, options PoolOptions) *Pool {
	p := &Pool{
		Name: name, Kind: kind, Plain: options.Plain || !st.store.Paged, Sleepable: options.Sleepable,
		ReadOnly: options.ReadOnly, externalBytes: options.ExternalBytes, standsFor: options.StandsFor,
		heap: st.heap, first: first, caches: map[*Cache]struct{}{},
	}
	p.account.SetLimit(options.Limit)
	if options.Managed != nil {
		p.Plain, p.special = true, *options.Managed
	}
	if options.Ordered {
		p.Role, p.special = CallerOrdered, newOrderedBacking(st)
	}
	if first != nil {
		if p.account.Pool = first.ID(); st.heap.Asleep() {
			p.account.SetSleepState(pages.Resting)
		}
	}
	group := &st.eagerPools
	if kind == snapshot.GraphPool {
		group = &st.graphPools
	}
	st.store.Open(&p.account, group, first != nil && st.library(p) != st.defaultPool)
	st.pools[p.account.Pool] = p
	return p
}

// backing returns where the pool's eager caches get their memory.
func (p *Pool) backing(plain bool) Backing {
	// The caller asks for plain when addresses have run out. A backing of whole segments needs
	// none of ours, so it serves then too.
	if p.special != nil && (!plain && !p.Plain || p.special.Traits(p).Whole) {
		return p.special
	}
	if plain || p.Plain {
		return Plain{}
	}
	return mapped{}
}

// Awake reports whether the pool's memory may be allocated and used. It needs no lock.
func (p *Pool) Awake() bool { return p.account.Awake() }

// SleepState returns how far the pool is in going to sleep or in waking. It needs no lock.
func (p *Pool) SleepState() pages.SleepState { return p.account.SleepState() }

// ID returns the pool's id.
func (p *Pool) ID() pools.ID { return p.account.Pool }

// Counts returns the pool's use counts. The default pool always has one handle, which stands
// for the allocator.
func (p *Pool) Counts() pools.Counts {
	if p.first == nil {
		return pools.Counts{pools.Handle: 1}
	}
	return p.first.Counts()
}

// Caches returns the pool's caches in the order that they were made. The caller holds
// the heap's lock, as for EachCache.
func (p *Pool) Caches() []*Cache { return inOrder(maps.Keys(p.caches)) }

// EachCache calls f under the lock of each cache, in no fixed order.
func (p *Pool) EachCache(f func(*Cache)) {
	for c := range p.caches {
		c.Exclusive(func() { f(c) })
	}
}

// FreeBlocks returns the number of the pool's free blocks. The caller holds the heap's lock.
func (p *Pool) FreeBlocks() (count int64) {
	p.EachCache(func(c *Cache) {
		if c.Role != Elastic { // a freed elastic buffer's block is only addresses
			count += int64(c.FreeBlocks())
		}
	})
	return count
}

// Release drops a use of a pool.
func (st *State) Release(p *Pool, use *pools.Ref) {
	handles := p.Counts()[pools.Handle]
	left, _ := use.Release()
	if handles > 0 && left[pools.Handle] == 0 {
		st.heap.Events.Add(snapshot.Event{Action: snapshot.ClosePool, Pool: p.account.Pool})
		_ = st.store.SetFloor(&p.account, 0) // nobody can capture any more, and lowering cannot fail
	}
	if left.Total() == 0 {
		p.dead = true
		for c := range p.caches {
			st.Retire(c, p.Launches())
		}
	}
	st.Sweep()
	st.forgetIfEmpty(p)
}

func (st *State) forgetIfEmpty(p *Pool) {
	if p.dead && len(p.caches) == 0 && p.saved == 0 && st.pools[p.account.Pool] == p {
		delete(st.pools, p.account.Pool)
		st.past.Add(p.past)
	}
}

var (
	errNoPool     = fmt.Errorf("%w: no pool", fault.ErrInvalid)
	errPoolClosed = fmt.Errorf("%w: the pool's handle", fault.ErrClosed)
)

// zero reports whether the handle is nil or zero, as after a failed NewPool.
func (p *Handle) zero() bool { return p == nil || p.pool == nil }

// Pool returns the handle's pool, even if the handle is closed, or nil if it is zero.
func (p *Handle) Pool() *Pool {
	if p.zero() {
		return nil
	}
	return p.pool
}

// Heap returns the pool's heap.
func (p *Pool) Heap() *Heap { return p.heap }

// PoolIn returns the handle's pool. It fails unless the handle is open and the pool belongs to h.
func (p *Handle) PoolIn(h *Heap) (*Pool, error) {
	switch {
	case p.zero():
		return nil, errNoPool
	case p.pool.heap != h:
		return nil, fault.ErrOtherAllocator
	case p.use.Released():
		return nil, errPoolClosed
	}
	return p.pool, nil
}

// Exclusive runs f under the heap's lock, unless the handle cannot be used. Handles are closed
// under that lock, so the handle stays open unless f drops the lock.
func (p *Handle) Exclusive(f func(*State, *Pool) error) error {
	if p.zero() {
		return errNoPool
	}
	return p.pool.heap.Exclusive(func(st *State) error {
		if p.use.Released() {
			return errPoolClosed
		}
		return f(st, p.pool)
	})
}

// Acquire adds a use of the pool. The caller is inside [Handle.Exclusive].
func (p *Handle) Acquire(use pools.Use) *pools.Ref {
	ref, _ := p.use.Acquire(use)
	return ref
}

// ID returns the pool's ID, or 0 if there is no pool.
func (p *Handle) ID() (id pools.ID) {
	if !p.zero() {
		id = p.pool.account.Pool
	}
	return id
}

// Share returns another handle to the pool.
func (p *Handle) Share() (other *Handle, err error) {
	err = p.Exclusive(func(_ *State, pool *Pool) error {
		other = &Handle{pool, p.Acquire(pools.Handle)}
		return nil
	})
	return other, err
}

// CloseHandle drops the count of an open handle.
func (st *State) CloseHandle(p *Handle) { st.Release(p.pool, p.use) }

// HeldUnderName returns the total bytes and the ids of the pools with the given name, open or closed.
func (st *State) HeldUnderName(name string) (bytes int64, ids []pools.ID) {
	for id, p := range st.pools {
		if p.Name == name && p != st.defaultPool {
			bytes, ids = bytes+p.account.Bytes(), append(ids, id)
		}
	}
	return bytes, ids
}
