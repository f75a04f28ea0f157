package heap

// This file decides who gives memory to whom. A cache that has had a free is a
// donor, and its idle memory can reach a request in four ways, cheapest first:
//
//	sweep        its work has finished, so it goes back to the backing for anyone
//	neighbours   the requester's stream runs after that work anyway
//	borrow       the requester's stream is made to wait for that work, on the device
//	awaitFreed   the host waits for that work, and then a sweep takes it
//
// Every miss uses the first two. The last two are for when memory is short.

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"slices"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/internal/arena"
	"github.com/gpumem/gpumem/internal/blocks"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/internal/streams"
	"github.com/gpumem/gpumem/segments"
)

type donors struct {
	// listed are the caches that may have something to give. A miss looks at these
	// only, so its cost does not grow with the number of pools.
	listed []*arena.Arena
	// blocked are retired caches that can give nothing before some of blockers has
	// passed. They are off the list, so that sweeps do not slow down as they pile up.
	blocked  []*Cache
	blockers streams.Blockers
	// unfinished is what the latest sweep found busy, so that it asks only once.
	unfinished streams.Blockers

	// These are reused from sweep to sweep.
	holes []arena.Hole
	spans []segments.Span
}

// A slackPolicy decides how much idle memory a sweep leaves a cache. Streams that
// take turns should share their idle memory. Streams that run together should not,
// or each one's miss would cause the next, and they would never settle.
type slackPolicy struct {
	missing atomic.Int32 // its misses in progress; the heap's lock guards the rest

	seenCalls   int64 // Allocs plus Frees at the last sweep
	quietSweeps int   // sweeps since that last changed
	// gaveWhileBusy means that it gave memory up and has not been quiet since. Each
	// miss then earns it more slack.
	gaveWhileBusy bool
	earned        int64
}

func (p *slackPolicy) missed() {
	if p.gaveWhileBusy {
		p.earned += pages.UnitSize
	}
}

// spares is called at each sweep. It reports whether the cache is in use, and has no
// more idle memory than its live bytes are likely to swing by.
func (p *slackPolicy) spares(c *Cache) bool {
	const patience, leastSlack = 8, 4 * pages.UnitSize
	p.quietSweeps++
	if calls := c.Allocs + c.Frees; calls != p.seenCalls || p.missing.Load() > 0 {
		p.seenCalls, p.quietSweeps = calls, 0
	}
	if p.quietSweeps >= patience {
		p.gaveWhileBusy, p.earned = false, 0
		return false
	}
	return c.Size-c.Live <= max(c.Live/4, leastSlack)+p.earned
}

// Sweep returns to the backings the idle memory whose work has finished, but leaves
// busy caches their slack.
func (st *State) Sweep() { st.sweep(nil, true) }

// SweepAll is Sweep with no slack for anyone.
func (st *State) SweepAll() { st.sweep(nil, false) }

// sweep passes over one cache, whose lock the caller may hold.
func (st *State) sweep(except *Cache, leaveSlack bool) {
	st.unfinished = st.unfinished[:0]
	if slices.ContainsFunc(st.blockers, streams.Fence.Finished) {
		for _, c := range st.blocked {
			c.Exclusive(c.List)
		}
		st.blocked, st.blockers = nil, nil
	}
	st.listed = slices.DeleteFunc(st.Arenas.Donors(st.listed), func(a *arena.Arena) (spent bool) {
		if c := CacheOf(a); c != except {
			c.Exclusive(func() {
				if spent = st.collect(c, leaveSlack); spent {
					c.Unlist()
				}
			})
		}
		return spent
	})
}

// busy reports whether a fence has yet to pass. It asks the driver about a busy
// stream only once in a sweep.
func (st *State) busy(f streams.Fence) bool { return st.unfinished.Block(f, streams.Fence.Finished) }

func (st *State) setAside(c *Cache, until streams.Fence) {
	st.blocked = append(st.blocked, c)
	st.blockers.Add(until)
}

// collect takes the cache's finished holes, and reports whether it can leave the list
// until its next free. The caller holds its lock.
func (st *State) collect(c *Cache, leaveSlack bool) (spent bool) {
	switch {
	case c.phase == capturing:
		return false
	case c.InGraph() || c.phase == removed:
		return true
	case c.Account.InTransition():
		return false
	case c.phase == eager && leaveSlack && c.slack.spares(c):
		return false
	}
	if i := slices.IndexFunc(c.busyUntil, st.busy); i >= 0 {
		st.setAside(c, c.busyUntil[i])
		return true
	}
	c.Drain()
	st.holes = c.Holes(st.holes[:0], c.Grain)
	latest := streams.Fence{Line: c.Line}
	for _, hole := range st.holes {
		latest.Epoch = max(latest.Epoch, hole.Stamp)
	}
	switch busy := st.busy(latest); {
	case c.HasPending():
	case !busy:
		spent = true
	case c.Graph != 0:
		st.setAside(c, latest)
		spent = true
	}
	st.spans = st.spans[:0]
	for _, hole := range st.holes {
		if (streams.Fence{Line: c.Line, Epoch: hole.Stamp}).Passed() {
			c.Cut(hole)
			st.spans = append(st.spans, hole.Span)
		}
	}
	c.backing.Release(st, c, st.spans)
	if c.phase == retired {
		if c.Size == 0 {
			st.remove(c)
		}
		return spent
	}
	if len(st.spans) > 0 && leaveSlack && c.slack.quietSweeps == 0 {
		c.slack.gaveWhileBusy = true
	}
	return spent && !c.slack.gaveWhileBusy // later sweeps must see whether it falls quiet
}

