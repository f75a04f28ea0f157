package heap

import (
	"slices"

	"github.com/gpumem/gpumem/internal/arena"
	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/internal/streams"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// sweep takes from every cache but one the idle memory whose work has finished,
// so that anyone can have it. A polite sweep leaves busy caches their working
// slack. The caller holds mu, and no cache's lock but except's.
func (h *Heap) sweep(except *cache, polite bool) {
	h.unfinished = h.unfinished[:0]
	h.landing.relist()
	h.donors = slices.DeleteFunc(h.arenas.Donors(h.donors), func(a *arena.Arena) bool {
		c := cacheOf(a)
		if c == except {
			return false
		}
		c.Lock()
		defer c.Unlock()
		spent := c.collect(polite)
		if spent {
			c.Unlist()
		}
		return spent
	})
}

// finished is Fence.Finished, asked of a busy stream only once in a sweep.
func (h *Heap) finished(f streams.Fence) bool { return !h.unfinished.Block(f, streams.Fence.Finished) }

// collect takes the cache's finished holes, and reports whether it has nothing
// more to give until its next free.
func (c *cache) collect(polite bool) (spent bool) {
	g := c.graph
	switch {
	case c.stream == nil || c.removed || g != nil && g.phase != closed:
		return true
	case g != nil && !c.heap.finished(g.lastLaunch()):
		c.heap.landing.add(c, g.lastLaunch())
		return true
	case c.pool.account.InTransition():
		return false
	case polite && !c.obsolete() && c.observe():
		return false
	}
	h := c.heap
	c.Drain()
	h.holes = c.Holes(h.holes[:0], c.grain())
	latest := streams.Fence{Line: c.Line}
	for _, hole := range h.holes {
		latest.Epoch = max(latest.Epoch, hole.Stamp)
	}
	switch finished := h.finished(latest); {
	case c.HasPending():
	case finished:
		spent = true
	case g != nil:
		h.landing.add(c, latest)
		spent = true
	}
	for _, hole := range h.holes {
		if (streams.Fence{Line: c.Line, Epoch: hole.Stamp}).Passed() {
			c.Cut(hole)
			c.disown(hole.Span)
			c.robbed = c.robbed || polite && c.quietSweeps == 0
		}
	}
	if c.Kind == snapshot.Window {
		g.window.DropIdle()
	}
	if c.Size == 0 && c.obsolete() {
		c.remove()
	}
	return spent && (!c.robbed || c.obsolete()) // later sweeps must see whether it falls quiet
}

func (c *cache) disown(span segments.Span) {
	h := c.heap
	if c.Kind == snapshot.Plain {
		h.idlePlain = append(h.idlePlain, span)
		return
	}
	r := c.region().Range
	r.Owned.Remove(r.Run(span))
	if c.Kind == snapshot.Mapped && !c.Account.Awake() { // these pages have no memory to offer
		var units pages.Units
		units.Add(r.Run(span))
		h.releaseHome(r.Bindings(units))
	}
}

// evict makes at least so many bytes of the home range's idle pages spare, or
// all of them, from the top down.
func (h *Heap) evict(bytes int64) {
	idle := h.home.Range.Bindings(h.home.Range.Idle(nil))
	first := len(idle)
	for ; first > 0 && bytes > 0; first-- {
		bytes -= idle[first-1].Page.Size
	}
	h.releaseHome(idle[first:])
}

func (h *Heap) releaseHome(bindings []pages.Binding) {
	var leaving pages.Units
	for _, b := range bindings {
		leaving.Add(b.Run())
	}
	h.home.Forget(leaving)
	h.home.Range.Unbind(bindings)
	h.store.Put(pages.Pages(bindings)...)
}
