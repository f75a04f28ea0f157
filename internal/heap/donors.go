package heap

// This file decides who gives memory to whom. A cache that has had a free is a
// donor, and its idle memory can reach a request in four ways, cheapest first:
//
//	sweep        its work has finished, so it goes back to the backing for anyone
//	neighbours   the requester's stream runs after that work anyway
//	Borrow       the requester's stream is made to wait for that work, on the device
//	AwaitFreed   the host waits for that work, and then a sweep takes it
//
// Every miss uses the first two. The last two are for when memory is short, and wait
// for as few streams as will do, since any stream may be stuck.

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"math"
	"slices"
	"time"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/internal/arena"
	"github.com/gpumem/gpumem/internal/blocks"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/internal/place"
	"github.com/gpumem/gpumem/internal/streams"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

type donors struct {
	// listed are the caches that may have something to give, and families the same by
	// who could take it with no wait. A miss looks at these only, so its cost does not
	// grow with the number of pools.
	listed   []*Cache
	families map[family][]*Cache
	claims   []*claim
	poller   streams.Poller // of the latest sweep

	// These are reused from sweep to sweep.
	fresh        []*arena.Arena
	holes, parts []arena.Hole
	spans        []segments.Span
}

// A family is caches with one backing that serve one stream, or one capture.
type family struct {
	backing Backing
	line    *streams.Timeline
	graph   snapshot.GraphID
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
	spared        bool // the last sweep left it alone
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

// Sweep returns to the backings the idle memory whose work has finished. It leaves busy
// caches their slack, and looks at only a few of them.
func (st *State) Sweep() { st.sweep(nil, false) }

// SweepAll is Sweep that looks at every donor, and leaves no slack.
func (st *State) SweepAll() { st.sweep(nil, true) }

// sweep passes over one cache, whose lock the caller may hold.
func (st *State) sweep(except *Cache, all bool) {
	clear(st.poller)
	visit := func(c *Cache) (fruitful, stays bool) {
		if c == except {
			return false, true
		}
		c.Exclusive(func() {
			before := c.Size
			stays = !st.collect(c, all)
			fruitful = c.Size < before
			if !stays {
				c.Unlist()
			}
		})
		if !stays {
			st.leaveFamily(c)
		}
		return fruitful, stays
	}
	st.listed = arena.Rotate(st.listed, arena.PatienceFor(all), visit)
	st.fresh = st.Arenas.Donors(st.fresh[:0])
	for _, a := range st.fresh {
		c := CacheOf(a)
		st.families[c.family] = append(st.families[c.family], c)
		if _, stays := visit(c); stays {
			st.listed = append(st.listed, c)
		}
	}
	clear(st.fresh)
}

func (st *State) leaveFamily(c *Cache) {
	key := c.family
	if rest := slices.DeleteFunc(st.families[key], func(other *Cache) bool { return other == c }); len(rest) > 0 {
		st.families[key] = rest
	} else {
		delete(st.families, key)
	}
}

// collect takes the cache's finished holes, and reports whether it can leave the list
// until its next free. The caller holds its lock.
func (st *State) collect(c *Cache, all bool) (spent bool) {
	c.slack.spared = c.phase == eager && !all && !c.Line.Retired() && c.slack.spares(c)
	// Nobody else can use a lent window's pages unless they are unmapped, which only a
	// shortage is worth. It stays listed, since closing a graph can leave it more to give.
	lentWindow := c.Lent && c.SharesPages && c.phase == eager
	switch {
	case c.phase == capturing || lentWindow && !all:
		return false
	case c.InGraph() || c.phase == claimed || c.phase == removed:
		return true
	case c.Account.InTransition() && !c.Whole:
		return false
	case c.slack.spared || slices.ContainsFunc(c.busyUntil, st.poller.Busy) || !all && st.poller.Busy(c.nextLook):
		return false
	}
	c.DrainUpTo(arena.PatienceFor(all), false)
	st.holes = c.Holes(st.holes[:0], c.Grain)
	latest := streams.Fence{Line: c.Line}
	for _, hole := range st.holes {
		latest.Epoch = max(latest.Epoch, hole.Stamp)
	}
	busy := st.poller.Busy(latest)
	st.spans = st.spans[:0]
	oldest, left := latest, 0
	for hole := range st.byAge(c, st.holes) {
		if c.After(hole).Passed() {
			c.Cut(hole)
			st.spans = append(st.spans, hole.Span)
		} else {
			oldest.Epoch, left = min(oldest.Epoch, hole.Stamp), left+1
		}
	}
	const many = 128
	c.nextLook = streams.Fence{}
	if left > many && !c.HasPending() {
		c.nextLook = oldest
	}
	c.backing.Release(st, c, st.spans)
	if c.phase == retired && c.Size == 0 {
		st.remove(c)
	}
	if len(st.spans) > 0 && !all && c.slack.quietSweeps == 0 {
		c.slack.gaveWhileBusy = true
	}
	// Later sweeps must see whether a cache that gave while busy falls quiet.
	return !lentWindow && !busy && !c.HasPending() && !c.isLeaving() && (c.phase != eager || !c.slack.gaveWhileBusy)
}

// byAge yields holes of c, with those that look busy split into their older and newer parts.
func (st *State) byAge(c *Cache, holes []arena.Hole) iter.Seq[arena.Hole] {
	return func(yield func(arena.Hole) bool) {
		for _, hole := range holes {
			if c.After(hole).Passed() {
				st.parts = append(st.parts[:0], hole)
			} else {
				st.parts = c.AppendByAge(st.parts[:0], hole)
			}
			for _, part := range st.parts {
				if !yield(part) {
					return
				}
			}
		}
	}
}

// HolesByAge is byAge for all of c's holes. The caller holds c's lock, and lists no other
// holes meanwhile.
func (st *State) HolesByAge(c *Cache) iter.Seq[arena.Hole] {
	st.holes = c.Holes(st.holes[:0], c.Grain)
	return st.byAge(c, st.holes)
}

// givesTo reports whether other could take over c's holes as they are.
func (c *Cache) givesTo(other *Cache) bool {
	return c != other && c.backing == other.backing && c.Graph == other.Graph && c.phase != claimed && !c.Pool.Ordered && c.Account.Awake()
}

// neighbours yields the donors whose unfinished memory c may be able to take with no
// wait: its own family, and those of the streams that its stream has waited for.
// Unless asked for all, it keeps to the latest few of each family.
func (st *State) neighbours(c *Cache, all bool) iter.Seq[*Cache] {
	latest := func(key family) []*Cache {
		members := st.families[key]
		return members[max(0, len(members)-arena.PatienceFor(all)):]
	}
	return func(yield func(*Cache) bool) {
		for _, donor := range latest(c.family) {
			if donor.givesTo(c) && !yield(donor) {
				return
			}
		}
		for _, f := range c.Line.Followed() {
			for _, donor := range latest(family{backing: c.backing, line: f.Line}) {
				if donor.givesTo(c) && !donor.slack.spared && !yield(donor) {
					return
				}
			}
		}
	}
}

// takeHoles moves about size bytes of donor's holes to c, largest first. It takes those
// that c's stream may use at once, or that wait lets it use. The caller holds c's lock.
func (st *State) takeHoles(c, donor *Cache, size int64, wait func(streams.Fence) bool) (took int64) {
	donor.Exclusive(func() {
		donor.Drain()
		grain := max(c.Grain, donor.Grain)
		st.holes = donor.Holes(st.holes[:0], grain)
		slices.Reverse(st.holes)
		wanted := pages.RoundUp(size, grain)
		for hole := range st.byAge(donor, st.holes) {
			class := blocks.Large
			if c.Whole {
				class = place.PlainClass(hole.Size, size)
			} else if hole.Span = donor.Portion(hole.Span, wanted-took, &c.Arena); hole.Size == 0 {
				continue
			}
			if hole.Size < size && c.Whole || c.Account != donor.Account && c.Account.Admit(hole.Size) != nil {
				continue
			}
			if past := donor.After(hole); !past.Precedes(c.Line) && (wait == nil || !wait(past)) {
				continue
			}
			donor.Cut(hole)
			c.Adopt(hole.Span, class, c.Line.Epoch.Load())
			c.List()
			if took += hole.Size; took >= wanted {
				return
			}
		}
	})
	return took
}

// EachBusy calls f for each piece of c's freed memory that unfinished work keeps from
// leaving it, with the fences of that work. It leaves out what waits for a collective,
// since that may be waiting for us on another rank. The caller holds c's lock.
func (st *State) EachBusy(c *Cache, f func(bytes int64, work streams.Fences)) {
	var work streams.Fences
	report := func(bytes int64, others streams.Fences, own streams.Fence) {
		work = work[:0]
		work.Merge(others)
		work.Merge(c.busyUntil)
		work.Add(own)
		if bytes > 0 && len(work) > 0 && !slices.ContainsFunc(work, streams.Fence.Collective) {
			f(bytes, work)
		}
	}
	if sparse, ok := c.backing.(Sparse); ok {
		report = sparseReport(c, sparse, report)
	}
	for hole := range st.HolesByAge(c) {
		report(hole.Size, nil, c.After(hole))
	}
	c.EachPending(report)
}

// Borrow gives the borrower about need bytes of freed memory whose work is unfinished,
// and has the device order the two uses.
func (st *State) Borrow(d Demand, need int64, only *Pool) (took bool, err error) {
	c := d.Cache
	// The lease may have ended while the heap's lock was dropped, and must not end now:
	// a wait on a released stream is in no epoch, and could break another holder's capture.
	err = d.Borrower.state.While(d.Borrower.lease, func() (err error) {
		if !c.Line.Frozen() {
			c.Exclusive(func() {
				if err = c.serves(); err == nil { // a sweep may have removed it since the last try
					took, err = st.borrowFor(c, d.Size, need, only)
				}
			})
		}
		return err
	})
	return took, err
}

func (st *State) borrowFor(c *Cache, size, need int64, only *Pool) (took bool, err error) {
	var offers streams.Offers
	var lenders []*Cache
	// A stream that other code is capturing cannot be sealed, and so not waited for. A wait
	// for a lane would pull the borrower into that capture.
	usable := func(f streams.Fence) bool {
		return f.Passed() || !f.Line.IsLane() && !f.Collective() && f.Seal() == nil
	}
	allUsable := func(work streams.Fences) bool {
		return !slices.ContainsFunc(work, func(f streams.Fence) bool { return !usable(f) })
	}
	c.EachPending(func(bytes int64, others streams.Fences, _ streams.Fence) {
		if allUsable(others) {
			offers.Add(bytes, others...)
		}
	})
	for _, donor := range st.listed {
		if !donor.givesTo(c) || only != nil && donor.Pool != only {
			continue
		}
		lenders = append(lenders, donor)
		donor.Exclusive(func() {
			for hole := range st.HolesByAge(donor) {
				if (!c.Whole || hole.Size >= size) && usable(donor.After(hole)) {
					offers.Add(hole.Size, donor.After(hole))
				}
			}
		})
	}
	chosen := offers.Choose(need)
	isChosen := func(work ...streams.Fence) bool {
		key, _ := streams.KeyOf(work...)
		return chosen[key] && allUsable(work)
	}
	got, err := c.Hasten(size, func(work streams.Fences) bool { return isChosen(work...) })
	for _, donor := range lenders {
		if got < size && err == nil {
			got += st.takeHoles(c, donor, size, func(past streams.Fence) bool {
				if err != nil || !isChosen(past) {
					return false
				}
				err = past.Order(c.Line)
				return err == nil
			})
		}
	}
	if errors.Is(err, fault.ErrCapturing) {
		err = nil
	}
	return got > 0, err
}

// A claim is memory that a request is waiting for on the host. It is kept in caches of
// its own, or the streams that freed it could use it again, and the wait would be in vain.
type claim struct {
	caches []*Cache
	ended  chan struct{}
}

// AwaitFreed waits on the host until some more freed memory can move, and reports whether
// there was any to wait for. It is how pages get to a graph or a plain segment, since they
// cannot be unmapped under running work. It ignores work that is beyond the horizon.
func (st *State) AwaitFreed(d Demand, need int64, only *Pool, beyond func(streams.Fence) bool) (waited bool, err error) {
	var offers streams.Offers
	earliest, bytesOn := map[*streams.Timeline]uint64{}, map[*streams.Timeline]int64{}
	givers := slices.DeleteFunc(slices.Clone(st.listed), func(c *Cache) bool {
		return c.InGraph() || c.Account.Suspended() || only != nil && c.Pool != only
	})
	offer := func(bytes int64, work streams.Fences) {
		if slices.ContainsFunc(work, func(f streams.Fence) bool { return beyond(f) || f.Seal() != nil }) {
			return
		}
		offers.Add(bytes, work...)
		for _, f := range work {
			earliest[f.Line] = min(f.Epoch, cmp.Or(earliest[f.Line], math.MaxUint64))
			bytesOn[f.Line] += bytes
		}
	}
	for _, c := range givers {
		c.Exclusive(func() { st.EachBusy(c, offer) })
	}
	if c := d.Cache; c != nil && c.InGraph() { // it gives nothing away, but can reuse its own blocks
		c.Exclusive(func() {
			c.EachPending(func(bytes int64, others streams.Fences, _ streams.Fence) {
				var work streams.Fences
				work.Merge(others)
				if !slices.ContainsFunc(work, func(f streams.Fence) bool { return f.Line.IsLane() || f.Collective() }) {
					offer(bytes, work)
				}
			})
		})
	}
	if len(earliest) == 0 {
		return false, nil
	}
	var fences streams.Fences
	for line, epoch := range earliest {
		fences = append(fences, streams.Fence{Line: line, Epoch: epoch})
	}
	fences.Sort()
	slices.SortStableFunc(fences, func(x, y streams.Fence) int { return cmp.Compare(bytesOn[y.Line], bytesOn[x.Line]) })
	claim := st.claim(givers, d.Size, offers.Choose(need))
	defer st.endClaim(claim)
	st.Unlocked(func() { err = fences.WaitAny(d.Context) })
	return true, err
}

// claim sets aside up to about size bytes of the givers' holes that wait for chosen streams.
func (st *State) claim(givers []*Cache, size int64, chosen map[streams.OfferKey]bool) *claim {
	cl := &claim{ended: make(chan struct{})}
	st.claims = append(st.claims, cl)
	for _, donor := range givers {
		if donor.phase != eager || donor.Lent || !donor.Account.Awake() { // no other stream can use those
			continue
		}
		var holes []arena.Hole
		donor.Exclusive(func() {
			for hole := range st.HolesByAge(donor) {
				if key, _ := streams.KeyOf(donor.After(hole)); size > 0 && chosen[key] && !donor.After(hole).Collective() {
					if !donor.Whole {
						hole.Span = donor.Portion(hole.Span, pages.RoundUp(size, donor.Grain), &donor.Arena)
					}
					donor.Cut(hole)
					holes, size = append(holes, hole), size-hole.Size
				}
			}
		})
		if len(holes) == 0 {
			continue
		}
		c := st.addCache(donor.Pool, donor.backing, donor.Line, func(*State, *Cache) {})
		c.Exclusive(func() {
			c.phase = claimed
			for _, hole := range holes {
				c.Adopt(hole.Span, hole.Class, hole.Stamp)
			}
		})
		cl.caches = append(cl.caches, c)
	}
	return cl
}

// endClaim makes a claim's memory anyone's, unless that has been done.
func (st *State) endClaim(cl *claim) {
	if i := slices.Index(st.claims, cl); i >= 0 {
		st.claims = slices.Delete(st.claims, i, i+1)
		for _, c := range cl.caches {
			if c.phase == claimed {
				st.Retire(c, nil)
			}
		}
		close(cl.ended)
	}
}

// AwaitClaim lets a request that began to wait earlier go first, and reports whether there
// was one. That request's streams may be stuck, so in the end it loses its claim.
func (st *State) AwaitClaim(ctx context.Context) (waited bool, err error) {
	const patience = time.Second
	i := slices.IndexFunc(st.claims, func(cl *claim) bool { return len(cl.caches) > 0 })
	if i < 0 {
		return false, nil
	}
	cl := st.claims[i]
	st.Unlocked(func() {
		select {
		case <-cl.ended:
		case <-time.After(patience):
		case <-ctx.Done():
			err = context.Cause(ctx)
		}
	})
	if err == nil {
		st.endClaim(cl)
	}
	return true, err
}