// donorsTo yields the listed caches whose holes c could take over as they are.
func (st *State) donorsTo(c *Cache) iter.Seq[*Cache] {
	return func(yield func(*Cache) bool) {
		for _, a := range st.listed {
			donor := CacheOf(a)
			if donor != c && donor.backing == c.backing && donor.Graph == c.Graph && donor.Account.Awake() && !donor.Pool.Ordered && !yield(donor) {
				return
			}
		}
	}
}

// neighbours yields the donors whose unfinished memory c may be able to take with no
// wait: the stream's other pools, or the capture's other streams.
func (st *State) neighbours(c *Cache) iter.Seq[*Cache] {
	return func(yield func(*Cache) bool) {
		for donor := range st.donorsTo(c) {
			if (donor.Line == c.Line || c.phase == capturing) && !yield(donor) {
				return
			}
		}
	}
}

// takeHoles moves about size bytes of donor's holes to c, largest first. Those whose
// work is not already before c's stream are taken only if c may wait for it. The
// caller holds c's lock.
func (st *State) takeHoles(c, donor *Cache, size int64, mayWait bool) (took bool, err error) {
	donor.Exclusive(func() {
		donor.Drain()
		grain := max(c.Grain, donor.Grain)
		st.holes = donor.Holes(st.holes[:0], grain)
		left := pages.RoundUp(size, grain)
		for _, hole := range slices.Backward(st.holes) {
			if left <= 0 {
				break
			}
			class := blocks.Large
			if c.Whole {
				class = plainClass(hole.Size, size)
			} else if hole.Span = partFor(c, donor, hole.Span, left); hole.Size == 0 {
				continue
			}
			if c.Account != donor.Account && c.Account.Admit(hole.Size) != nil {
				continue
			}
			if past := (streams.Fence{Line: donor.Line, Epoch: hole.Stamp}); !past.Precedes(c.Line) {
				if !mayWait || past.Collective() {
					continue
				}
				if err = past.Order(c.Line); errors.Is(err, fault.ErrCapturing) {
					err = nil
					continue
				} else if err != nil {
					return
				}
			}
			donor.Cut(hole)
			c.Adopt(hole.Span, class, c.Line.Epoch.Load())
			c.List()
			left, took = left-hole.Size, true
		}
	})
	return took, err
}

// partFor returns the start of a donor's hole, with about size bytes, in a shape that c
// can take and the donor can give. It is empty if there is none.
func partFor(c, donor *Cache, hole segments.Span, size int64) segments.Span {
	r := cmp.Or(c.OwnsPagesOf, donor.OwnsPagesOf)
	if r != nil {
		hole = r.InnerSpan(hole)
	}
	hole.Size = min(hole.Size, size)
	if r != nil && hole.Size > 0 {
		hole = r.Span(r.Outer(r.Run(hole)))
	}
	return hole
}

// borrow gives the borrower freed memory whose work is unfinished, and has the
// device order the two uses.
func (st *State) borrow(d Demand, only *Pool) (took bool, err error) {
	c := d.borrower
	// The lease may have ended while the heap's lock was dropped, and must not end now:
	// a wait on a released stream is in no epoch, and could break another holder's capture.
	err = d.lease.state.While(d.lease.lease, func() (err error) {
		if c.Line.Frozen() {
			return nil
		}
		c.Exclusive(func() {
			if took, err = c.Hasten(d.Size); took || err != nil {
				return
			}
			for donor := range st.donorsTo(c) {
				if only == nil || donor.Pool == only {
					if took, err = st.takeHoles(c, donor, d.Size, true); took || err != nil {
						return
					}
				}
			}
		})
		return err
	})
	return took, err
}

// awaitFreed waits on the host for the work that keeps freed memory from moving,
// other than collectives. It is how pages get to a graph or a plain segment,
// since they cannot be unmapped under running work.
func (st *State) awaitFreed(only *Pool) (err error) {
	var fences streams.Fences
	caches := slices.Clone(st.blocked)
	for _, a := range st.listed {
		caches = append(caches, CacheOf(a))
	}
	for _, c := range caches {
		if c.InGraph() || only != nil && c.Pool != only {
			continue
		}
		c.Exclusive(func() {
			fences.Merge(slices.DeleteFunc(append(c.Obstacles(c.Grain), c.busyUntil...), streams.Fence.Collective))
		})
	}
	st.Unlocked(func() {
		for _, f := range fences {
			if waitErr := f.Wait(context.Background()); streams.Sticky(waitErr) {
				err = waitErr
			}
		}
	})
	return err
}
