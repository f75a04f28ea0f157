package heap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/blocks"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/internal/pinned"
	"github.com/gpumem/gpumem/internal/streams"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

func (p *Pool) setState(state pages.SleepState) {
	p.account.SetSleepState(state)
	p.eachCache(func(c *cache) { c.List() })
}

// Sleep releases the pool's pages and keeps its addresses.
func (p *Handle) Sleep(ctx context.Context, keepBytes bool) error {
	if err := p.lock(); err != nil {
		return err
	}
	defer p.unlock()
	pool, h := p.pool, p.pool.heap
	if err := cmp.Or(checkContext(ctx), pool.canSleep()); err != nil {
		return err
	}
	defer pool.dropSaved()
	// A launch counts itself and then reads the state, so one of us sees the other.
	if pool.setState(pages.FallingAsleep); pool.inLaunch() {
		pool.setState(pages.Awake)
		return fmt.Errorf("%w: a graph that uses the pool is being launched", fault.ErrBusy)
	}
	var err error
	fences := pool.allWork()
	if h.unlocked(func() { err = fences.Wait(ctx) }); err == nil && keepBytes {
		err = pool.save()
	}
	if err = cmp.Or(err, h.Err()); err != nil {
		pool.setState(pages.Awake)
		return err
	}
	reserved, owed := h.store.Reserved, pool.account.Owed()
	pool.setState(pages.Asleep)
	h.store.Trim(reserved - owed)
	pool.suspend(pool.mapped())
	return h.device.Failure()
}

func (p *Pool) canSleep() error {
	switch {
	case !p.account.Awake():
		return fault.ErrAsleep
	case !p.sleepable:
		return fmt.Errorf("%w: the pool was not made able to sleep", fault.ErrUnsupported)
	case slices.ContainsFunc(p.heap.captures, p.neededBy): // the driver checks its memory at its end
		return fmt.Errorf("%w: a capture that uses the pool is in progress", fault.ErrBusy)
	}
	plain := p.plain
	for c := range p.caches {
		plain = plain || c.Kind == snapshot.Plain
	}
	if plain {
		return fmt.Errorf("%w: plain segments cannot keep their addresses in sleep", fault.ErrUnsupported)
	}
	return nil
}

func (p *Pool) neededBy(g *Graph) bool { return slices.Contains(g.needs, p) }

func (p *Pool) inLaunch() bool {
	for _, g := range p.heap.graphs {
		if g.launching.Load() && p.neededBy(g) {
			return true
		}
	}
	return false
}

// allWork returns fences after all work that may touch the pool's memory.
func (p *Pool) allWork() (fences streams.Fences) {
	p.eachCache(func(c *cache) { c.AllWork(&fences) })
	for _, g := range p.heap.graphs {
		if p.neededBy(g) {
			fences.Add(g.lastLaunch())
		}
	}
	// A wait that fails halfway must leave the same work finished on every rank.
	slices.SortFunc(fences, func(a, b streams.Fence) int { return cmp.Compare(a.Line.ID, b.Line.ID) })
	return fences
}

// A layout is pages and their places in one range.
type layout struct {
	r        *pages.Range
	bindings []pages.Binding
}

// mapped returns where the pool's pages are.
func (p *Pool) mapped() []layout {
	home := p.heap.home.Range
	var units pages.Units
	for s := range p.heap.arenas.Index.All() {
		if s.Pool == p.account.Pool && s.Owner.Run != (blocks.Run{}) && s.Owner.Arena.Kind == snapshot.Mapped {
			units.Add(home.Run(s.Span))
		}
	}
	layouts := []layout{{home, home.Bindings(units)}}
	for _, g := range sortedGraphs(p.graphs) {
		if g.window != nil {
			layouts = append(layouts, layout{g.window.Range, g.window.Range.Bindings(g.window.Range.Backed)})
		}
	}
	return layouts
}

func distinctPages(layouts []layout) (batch []*pages.Page, size int64) {
	seen := map[*pages.Page]bool{}
	for _, l := range layouts {
		for _, b := range l.bindings {
			if !seen[b.Page] {
				seen[b.Page], batch, size = true, append(batch, b.Page), size+b.Page.Size
			}
		}
	}
	return batch, size
}

// suspend unmaps the given layouts, and releases all of the pool's pages.
func (p *Pool) suspend(mapped []layout) {
	for _, l := range mapped {
		l.r.Unmap(l.bindings)
	}
	batch, _ := distinctPages(p.mapped())
	for _, page := range batch {
		p.heap.store.Suspend(page)
	}
}

