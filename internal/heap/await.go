package heap

import (
	"cmp"
	"context"
	"math"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// Await drops the heap's lock until all of some work has finished. Anything may change
// meanwhile, so it also fails if the heap has closed or failed by then.
func (st *State) Await(ctx context.Context, work ...timeline.Fence) (err error) {
	st.Unlocked(func() { err = timeline.Fences(work).Wait(ctx) })
	return cmp.Or(err, st.heap.Err())
}

// pause drops the heap's lock and waits until more memory may be available. If work has
// fences, it waits for the first of them to pass. Otherwise it waits for another call of
// [State.progress], for no longer than most unless that is 0. It returns an error if the
// demand's context ends.
func (st *State) pause(d Demand, work timeline.Fences, most time.Duration) (err error) {
	var timeout <-chan time.Time
	if most > 0 {
		timeout = time.After(most)
	}
	progressed := st.progressed
	st.Unlocked(func() {
		if len(work) > 0 {
			err = work.WaitAny(d.Context)
			return
		}
		select {
		case <-progressed:
		case <-timeout:
		case <-d.Context.Done():
			err = context.Cause(d.Context)
		}
	})
	return err
}

// progress wakes the paused demands. It is called when a claim ends or a cuMemFree returns.
func (st *State) progress() {
	close(st.progressed)
	st.progressed = make(chan struct{})
}

// A claim is freed memory that a request is waiting for on the host. The memory moves to
// caches of the claim's own. Otherwise the streams that freed it could reuse it meanwhile, and
// the wait would be in vain.
type claim struct {
	caches []*Cache
}

// awaitFreed waits on the host until the work on some freed memory has finished, and reports
// whether there was any to wait for. A graph or a plain segment can get other caches' busy
// pages only this way, since pages cannot be unmapped under running work. It ignores the work
// for which beyond is true: see [horizon].
func (st *State) awaitFreed(d Demand, need int64, only *Pool, beyond func(timeline.Fence) bool) (waited bool, err error) {
	var offers timeline.Offers
	earliest, bytesOn := map[*timeline.Timeline]uint64{}, map[*timeline.Timeline]int64{}
	givers := slices.DeleteFunc(slices.Clone(st.listed), func(c *Cache) bool {
		return c.KeepsIdle() || c.Account.Suspended() || only != nil && c.Pool != only
	})
	offer := func(bytes int64, work timeline.Fences) {
		if slices.ContainsFunc(work, func(f timeline.Fence) bool { return beyond(f) || !f.NeedsWholeDevice() && f.Seal() != nil }) {
			return
		}
		offers.Add(bytes, work...)
		for _, f := range work {
			earliest[f.Line] = min(f.Epoch, cmp.Or(earliest[f.Line], math.MaxUint64))
			bytesOn[f.Line] += bytes
		}
	}
	for _, c := range givers {
		c.Exclusive(func() { st.eachBusy(c, offer) })
	}
	if c := d.Cache; c != nil && c.InGraph() { // a graph's cache gives nothing away, but can reuse its own blocks
		c.Exclusive(func() {
			c.EachPending(func(bytes int64, others timeline.Fences, _ timeline.Fence) {
				var work timeline.Fences
				work.Merge(others)
				if !slices.ContainsFunc(work, func(f timeline.Fence) bool { return f.Line.IsLane() || f.Collective() }) {
					offer(bytes, work)
				}
			})
		})
	}
	if len(earliest) == 0 {
		return false, nil
	}
	var fences timeline.Fences
	for line, epoch := range earliest {
		fences = append(fences, timeline.Fence{Line: line, Epoch: epoch})
	}
	fences.Sort()
	// Prefer to wait for single streams, since the whole device finishes no sooner than any of them.
	if narrow := slices.DeleteFunc(slices.Clone(fences), timeline.Fence.NeedsWholeDevice); len(narrow) > 0 {
		fences = narrow
	} else {
		fences = fences[:1]
		st.external.retries.Change(1)
		_ = fences[0].Insist() // if this records no event, the wait also stalls other threads' launches
	}
	slices.SortStableFunc(fences, func(x, y timeline.Fence) int { return cmp.Compare(bytesOn[y.Line], bytesOn[x.Line]) })
	claim := st.claim(givers, d.Size, offers.Choose(need))
	defer st.endClaim(claim)
	return true, st.pause(d, fences, 0)
}

// claim sets aside up to about size bytes of the givers' holes, taking only holes that wait
// for the chosen streams.
func (st *State) claim(givers []*Cache, size int64, chosen map[timeline.OfferKey]bool) *claim {
	cl := &claim{}
	st.claims = append(st.claims, cl)
	for _, donor := range givers {
		if donor.phase != Eager || donor.Role == Lent || !donor.Account.Awake() { // no other stream can use their memory
			continue
		}
		var holes []arena.Hole
		donor.Exclusive(func() {
			for hole := range st.holesByAge(donor) {
				if key, _ := timeline.KeyOf(donor.After(hole)); size > 0 && chosen[key] && !donor.After(hole).Collective() {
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
		c := st.addCache(donor.Pool, donor.Role, donor.backing, donor.Line())
		c.Exclusive(func() {
			c.phase = Claimed
			for _, hole := range holes {
				c.Adopt(hole.Span, hole.Class, hole.Stamp)
			}
		})
		cl.caches = append(cl.caches, c)
	}
	return cl
}

// endClaim makes a claim's memory available to every request. It does nothing if the claim has
// ended already.
func (st *State) endClaim(cl *claim) {
	if i := slices.Index(st.claims, cl); i >= 0 {
		st.claims = slices.Delete(st.claims, i, i+1)
		for _, c := range cl.caches {
			if c.phase == Claimed {
				st.Retire(c, nil)
			}
		}
		st.progress()
	}
}

// awaitClaim waits for an earlier request's claim to end, so that the earlier request goes
// first, and reports whether there was such a claim. The streams that it waits for may be
// stuck, so after State.patience awaitClaim ends the claim itself.
func (st *State) awaitClaim(d Demand) (waited bool, err error) {
	i := slices.IndexFunc(st.claims, func(cl *claim) bool { return len(cl.caches) > 0 })
	if i < 0 {
		return false, nil
	}
	cl := st.claims[i]
	for end := time.Now().Add(st.patience); err == nil && slices.Contains(st.claims, cl) && time.Until(end) > 0; {
		err = st.pause(d, nil, max(time.Until(end), 1))
	}
	if err == nil {
		st.endClaim(cl)
	}
	return true, err
}
