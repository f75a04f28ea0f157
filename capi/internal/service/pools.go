//go:build linux

package service

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/fault"
	graphs "github.com/gpumem/gpumem/internal/graph"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
)

// PoolKind is a gpumem_pool_kind.
type PoolKind int

// The kinds, as in gpumem.h.
const (
	EagerPool PoolKind = iota
	PlainPool
	GraphPool
	SleepablePool
	ReadOnlyPool
	ScratchPool
)

var poolKinds = map[PoolKind]struct {
	name    string
	options []alloc.PoolOption
}{
	EagerPool:     {"an eager", nil},
	PlainPool:     {"a plain", []alloc.PoolOption{alloc.PlainSegments()}},
	GraphPool:     {"a graph", []alloc.PoolOption{capture.CallerOrdered()}},
	SleepablePool: {"a sleepable", []alloc.PoolOption{alloc.Sleepable()}},
	ReadOnlyPool:  {"a read-only", []alloc.PoolOption{alloc.ReadOnly()}},
	ScratchPool:   {"a scratch", nil},
}

type pool struct {
	object
	name   string
	kind   PoolKind
	handle *heap.Handle
	graphs *graphs.Pool // nil unless it is for graphs

	opens   int
	members map[ID]member
	// captured is set from the pool's first capture on. From then on, its graphs may be launched, and their
	// outputs read, on streams that we are never told of.
	captured bool
	// unshelved is set if the pool's buffers must stay out of the shelves' table, so that each free enters Go.
	// stocked is set if the table may have some of the pool's buffers.
	unshelved, stocked atomic.Bool

	// live is the bytes of the pool's live buffers, which the core counts. admitting is held from checking a
	// request against liveLimit until the buffer is allocated.
	live, liveLimit atomic.Int64
	admitting       sync.Mutex
}

// A member is a graph in a pool. The pool's last close also closes its members.
type member interface{ closeWithPool() error }

func (p *pool) adopt(id ID, m member) {
	p.members[id] = m
	p.device.service.objects.Store(id, m)
}

func (p *pool) forget(id ID) {
	delete(p.members, id)
	p.device.service.objects.Delete(id)
}

// countIn sets the options of a new core pool so that its live bytes and its shortages count as p's. It does
// nothing if p is nil.
func (p *pool) countIn(options *heap.PoolOptions) {
	if p != nil {
		options.ExternalBytes, options.StandsFor = &p.live, p.handle.Pool()
	}
}

func (d *device) newPool(name string, kind PoolKind) (*pool, error) {
	described, ok := poolKinds[kind]
	if !ok {
		return nil, fmt.Errorf("%w: there is no kind of pool %d", alloc.ErrInvalid, kind)
	}
	p := &pool{object: d.newObject(), name: name, kind: kind, members: map[ID]member{}}
	p.unshelved.Store(kind != EagerPool && kind != GraphPool)
	options := append(slices.Clip(described.options), p.countIn)
	if kind == GraphPool || kind == ScratchPool {
		made, err := capture.NewPool(d.Allocator, name, options...)
		p.graphs = (*graphs.Pool)(made)
		p.handle = p.graphs.Handle()
		return p, err
	}
	made, err := d.NewPool(name, options...)
	p.handle = (*heap.Handle)(made)
	return p, err
}

// OpenPool opens the pool of a name, making it if it is not open.
func (s *Service) OpenPool(ordinal cuda.Device, name string, kind PoolKind) (id ID, err error) {
	d, err := s.open(ordinal)
	if err != nil {
		return 0, err
	}
	err = d.locked(func() (err error) {
		p := d.pools[name]
		if p == nil {
			if p, err = d.newPool(name, kind); err != nil {
				return err
			}
			d.pools[name] = p
			s.objects.Store(p.id, p)
		} else if p.kind != kind {
			return fmt.Errorf("%w: pool %q is open as another kind", alloc.ErrInvalid, name)
		}
		p.opens++
		id = p.id
		return nil
	})
	return id, err
}

// FindPool returns an open pool and its count of opens, or zeros.
func (s *Service) FindPool(ordinal cuda.Device, name string) (id ID, opens int, err error) {
	err = s.ifInUse(ordinal, func(d *device) error {
		if p := d.pools[name]; p != nil {
			id, opens = p.id, p.opens
		}
		return nil
	})
	return id, opens, err
}

func errNoPool(id ID) error { return fmt.Errorf("%w: no pool with id %d is open", alloc.ErrClosed, id) }

// pool returns an open pool of the device. It needs no lock.
func (d *device) pool(id ID) (*pool, error) {
	stored, _ := d.service.objects.Load(id)
	p, ok := stored.(*pool)
	if !ok {
		return nil, errNoPool(id)
	} else if p.device != d {
		return nil, fmt.Errorf("%w: pool %q is of device %d, and the stream of device %d", alloc.ErrInvalid, p.name, p.device.ordinal, d.ordinal)
	}
	return p, nil
}

func (s *Service) onPool(id ID, f func(*pool) error) error { return onObject(s, id, errNoPool, f) }

// withPool is like onPool, but runs f without the device's lock. It is for calls that may wait.
func (s *Service) withPool(id ID, f func(*pool) error) error {
	found, err := objectOf[*pool](s, id, errNoPool)
	if err != nil {
		return err
	}
	return f(found)
}

