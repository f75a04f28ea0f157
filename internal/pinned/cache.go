// Package pinned is the cache of page-locked host memory.
//
// Pinning is slow and unpinning waits for the device, so memory is pinned a [Region]
// at a time, cut into buffers by an arena, and kept up to a cap. Memory that the user
// already has is pinned as a [Registration].
package pinned

import (
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// A live buffer keeps its whole region pinned, so a buffer may lie only in a region of similar size. Sizes
// are divided into tiers, one for each doubling, and each tier has its own arena. In the first tier,
// buffers share regions of one huge page. In the others, a region has room for just one buffer.
const tiers = 21

func tierOf(size int64) int { return bits.Len64(uint64(size-1) / hugePage) }

// Cache is one allocator's pinned memory.
type Cache struct {
	heap     *heap.Heap
	keep     atomic.Int64                      // the cap on idle memory
	tiers    [tiers]atomic.Pointer[heap.Cache] // each is made on first use, under mu
	trimming atomic.Bool

	mu         sync.Mutex // guards the fields below, and is never held across a driver call that waits
	index      *heap.Index
	regions    map[cuda.DevicePtr]Region
	registered map[*Registration]struct{}
	stackEvery int
	inDriver   sync.WaitGroup // the calls that are pinning or unpinning
}

// New returns an empty cache that keeps at most keep bytes of idle memory.
func New(h *heap.Heap, keep int64) *Cache {
	p := &Cache{heap: h, index: h.NewIndex(), regions: map[cuda.DevicePtr]Region{}, registered: map[*Registration]struct{}{}}
	p.keep.Store(keep)
	return p
}

// SetKeep changes the most idle memory to keep, and trims to it.
func (p *Cache) SetKeep(keep int64) error {
	_, err := p.Trim(keep)
	if err == nil {
		p.keep.Store(keep)
	}
	return err
}

// Alloc allocates n bytes.
func (p *Cache) Alloc(n int64) (Buffer, error) {
	if err := errors.Join(p.heap.Err(), heap.CheckSize(n)); err != nil || n == 0 {
		return Buffer{}, err
	}
	request := arena.Request{N: n}
	b := Buffer{memory: p.reuse(request)}
	if b.memory.Size() == 0 {
		var err error
		request.Missed = true
		if b.memory, err = p.grow(request); err != nil {
			return Buffer{}, err
		}
	}
	if p.heap.Device.Capturing() {
		p.heap.Captures.Allocated(b.memory)
	}
	if p.heap.Poisons() {
		bytes := b.Bytes()
		for i := range bytes {
			bytes[i] = heap.Poison
		}
	}
	return b, nil
}

// reuse returns a cached block, or the zero Buffer.
func (p *Cache) reuse(request arena.Request) (b heap.Buffer) {
	tier := tierOf(request.N)
	c := p.tiers[tier].Load()
	if c == nil {
		return b
	}
	roomy := false
	c.Exclusive(func() {
		// Polling pending blocks costs more than a hit, so skip it while few bytes are pending.
		if pending, _ := c.Parked(); pending < 32<<10 {
			b = c.Hit(request)
		}
		if b.Size() == 0 {
			c.DrainUpTo(arena.PatienceFor(false), false)
			b = c.Hit(request)
		}
		roomy = tier > 0 && b.Size() > 0 && c.FreeAfter(b.Record()) >= hugePage
	})
	// The part of a region that the buffer does not use is idle, and no trim can release it. So
	// refuse the block if such memory would exceed the cap.
	if roomy && p.survey(true).stranded() > p.keep.Load() {
		b.Discard()
		return heap.Buffer{}
	}
	return b
}

// each calls f under the lock of each tier's arena.
func (p *Cache) each(f func(*heap.Cache)) {
	for i := range p.tiers {
		if c := p.tiers[i].Load(); c != nil {
			c.Exclusive(func() { f(c) })
		}
	}
}

// usage sums up the cache's bytes. Idle bytes are neither live nor parked. They are loose if their
// whole region is idle, so that it can be unpinned, and stranded otherwise.
type usage struct {
	reserved, live, parked, loose int64
	pending                       bool
}

func (u usage) idle() int64     { return u.reserved - u.live - u.parked }
func (u usage) stranded() int64 { return u.idle() - u.loose }

// survey counts the cache's bytes. Only if thorough is true does it poll for finished work first,
// and count the loose bytes.
func (p *Cache) survey(thorough bool) (u usage) {
	p.each(func(c *heap.Cache) {
		if thorough {
			c.DrainUpTo(arena.PatienceFor(false), false)
			for _, hole := range c.Holes(nil, hugePage) {
				u.loose += hole.Size
			}
		}
		pending, held := c.Parked()
		u.reserved, u.live, u.parked = u.reserved+c.Size(), u.live+c.Counts().Live, u.parked+pending+held
		u.pending = u.pending || c.HasPending()
	})
	return u
}

// begin registers a call that will pin or unpin, or fails if the allocator cannot be used. After a
// success the caller must call inDriver.Done.
func (p *Cache) begin() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	err := p.heap.Err()
	if err == nil {
		p.inDriver.Add(1)
	}
	return err
}