// Wake gives a sleeping pool its pages again, or leaves all of it asleep.
func (p *Handle) Wake() error {
	if err := p.lock(); err != nil {
		return err
	}
	defer p.unlock()
	pool, h := p.pool, p.pool.heap
	switch pool.account.SleepState() {
	case pages.Awake:
		return nil
	case pages.FallingAsleep, pages.Waking:
		return fmt.Errorf("%w: the pool is falling asleep or waking", fault.ErrBusy)
	}
	defer pool.dropSaved()
	h.sweep(nil, false) // what was freed in sleep needs no pages
	pool.setState(pages.Waking)
	outcome := pages.Asleep
	defer func() { pool.setState(outcome) }() // also if the out-of-memory hook panics
	layouts := pool.mapped()
	batch, size := distinctPages(layouts)
	err := h.satisfy(demand{size: size, pool: h.defaultPool, stream: snapshot.NoStream, try: func(bool) error {
		h.evict(size - h.store.Spare(nil))
		if err := h.store.Resume(batch, nil); err != nil {
			return err
		}
		for i, l := range layouts {
			if err := l.r.Bind(l.bindings); err != nil {
				pool.suspend(layouts[:i])
				return err
			}
		}
		return nil
	}})
	if err == nil && pool.saved != nil {
		if err = pool.copySaved(true); err != nil {
			pool.suspend(layouts)
		}
	}
	if err != nil {
		return err
	}
	outcome = pages.Awake
	pool.setState(outcome)
	h.store.KeepFloors()
	return nil
}

// saved is the bytes of a sleeping pool's buffers, on the host.
type saved struct {
	region pinned.Region
	spans  []segments.Span // side by side in the region
}

func (s *saved) release(d *streams.Device) func() error {
	return func() error { return s.region.Unpin(d.Driver) }
}

// dropSaved lets the saved bytes go, unless a wake may still need them. The caller
// holds mu, which may be dropped.
func (p *Pool) dropSaved() {
	needed := p.account.InTransition() || p.account.Suspended() && p.life.Counts()[pools.Handle] > 0
	if s, h := p.saved, p.heap; s != nil && !needed && h.open.Err() == nil {
		p.saved = nil
		h.unlocked(func() { h.device.Undo(s.release(&h.device)) })
	}
}

// contents returns the blocks whose bytes matter, in order of address.
func (p *Pool) contents() (spans []segments.Span) {
	for c := range p.caches {
		c.Lock()
		defer c.Unlock()
	}
	var all [][]snapshot.Block
	listed := listing{}
	for s := range p.heap.arenas.Index.All() {
		if s.Pool == p.account.Pool && s.Owner.Run != (blocks.Run{}) {
			all = append(all, listed.add(s))
		}
	}
	listed.fill()
	for _, b := range slices.Concat(all...) {
		if b.State == snapshot.Live || b.State == snapshot.Held {
			spans = append(spans, segments.Span{Addr: cuda.DevicePtr(b.Addr), Size: b.Size})
		}
	}
	return spans
}

func (p *Pool) save() error {
	spans := p.contents()
	var size int64
	for _, span := range spans {
		size += span.Size
	}
	if size == 0 {
		return nil
	}
	region, err := p.heap.pin(pages.RoundUp(size, pages.UnitSize))
	if err != nil {
		return fmt.Errorf("gpumem: pin %d bytes of host memory for a sleeping pool: %w", size, err)
	}
	p.saved = &saved{region, spans}
	return p.copySaved(false)
}

// copySaved copies the saved blocks that are still there, on a stream of its own.
func (p *Pool) copySaved(toDevice bool) (err error) {
	type transfer struct {
		device segments.Span
		host   cuda.DevicePtr
	}
	var transfers []transfer
	host, present := p.saved.region.Addr(), p.contents()
	for _, span := range p.saved.spans {
		// In sleep, blocks are freed, and a capture may come to hold a freed one.
		for len(present) > 0 && present[0].Addr < span.Addr {
			present = present[1:]
		}
		if len(present) > 0 && present[0] == span {
			if n := len(transfers); n > 0 && transfers[n-1].device.End() == span.Addr {
				transfers[n-1].device.Size += span.Size
			} else {
				transfers = append(transfers, transfer{span, host})
			}
		}
		host = host.Add(span.Size)
	}
	d := &p.heap.device
	p.heap.unlocked(func() {
		err = d.Do(func() error {
			s, err := d.Driver.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
			if err != nil {
				return err
			}
			for i := 0; i < len(transfers) && err == nil; i++ {
				dst, src := transfers[i].host, transfers[i].device.Addr
				if toDevice {
					dst, src = src, dst
				}
				err = d.Driver.MemcpyAsync(dst, src, transfers[i].device.Size, s)
			}
			d.Undo(func() error { return d.Driver.StreamSynchronize(s) })
			d.Undo(func() error { return d.Driver.StreamDestroy(s) })
			return errors.Join(err, d.Failure())
		})
	})
	return err
}
