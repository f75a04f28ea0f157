package heap

import (
	"errors"
	"fmt"
	"slices"
	"time"
	"unsafe"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/arena"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/internal/pinned"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// host is the cache of pinned memory. Its arena has no stream of its own, since
// the host writes a buffer as soon as it has it: every use is another stream's,
// and must finish before the block is reused.
type host struct {
	cache    *cache
	account  pages.Account
	regions  map[cuda.DevicePtr]pinned.Region // guarded by the heap's lock
	trimming atomic.Bool
}

func (p *host) init(h *Heap) {
	c := &cache{heap: h}
	c.Kind, c.Account, c.Owner = snapshot.Pinned, &p.account, c
	c.Init(&h.arenas, nil)
	p.cache, p.regions = c, map[cuda.DevicePtr]pinned.Region{}
}

// AllocPinned allocates host memory.
func (h *Heap) AllocPinned(n int64) (b Buffer, err error) {
	if err := errors.Join(h.Err(), checkSize(n)); err != nil || n == 0 {
		return Buffer{}, err
	}
	c, request := h.host.cache, arena.Request{N: n, Born: h.era.Load()}
	c.Lock()
	if b = c.serve(request); b.cache == nil {
		c.Drain()
		b = c.serve(request)
	}
	c.Unlock()
	if b.cache == nil {
		request.Missed = true
		b, err = h.host.grow(request)
	}
	if err == nil && h.config.Poison {
		bytes := b.HostBytes()
		for i := range bytes {
			bytes[i] = poison
		}
	}
	return b, err
}

func (p *host) grow(request arena.Request) (Buffer, error) {
	c, h := p.cache, p.cache.heap
	if err := h.lock(); err != nil {
		return Buffer{}, err
	}
	defer h.mu.Unlock()
	size := pages.RoundUp(request.N, pages.UnitSize)
	region, err := h.pin(size)
	if errors.Is(err, cuda.ErrOutOfMemory) && p.trim(0) > 0 {
		region, err = h.pin(size)
	}
	if errors.Is(err, cuda.ErrOutOfMemory) {
		return Buffer{}, fmt.Errorf("%w: cannot pin %d bytes of host memory beside the %d pinned already: %w", fault.ErrOutOfMemory, size, p.account.Bytes, err)
	} else if err != nil {
		return Buffer{}, err
	}
	p.regions[region.Addr()] = region
	c.Lock()
	defer c.Unlock()
	c.Adopt(segments.Span{Addr: region.Addr(), Size: size}, request.Class(), 0)
	if err := h.Err(); err != nil {
		return Buffer{}, err
	}
	return c.serve(request), nil
}

// pin makes a region. The caller holds mu, which is dropped meanwhile.
func (h *Heap) pin(size int64) (region pinned.Region, err error) {
	h.unlocked(func() {
		err = h.device.Do(func() (err error) {
			region, err = pinned.Pin(h.device.Driver, h.device.Ordinal, size)
			return err
		})
	})
	return region, err
}

// HostBytes returns the memory of a pinned buffer.
func (b Buffer) HostBytes() []byte {
	// The memory is outside Go's heap, so its address may be kept as a number.
	addr := uintptr(b.addr)
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&addr)), b.size)
}

// TrimPinned releases idle pinned memory until at most keep bytes of it are left.
func (h *Heap) TrimPinned(keep int64) (released int64, err error) {
	if err := h.lockFor("the size to keep", keep); err != nil {
		return 0, err
	}
	defer h.mu.Unlock()
	return h.host.trim(keep), h.device.Failure()
}

// excess returns the idle regions that are beyond keep bytes of cache, largest
// first. The caller holds the cache's lock.
func (p *host) excess(keep int64) (holes []arena.Hole) {
	c := p.cache
	c.Drain()
	pending, held := c.Parked()
	over := c.Size - c.Live - pending - held - keep
	for _, hole := range slices.Backward(c.Holes(nil, pages.UnitSize)) {
		if over > 0 {
			holes, over = append(holes, hole), over-hole.Size
		}
	}
	return holes
}

// trim releases the excess. The caller holds mu, which is dropped meanwhile.
func (p *host) trim(keep int64) (released int64) {
	c, h := p.cache, p.cache.heap
	var calls []func() error
	c.locked(func() {
		for _, hole := range p.excess(keep) {
			c.Cut(hole)
			region := p.regions[hole.Addr]
			delete(p.regions, hole.Addr)
			calls, released = append(calls, func() error { return region.Unpin(h.device.Driver) }), released+hole.Size
		}
	})
	h.unlocked(func() { h.undoAll(calls) })
	return released
}

// overCap reports whether something can be released now, or may be once pending
// work has finished.
func (p *host) overCap() bool {
	c, keep := p.cache, p.cache.heap.config.PinnedCache
	c.Lock()
	defer c.Unlock()
	return c.Size-c.Live > keep && (len(p.excess(keep)) > 0 || c.HasPending())
}

// enforceCap keeps the idle memory within its cap. Unpinning waits for the
// device, which a Free must not do, so a goroutine does it. That polls, since
// waiting for one stuck copy would let the other frees pile up.
func (p *host) enforceCap() {
	const nap = 2 * time.Millisecond
	h := p.cache.heap
	if p.trimming.Load() || h.Err() != nil || !p.overCap() || p.trimming.Swap(true) {
		return
	}
	go func() {
		for h.lock() == nil {
			p.trim(h.config.PinnedCache)
			h.mu.Unlock()
			if !p.overCap() {
				break
			}
			time.Sleep(nap)
		}
		p.trimming.Store(false)
		p.enforceCap()
	}()
}
