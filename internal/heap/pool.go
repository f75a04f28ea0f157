package heap

import (
	"fmt"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/internal/window"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// PoolOptions describe a new pool.
type PoolOptions struct {
	Limit            int64
	Plain, Sleepable bool
}

// PoolOption sets an option.
type PoolOption func(*PoolOptions)

// Pool is an eager pool or a graph pool.
type Pool struct {
	heap             *Heap
	name             string
	kind             snapshot.PoolKind
	plain, sleepable bool
	life             *pools.Ref // nil for the default pool
	launchOrder

	// These are guarded by the heap's lock.
	account      pages.Account
	caches       map[*cache]struct{}
	eager        map[cacheKey]*cache // those of caches that are no graph's
	graphs       map[*Graph]struct{} // as in Heap.graphs
	supply       window.Supply
	shared       *window.Shared
	saved        *saved // its bytes, while it sleeps
	dead         bool   // its use count has reached 0
	retiredTally snapshot.Tally
}

// Handle is one holder's use of a pool.
type Handle struct {
	pool *Pool
	use  *pools.Ref
}

// NewPool makes a pool and returns its first handle.
func NewPool[Option ~func(*PoolOptions)](h *Heap, name string, kind snapshot.PoolKind, traits []Option) (*Handle, error) {
	options := PoolOptions{Sleepable: kind == snapshot.GraphPool, Plain: kind == snapshot.GraphPool && h.plainGraphs}
	for _, apply := range traits {
		if err := Require("an option", apply != nil); err != nil {
			return nil, err
		}
		apply(&options)
	}
	if err := h.lockFor("the pool's limit", options.Limit); err != nil {
		return nil, err
	}
	defer h.mu.Unlock()
	use := pools.New()
	return &Handle{h.newPool(use, name, kind, options), use}, nil
}

func (h *Heap) newPool(life *pools.Ref, name string, kind snapshot.PoolKind, options PoolOptions) *Pool {
	p := &Pool{
		heap: h, name: name, kind: kind, life: life,
		plain: options.Plain || !h.store.Paged, sleepable: options.Sleepable,
		caches: map[*cache]struct{}{}, eager: map[cacheKey]*cache{}, graphs: map[*Graph]struct{}{},
	}
	if p.account.Limit = options.Limit; life != nil {
		p.account.Pool = life.ID()
	}
	if kind == snapshot.GraphPool {
		p.account.Group = &h.graphPools
	}
	p.supply = window.Supply{Store: &h.store, Account: &p.account, Reclaim: h.evict}
	p.shared = window.NewShared(&p.supply)
	h.pools[p.account.Pool] = p
	return p
}

var (
	errNoPool     = fmt.Errorf("%w: no pool", fault.ErrInvalid)
	errPoolClosed = fmt.Errorf("%w: the pool's handle", fault.ErrClosed)
)

// lock takes the heap's lock unless the handle cannot be used.
func (p *Handle) lock() error {
	if p.unmade() {
		return errNoPool
	}
	if err := p.pool.heap.lock(); err != nil {
		return err
	}
	if p.use.Released() {
		p.unlock()
		return errPoolClosed
	}
	return nil
}

func (p *Handle) unlock() { p.pool.heap.mu.Unlock() }

// ID returns the pool's ID, or 0 if there is no pool.
func (p *Handle) ID() (id pools.ID) {
	if !p.unmade() {
		id = p.pool.account.Pool
	}
	return id
}

// Share returns another handle to the pool.
func (p *Handle) Share() (*Handle, error) {
	if err := p.lock(); err != nil {
		return nil, err
	}
	defer p.unlock()
	use, _ := p.use.Acquire(pools.Handle) // handles are released under the lock that we hold
	return &Handle{p.pool, use}, nil
}

// Close drops the handle's count.
func (p *Handle) Close() error {
	if err := p.lock(); err != nil {
		return err
	}
	defer p.unlock()
	p.pool.release(p.use)
	return nil
}

// release drops a use of the pool. The caller holds mu, which may be dropped.
func (p *Pool) release(use *pools.Ref) {
	h, handles := p.heap, p.life.Counts()[pools.Handle]
	left, _ := use.Release()
	if handles > 0 && left[pools.Handle] == 0 {
		h.logEvent(snapshot.Event{Action: snapshot.ClosePool, Pool: p.account.Pool})
		_ = h.store.SetFloor(&p.account, 0) // nobody can capture any more, and lowering cannot fail
	}
	if p.dead = left.Total() == 0; p.dead {
		for c := range p.caches {
			c.list()
		}
	}
	h.sweep(nil, true)
	p.forgetIfEmpty()
	p.dropSaved()
}

func (p *Pool) forgetIfEmpty() {
	if h := p.heap; p.dead && len(p.caches) == 0 && h.pools[p.account.Pool] == p {
		delete(h.pools, p.account.Pool)
		addTally(&h.retiredTally, p.retiredTally)
	}
}

// SetLimit changes the most that the pool may hold from now on.
func (p *Handle) SetLimit(bytes int64) error {
	if err := CheckBytes("the pool's limit", bytes); err != nil {
		return err
	}
	if err := p.lock(); err != nil {
		return err
	}
	defer p.unlock()
	p.pool.account.Limit = bytes
	return nil
}

// Reserve sets memory aside so that the pool can grow to total bytes.
func (p *Handle) Reserve(total int64) error {
	if err := CheckBytes("the size to reserve", total); err != nil {
		return err
	}
	if err := p.lock(); err != nil {
		return err
	}
	defer p.unlock()
	h, account := p.pool.heap, &p.pool.account
	return h.satisfy(demand{size: max(0, total-account.Bytes), pool: p.pool, stream: snapshot.NoStream, try: func(bool) error {
		switch {
		case p.use.Released():
			return errPoolClosed
		case !p.pool.account.Awake():
			return fault.ErrAsleep
		case total > h.info.Total:
			return pages.DeviceFull
		}
		h.sweep(nil, true)
		h.evict(total - account.Bytes - h.store.Spare(account))
		return h.store.SetFloor(account, total)
	}})
}