func (p *pool) require(kind PoolKind) error {
	if p.kind == kind {
		return nil
	}
	cause := alloc.ErrInvalid
	if kind == ScratchPool {
		cause = alloc.ErrUnsupported
	}
	return fmt.Errorf("%w: pool %q is not %s pool", cause, p.name, poolKinds[kind].name)
}

// ClosePool undoes one OpenPool.
func (s *Service) ClosePool(id ID) error {
	return s.onPool(id, func(p *pool) error {
		if p.opens--; p.opens > 0 {
			return nil
		}
		return p.retire()
	})
}

func (p *pool) retire() (err error) {
	p.opens = 0
	p.device.service.objects.Delete(p.id)
	delete(p.device.pools, p.name)
	p.unshelved.Store(true)
	p.withdrawAll()
	if p.captured {
		err = p.graphs.FollowWholeDevice()
	}
	for _, id := range slices.Sorted(maps.Keys(p.members)) {
		err = errors.Join(err, p.members[id].closeWithPool())
	}
	return errors.Join(err, core.ClosePool(p.handle))
}

// SetPoolLimit bounds a pool's growth.
func (s *Service) SetPoolLimit(id ID, bytes int64) error {
	return s.withPool(id, func(p *pool) error { return p.setLimits(bytes, 0) })
}

// SetLiveLimit bounds the bytes of a pool's live buffers.
func (s *Service) SetLiveLimit(id ID, bytes int64) error {
	if err := fault.NotNegative("the pool's limit", bytes); err != nil {
		return err
	}
	return s.withPool(id, func(p *pool) error { return p.setLimits(growthFor(bytes), bytes) })
}

func (p *pool) setLimits(growth, live int64) error {
	p.admitting.Lock()
	defer p.admitting.Unlock()
	err := p.handle.SetLimit(growth)
	if err == nil {
		p.liveLimit.Store(live)
		p.withdrawAll()
	}
	return err
}

// growthFor returns the limit on reserved bytes for a pool with the given limit on live bytes. The small slack
// keeps the pool from piling up idle memory.
func growthFor(liveLimit int64) int64 {
	const slack = 8 << 20
	if liveLimit == 0 {
		return 0
	}
	return min(liveLimit, blocks.MaxSize) + slack
}

// withinLimit calls allocate if the request fits under the pool's limit on live bytes. A nil pool has no limit.
func (p *pool) withinLimit(request arena.Request, allocate func(arena.Request) error) error {
	if p == nil || p.liveLimit.Load() == 0 || request.N == 0 {
		return allocate(request)
	}
	p.admitting.Lock()
	defer p.admitting.Unlock()
	live, limit := p.live.Load(), p.liveLimit.Load()
	// The count may still include buffers that this thread has freed, if another thread is taking them back from
	// the shelves. catchUp waits for that.
	if limit > 0 && live+request.Size() > limit {
		p.device.catchUp()
		live = p.live.Load()
	}
	if limit > 0 && live+request.Size() > limit {
		return fmt.Errorf("%w: requested %d bytes, but pool %q has %d live and a limit of %d", alloc.ErrOutOfMemory, request.Size(), p.name, live, limit)
	}
	first := request
	if limit > 0 {
		first.Means = arena.Tentative
	}
	if err := allocate(first); !errors.Is(err, heap.ErrBeyondMeans) {
		return err
	}
	if err := p.handle.SetLimit(0); err != nil {
		return err
	}
	// Only the limit on reserved bytes was in the way. The live bytes are within their limit, so the other limit
	// is lifted for this one request.
	defer func() { report(p.handle.SetLimit(growthFor(limit))) }()
	return allocate(request)
}

// Usage is a gpumem_pool_usage.
type Usage struct{ Live, Reserved, LiveLimit int64 }

// PoolUsage returns what a pool holds.
func (s *Service) PoolUsage(id ID) (usage Usage, err error) {
	err = s.withPool(id, func(p *pool) error {
		stats := core.PoolStats(p.handle)
		if usage = (Usage{p.live.Load(), stats.Reserved, p.liveLimit.Load()}); !stats.Asleep {
			// The live bytes can exceed the reserved bytes, because an unannounced capture takes this pool's buffers
			// from a stand-in pool.
			usage.Reserved = max(usage.Reserved, usage.Live)
		}
		return nil
	})
	return usage, err
}

// FreeBlocks returns the number of a pool's free blocks.
func (s *Service) FreeBlocks(id ID) (count int64, err error) {
	err = s.withPool(id, func(p *pool) error {
		p.device.heap.Inspect(func(*heap.State) { count = p.handle.Pool().FreeBlocks() })
		return nil
	})
	return count, err
}

// PoolBuffers returns the addresses of a pool's live buffers, in order.
func (s *Service) PoolBuffers(id ID) (live []cuda.DevicePtr, err error) {
	err = s.withPool(id, func(p *pool) error {
		for _, b := range p.buffers() {
			live = append(live, b.Addr())
		}
		return nil
	})
	return live, err
}

func (p *pool) buffers() []heap.Buffer {
	all := p.device.heap.LiveBuffers(p.handle.Pool())
	slices.SortFunc(all, func(a, b heap.Buffer) int { return cmp.Compare(a.Addr(), b.Addr()) })
	return all
}
