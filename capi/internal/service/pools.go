//go:build linux

package service

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	graphs "github.com/gpumem/gpumem/internal/graph"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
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

// A poolHandle is an [alloc.Pool] or a [capture.Pool].
type poolHandle interface {
	ID() pools.ID
	Alloc(alloc.Stream, int64) (alloc.Buffer, error)
	SetLimit(int64) error
	Stats() snapshot.PoolStats
	Sleep(context.Context, alloc.Contents) error
	Wake() error
	Close() error
}

type pool struct {
	poolHandle
	id     ID
	name   string
	kind   PoolKind
	device *device
	opens  int
	live   map[cuda.DevicePtr]struct{}
	graphs map[*graph]struct{}
	// captured is set from its first capture on. Graphs are launched, and their
	// outputs read, on streams that we never hear of.
	captured bool
	// liveBytes counts the buffers that are being allocated too.
	liveBytes int64
	liveLimit atomic.Int64
}

// admit counts a buffer that is about to be allocated, if the pool's limit allows. A nil pool has none.
func (p *pool) admit(size int64) error {
	if p == nil {
		return nil
	}
	if limit := p.liveLimit.Load(); limit > 0 && size > 0 && p.liveBytes+size > limit {
		return fmt.Errorf("%w: requested %d bytes, but pool %q has %d live and a limit of %d", alloc.ErrOutOfMemory, size, p.name, p.liveBytes, limit)
	}
	p.count(size)
	return nil
}

func (p *pool) count(bytes int64) {
	if p != nil {
		p.liveBytes += bytes
	}
}

// boundGrowth keeps the pool's idle memory from growing far beyond its limit on live bytes.
func (p *pool) boundGrowth() error {
	const slack = 8 << 20
	limit := p.liveLimit.Load()
	if limit > 0 {
		limit = min(limit, maxSize) + slack
	}
	return p.SetLimit(limit)
}

func (p *pool) forgetIfDone() {
	if p.opens > 0 || len(p.live) > 0 {
		return
	}
	all := p.device.pools
	all[p.name] = slices.DeleteFunc(all[p.name], func(other *pool) bool { return other == p })
	if len(all[p.name]) == 0 {
		delete(all, p.name)
	}
}

func (d *device) openPool(name string) *pool {
	if all := d.pools[name]; len(all) > 0 && all[len(all)-1].opens > 0 {
		return all[len(all)-1]
	}
	return nil
}

func (d *device) newHandle(name string, kind PoolKind) (poolHandle, error) {
	switch kind {
	case EagerPool:
		return d.NewPool(name)
	case PlainPool:
		return d.NewPool(name, alloc.PlainSegments())
	case GraphPool:
		return capture.NewPool(d.Allocator, name, capture.CallerOrdered())
	case SleepablePool:
		return d.NewPool(name, alloc.Sleepable())
	case ReadOnlyPool:
		return d.NewPool(name, alloc.ReadOnly())
	case ScratchPool:
		return capture.NewPool(d.Allocator, name)
	}
	return nil, fmt.Errorf("%w: there is no kind of pool %d", alloc.ErrInvalid, kind)
}

// OpenPool opens the pool of a name, making it if it is not open.
func (s *Service) OpenPool(ordinal cuda.Device, name string, kind PoolKind) (id ID, err error) {
	err = s.onDevice(ordinal, func(d *device) error {
		p := d.openPool(name)
		if p == nil {
			handle, err := d.newHandle(name, kind)
			if err != nil {
				return err
			}
			p = &pool{
				poolHandle: handle, id: s.newID(), name: name, kind: kind, device: d,
				live: map[cuda.DevicePtr]struct{}{}, graphs: map[*graph]struct{}{},
			}
			s.pools[p.id], d.pools[name] = p, append(d.pools[name], p)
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
		if p := d.openPool(name); p != nil {
			id, opens = p.id, p.opens
		}
		return nil
	})
	return id, opens, err
}

func errNoPool(id ID) error { return fmt.Errorf("%w: no pool with id %d is open", alloc.ErrClosed, id) }

func (s *Service) poolOn(d *device, id ID) (*pool, error) {
	p := s.pools[id]
	if p == nil {
		return nil, errNoPool(id)
	} else if p.device != d {
		return nil, fmt.Errorf("%w: pool %q is of device %d, and the stream of device %d", alloc.ErrInvalid, p.name, p.device.ordinal, d.ordinal)
	}
	return p, nil
}

func (s *Service) onPool(id ID, f func(*pool) error) error {
	return s.locked(func() error {
		if s.pools[id] == nil {
			return errNoPool(id)
		}
		return f(s.pools[id])
	})
}

// ClosePool undoes one OpenPool.
func (s *Service) ClosePool(id ID) error {
	return s.onPool(id, func(p *pool) error {
		p.opens--
		if p.opens > 0 {
			return nil
		}
		return s.retirePool(p)
	})
}

func (s *Service) retirePool(p *pool) error {
	p.opens = 0
	delete(s.pools, p.id)
	p.forgetIfDone()
	var errs []error
	if p.captured {
		errs = append(errs, (*graphs.Pool)(p.poolHandle.(*capture.Pool)).FollowWholeDevice())
	}
	for g := range p.graphs {
		if g.capturing { // its end will find the pool closed
			continue
		}
		errs = append(errs, s.closeGraph(g, p.device.wholeNow()))
	}
	return errors.Join(append(errs, s.closeRecordedOf(p), p.Close())...)
}

// SetPoolLimit bounds a pool's growth.
func (s *Service) SetPoolLimit(id ID, bytes int64) error {
	return s.onPool(id, func(p *pool) error {
		err := p.SetLimit(bytes)
		if err == nil {
			p.liveLimit.Store(0)
		}
		return err
	})
}

// SetLiveLimit bounds the bytes of a pool's live buffers.
func (s *Service) SetLiveLimit(id ID, bytes int64) error {
	return s.onPool(id, func(p *pool) error {
		if err := fault.NotNegative("the pool's limit", bytes); err != nil {
			return err
		}
		p.liveLimit.Store(bytes)
		return p.boundGrowth()
	})
}

// Usage is a gpumem_pool_usage.
type Usage struct{ Live, Reserved, LiveLimit int64 }

// PoolUsage returns what a pool holds.
func (s *Service) PoolUsage(id ID) (usage Usage, err error) {
	err = s.onPool(id, func(p *pool) error {
		// A capture that nobody announced takes its buffers from a pool of its own.
		usage = Usage{p.liveBytes, max(p.Stats().Reserved, p.liveBytes), p.liveLimit.Load()}
		return nil
	})
	return usage, err
}

// PoolBuffers returns the addresses of a pool's live buffers, in order.
func (s *Service) PoolBuffers(id ID) (live []cuda.DevicePtr, err error) {
	err = s.onPool(id, func(p *pool) error {
		live = p.addresses()
		return nil
	})
	return live, err
}

func (p *pool) addresses() []cuda.DevicePtr { return slices.Sorted(maps.Keys(p.live)) }

func (p *pool) forGraphs() (*capture.Pool, error) {
	handle, ok := p.poolHandle.(*capture.Pool)
	if !ok || p.kind != GraphPool {
		return nil, fmt.Errorf("%w: pool %q is not a graph pool", alloc.ErrInvalid, p.name)
	}
	return handle, nil
}