func (p *Cache) grow(request arena.Request) (b heap.Buffer, err error) {
	if err := p.begin(); err != nil {
		return b, err
	}
	defer p.inDriver.Done()
	size := pages.RoundUp(request.N, hugePage)
	region, err := p.pin(size)
	if errors.Is(err, cuda.ErrOutOfMemory) && p.trim(0) > 0 {
		region, err = p.pin(size)
	}
	if errors.Is(err, cuda.ErrOutOfMemory) {
		reserved, _ := p.Bytes()
		return b, fmt.Errorf("%w: cannot pin %d bytes of host memory beside the %d pinned already: %w", fault.ErrOutOfMemory, size, reserved, err)
	} else if err != nil {
		return b, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.regions[region.Addr()] = region
	tier := &p.tiers[tierOf(request.N)]
	if tier.Load() == nil {
		c := p.heap.NewHostCache(p.index, arena.Traits{Kind: snapshot.Pinned, Grain: hugePage, Whole: true}, p)
		c.Watch(nil, p.stackEvery)
		tier.Store(c)
	}
	c := tier.Load()
	c.Exclusive(func() {
		c.Adopt(segments.Span{Addr: region.Addr(), Size: size}, request.Class(), 0)
		if err = p.heap.Err(); err == nil {
			b = c.Hit(request)
		}
	})
	return b, err
}

func (p *Cache) pin(size int64) (Region, error) {
	d := p.heap.Device
	return timeline.Call(d, func() (Region, error) { return Pin(d.Driver, d.Ordinal, size) })
}

func (p *Cache) unpin(region Region) {
	d := p.heap.Device
	d.Undo(func() error { return region.Unpin(d.Driver) })
}

// Trim releases idle memory until at most keep bytes of it are left.
func (p *Cache) Trim(keep int64) (released int64, err error) {
	if err := fault.NotNegative("the size to keep", keep); err != nil {
		return 0, err
	}
	if err := p.begin(); err != nil {
		return 0, err
	}
	defer p.inDriver.Done()
	return p.trim(keep), p.heap.Device.Failure()
}

// trim unpins loose regions, largest first, until at most keep bytes are idle.
func (p *Cache) trim(keep int64) (released int64) {
	var leaving []Region
	p.each((*heap.Cache).Drain)
	p.mu.Lock()
	excess := p.survey(false).idle() - keep
	for i := tiers - 1; i >= 0 && released < excess; i-- {
		c := p.tiers[i].Load()
		if c == nil {
			continue
		}
		c.Exclusive(func() {
			for _, hole := range slices.Backward(c.Holes(nil, hugePage)) {
				if released < excess {
					c.Cut(hole)
					leaving, released = append(leaving, p.regions[hole.Addr]), released+hole.Size
					delete(p.regions, hole.Addr)
				}
			}
		})
	}
	p.mu.Unlock()
	for _, region := range leaving {
		p.unpin(region)
	}
	return released
}

// overCap reports whether the cache is over its cap, with memory that a trim can release now or
// once pending work has finished.
func (p *Cache) overCap() bool {
	if u := p.survey(false); u.reserved-u.live <= p.keep.Load() {
		return false
	}
	u := p.survey(true)
	return u.pending || u.loose > 0 && u.idle() > p.keep.Load()
}

// Freed implements [heap.FreeObserver]. It keeps the idle memory within its cap. Unpinning waits
// for the device, which a Free must not do, so a goroutine does it. The goroutine polls, because
// blocking on one stuck copy would let other freed memory pile up.
func (p *Cache) Freed() {
	const nap = 2 * time.Millisecond
	if p.trimming.Load() || p.heap.Err() != nil || !p.overCap() || p.trimming.Swap(true) {
		return
	}
	go func() {
		for {
			if _, err := p.Trim(p.keep.Load()); err != nil || !p.overCap() {
				break
			}
			time.Sleep(nap)
		}
		p.trimming.Store(false)
		p.Freed()
	}()
}

// Bytes returns how much memory is pinned, and how much of that is live.
func (p *Cache) Bytes() (reserved, live int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.count()
}

// count is Bytes for a caller that holds mu.
func (p *Cache) count() (reserved, live int64) {
	for _, c := range p.index.Caches() {
		c.Exclusive(func() { reserved, live = reserved+c.Size(), live+c.Counts().Live })
	}
	return reserved, live
}

// Segments describes the cache at one instant.
func (p *Cache) Segments() []snapshot.Segment {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.index.Segments()
}

// Caches returns the caches of all tiers and registrations.
func (p *Cache) Caches() []*heap.Cache {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.index.Caches()
}

// Check compares the cache's counters with its segments, for tests.
func (p *Cache) Check() error {
	p.mu.Lock() // it may be trimming in the background
	defer p.mu.Unlock()
	var inSegments int64
	for _, seg := range p.index.Segments() {
		inSegments += seg.Size
	}
	if counted, _ := p.count(); inSegments != counted {
		return fmt.Errorf("pinned: the segments hold %d bytes, the counters say %d", inSegments, counted)
	}
	return nil
}

// Locate is [heap.Index.Locate] for pinned memory.
func (p *Cache) Locate(addr cuda.DevicePtr, found func(*heap.Cache, blocks.Index)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.index.Locate(addr, found)
}

// SetStacks records the call stacks of a sample of allocations: one in ten if every is 10, and none
// if it is 0. No events are recorded, because the history covers device memory only.
func (p *Cache) SetStacks(every int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stackEvery = every
	p.each(func(c *heap.Cache) { c.Watch(nil, every) })
}

// AwaitCallers waits for the calls that were pinning or unpinning when the heap was shut.
func (p *Cache) AwaitCallers() {
	_ = p.begin() // fails, but taking mu ensures that every admitted call is counted in inDriver
	p.inDriver.Wait()
}

// Close unpins everything. All work must have finished.
func (p *Cache) Close() {
	p.mu.Lock()
	regions, registered := p.regions, p.registered
	p.regions, p.registered = nil, nil
	p.index.Clear()
	p.mu.Unlock()
	for _, region := range regions {
		p.unpin(region)
	}
	for r := range registered {
		r.unregister()
	}
}
