package heap

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/arena"
	"github.com/gpumem/gpumem/internal/blocks"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/internal/place"
	"github.com/gpumem/gpumem/internal/streams"
	"github.com/gpumem/gpumem/snapshot"
)

// miss serves a request on s that c has no block for. running says whether the
// stream can be made to wait on the device.
func (h *Heap) miss(s Stream, c *cache, request arena.Request, running bool) (b Buffer, err error) {
	c.waiting.Inc()
	err = h.lock()
	if c.waiting.Dec(); err != nil {
		return Buffer{}, err
	}
	defer h.mu.Unlock()
	h.misses++
	c.missed()
	d := demand{size: request.N, pool: c.pool, try: func(tight bool) (err error) {
		b, err = h.attempt(c, request, tight)
		return err
	}}
	if running {
		d.borrower, d.lease = c, s
	}
	d.stream = c.stream.line.ID
	return b, h.satisfy(d)
}

// attempt serves a request from finished memory or by growing. The caller holds mu.
func (h *Heap) attempt(c *cache, request arena.Request, tight bool) (Buffer, error) {
	c.Lock()
	defer c.Unlock()
	switch {
	case c.graph != nil && !c.inCapture:
		return Buffer{}, fault.ErrOutsideCapture
	case c.removed:
		return Buffer{}, fault.ErrClosed
	case !c.Account.Awake():
		return Buffer{}, fault.ErrAsleep
	case request.Size() > h.info.Total:
		return Buffer{}, pages.DeviceFull
	}
	c.Drain()
	if b := c.serve(request); b.cache != nil {
		return b, nil
	}
	h.sweep(c, !tight)

	job := place.Job{Request: request, Arena: &c.Arena, Grain: c.grain(), Tight: tight}
	if c.Kind == snapshot.Window && c.Size+request.Size() <= pages.PageSize/4 {
		job.Tight = true // a small graph would swap a full page for small ones at its end
	}
	for donor := range h.kin(c) {
		for took := true; took; {
			if b, err := h.place(c, job); !errors.Is(err, place.ErrMustGrow) {
				return b, err
			}
			took, _ = c.absorb(donor, request.Padded(), false) // only waits can fail
		}
	}
	if job.Source = (homeSource{&h.store, c.Account}); c.Kind == snapshot.Window {
		job.Source = c.graph.window.Source()
	}
	b, err := h.place(c, job)
	if errors.Is(err, pages.OverPoolLimit) && c.Kind == snapshot.Mapped {
		job.OwnOnly = true
		return h.place(c, job)
	}
	return b, err
}

func (h *Heap) place(c *cache, job place.Job) (Buffer, error) {
	if c.Kind == snapshot.Plain {
		return h.placePlain(c, job.Request, job.Source != nil)
	}
	ref, err := c.region().Place(job)
	if err != nil {
		return Buffer{}, err
	}
	if ref == 0 {
		panic(fmt.Sprintf("gpumem: no block for %+v after making room in an arena of %d bytes with %+v", job.Request, c.Size, c.Counters))
	}
	return c.buffer(ref.Index()), nil
}

// homeSource gives the home range pages, which pools pay for as they own them.
type homeSource struct {
	*pages.Store
	payer *pages.Account
}

func (s homeSource) Take(sizes []int64) ([]*pages.Page, error) {
	return s.Store.Take(sizes, s.payer)
}

// kin yields the caches whose unfinished memory c may be able to take with no
// wait: the stream's other pools, or the capture's other streams.
func (h *Heap) kin(c *cache) func(yield func(*cache) bool) {
	return func(yield func(*cache) bool) {
		if c.graph != nil {
			for _, other := range c.graph.caches {
				if other != c && other.Kind == c.Kind && !yield(other) {
					return
				}
			}
			return
		}
		for _, a := range h.donors {
			if other := cacheOf(a); other.direct == c.direct && other.canDonateTo(c) && !yield(other) {
				return
			}
		}
	}
}

// canDonateTo reports whether memory can move from one eager cache to another.
func (c *cache) canDonateTo(other *cache) bool {
	return c != other && c.direct != nil && c.Kind == other.Kind && c.pool.account.Awake()
}

// absorb moves about size bytes of donor's holes to c, largest first. Those whose
// work is not already before c's stream are taken only if c may wait for it. The
// caller holds mu and c's lock.
func (c *cache) absorb(donor *cache, size int64, mayWait bool) (took bool, err error) {
	h := c.heap
	donor.Lock()
	defer donor.Unlock()
	donor.Drain()
	grain := max(c.grain(), donor.grain())
	h.holes = donor.Holes(h.holes[:0], grain)
	left := pages.RoundUp(size, grain)
	for _, hole := range slices.Backward(h.holes) {
		if left <= 0 {
			break
		}
		if !c.Whole() {
			hole.Size = min(hole.Size, left)
		}
		if c.Account != donor.Account && c.Account.Admit(hole.Size) != nil {
			continue
		}
		if past := (streams.Fence{Line: donor.Line, Epoch: hole.Stamp}); !past.Precedes(c.Line) {
			if !mayWait || past.Collective() {
				continue
			}
			if err := past.Order(c.Line); errors.Is(err, fault.ErrCapturing) {
				continue
			} else if err != nil {
				return took, err
			}
		}
		donor.Cut(hole)
		class := blocks.Large
		if c.Whole() {
			class = plainClass(hole.Size, size)
		}
		c.Adopt(hole.Span, class, c.Line.Epoch.Load())
		c.List()
		left, took = left-hole.Size, true
	}
	return took, nil
}
