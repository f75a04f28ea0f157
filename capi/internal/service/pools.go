//go:build linux

package service

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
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
	done     bool // the handle is closed
}

// outlived reports whether a buffer of the pool has outlived the pool's graphs, so
// that its memory would be free for anyone while an unknown stream may read it.
func (p *pool) outlived() bool { return p != nil && p.captured && p.opens == 0 }

func (p *pool) forgetIfDone() {
	if !p.done || len(p.live) > 0 {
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
	closeAll := func() (err error) {
		for g := range p.graphs {
			err = errors.Join(err, s.closeGraph(g))
		}
		err = errors.Join(err, s.closeRecordedOf(p))
		p.done = true
		p.forgetIfDone()
		return errors.Join(err, p.Close())
	}
	if !p.captured {
		return closeAll()
	}
	p.device.afterWait = append(p.device.afterWait, closeAll)
	return nil
}

// SetPoolLimit bounds a pool's growth.
func (s *Service) SetPoolLimit(id ID, bytes int64) error {
	return s.onPool(id, func(p *pool) error { return p.SetLimit(bytes) })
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
