package graph

import (
	"fmt"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// This file has the calls of caller-ordered pools, whose graphs other code captures and
// launches. internal/heap/ordered.go says how they keep their memory.

var errOrdered = fmt.Errorf("%w: the pool was made with CallerOrdered", fault.ErrUnsupported)

// orderedPool returns the handle's pool. It fails unless the handle is open and the pool is
// caller-ordered.
func (p *Pool) orderedPool() (*heap.Pool, error) {
	var h *heap.Heap
	if p.Handle() != nil {
		h = p.common.set.heap
	}
	pool, err := p.Handle().PoolIn(h)
	if err == nil && pool.Role != heap.CallerOrdered {
		err = fmt.Errorf("%w: the pool was not made with CallerOrdered", fault.ErrUnsupported)
	}
	return pool, err
}

// Alloc allocates from the pool on a running or capturing stream. routed is what [heap.Stream.Route] has just returned.
func (p *Pool) Alloc(s heap.Stream, routed heap.Part, request arena.Request) (heap.Buffer, error) {
	pool, err := p.orderedPool()
	if err != nil {
		return heap.Buffer{}, err
	}
	part, _ := routed.(*part)
	switch {
	case s.Heap() != pool.Heap():
		return heap.Buffer{}, fault.ErrOtherAllocator
	case part != nil && part.capture.pool == pool:
		return s.AllocateIn(part, nil, request)
	case part != nil:
		pool.KeepMappings()
	}
	b, err := s.AllocateIn(routed, pool, request)
	if part == nil && p.common.captured.Load() {
		_ = b.With(func(c *heap.Cache, i blocks.Index) error { // the next call reports a failed device
			followLaunches(c, i)
			return nil
		})
	}
	return b, err
}

// ReleaseInputs makes the pool's graphs hold no buffer once their captures have ended.
func (p *Pool) ReleaseInputs() error {
	if _, err := p.orderedPool(); err != nil {
		return err
	}
	return p.handle.Exclusive(func(_ *heap.State, pool *heap.Pool) error {
		if p.common.holdsNothing {
			return nil
		}
		p.common.holdsNothing = true
		for _, f := range p.common.set.of(pool) {
			if foreign, ended := f.stage.(*Foreign); ended {
				f.letGo(foreign.Launches())
			}
		}
		return nil
	})
}

// FollowWholeDevice makes memory leave the pool only after all work on the device. It is for a pool
// whose graphs are launched, and whose buffers are read, on streams that the allocator does not know.
func (p *Pool) FollowWholeDevice() error {
	return p.Handle().Exclusive(func(st *heap.State, pool *heap.Pool) error {
		pool.Heap().Device.ExpectUnseenWork()
		st.AddKeeper(pool, wholeDevice{pool.Heap().Device.Whole()})
		return nil
	})
}

type wholeDevice struct{ *timeline.Timeline }

// Launches implements [heap.Launcher].
func (w wholeDevice) Launches() timeline.Fences { return timeline.Fences{w.Now()} }

// streamCache returns the stream's own cache in a caller-ordered pool, and switches the cache
// to the part's lane for the length of the capture.
func (p *part) streamCache(plain bool) (*heap.Cache, error) {
	c := p.capture
	cache, err := c.pool.CacheOn(p.stream, plain)
	if err != nil {
		return nil, err
	}
	return cache, c.withHeap(func(*heap.State) error {
		cache.Exclusive(func() { cache.SwitchLine(p.lane) })
		c.set.locked(func() { p.caches = append(p.caches, cache) })
		return nil
	})
}

// returnCache undoes streamCache, unless a later capture has the cache already.
func (p *part) returnCache(cache *heap.Cache) {
	cache.Exclusive(func() {
		if cache.Line() == p.lane {
			cache.Drain()
			cache.SwitchLine(p.stream.Line)
		}
	})
}

// shares reports whether the capture's pool is caller-ordered and cache belongs to it. Such a
// cache outlives the capture.
func (c *Capture) shares(cache *heap.Cache) bool {
	return c.role == heap.CallerOrdered && cache.Pool == c.pool
}

// useShared notes that the part uses a block of a cache that the capture shares.
func (p *part) useShared(cache *heap.Cache, i blocks.Index) error {
	c := p.capture
	for _, other := range c.parts {
		if other.lane == cache.Line() {
			return cache.Use(i, p.lane)
		}
	}
	c.before.Add(cache.BeforeFirstUse(i, false))
	if cache.Line() == p.stream.Line {
		return nil
	}
	return cache.UseAfter(i, p.lane, timeline.Fence{})
}
