package heap

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/blame"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/mem/place"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// A request for which the device has no room may spill: it gets the device memory that is left, and
// pages in the host's memory for the rest. Host pages are mapped in the home range, in units that only
// a spill can use. When the buffer is freed they stay mapped for the next spill, since making them is
// slow. spill_review.go releases them once they have long been idle.

// ErrWouldSpill is the failure of a request that asked to be told before it spills.
var ErrWouldSpill = fmt.Errorf("%w: the buffer would spill to the host", fault.ErrOutOfMemory)

// SetSpill changes how much host memory buffers may spill to. If the heap has more than that,
// it releases its idle host pages now.
func (h *Heap) SetSpill(bytes int64) error {
	return withAmount(h, "the memory to spill to", bytes, func(st *State) error {
		err := st.store.SetHostLimit(bytes)
		if st.store.HostBytes().Current > st.store.HostLimit() {
			st.sweepHost(nil)
			st.releaseIdleHost()
		}
		return err
	})
}

// Spilled reports whether the buffer is live and any part of it is on the host. The buffer
// must not be empty.
func (b Buffer) Spilled() (is bool) {
	if b.Heap().everSpilled.Load() {
		b.cache.Exclusive(func() { is = b.cache.IsLive(b.ref) && b.cache.SpilledOf(b.Record()) > 0 })
	}
	return is
}

// maySpill reports whether a demand may get host pages. Only an ordinary buffer outside a capture may.
// A pool with its own limit never spills, since that limit bounds its buffers wherever they are. Nor
// does a budget's warm-up, which would then seem to fit when it does not.
func (st *State) maySpill(d Demand) bool {
	c := d.Cache
	return d.Borrower != (Stream{}) && c.backing == Backing(mapped{}) && c.Role == Ordinary && c.Pool.Kind == snapshot.EagerPool &&
		c.Account.Limit() == 0 && st.eagerPools.Meter() == nil
}

// spillAdvice returns a sentence about spill for a demand's error, with a leading space, or ""
// if the demand could never spill.
func (st *State) spillAdvice(d Demand) string {
	switch limit := st.store.HostLimit(); {
	case !st.maySpill(d):
		return ""
	case limit == 0:
		return " To get through a rare peak slowly, allow spill to the host (gpumem.set_spill, or Config.Spill in Go)."
	default:
		return fmt.Sprintf(" Spill did not serve it: it is paused, or needs more host memory than there is, or than the %s allowed.", blame.Mebibytes(limit))
	}
}

// spill serves an allocation that has met a shortage, or returns that shortage. It drops the heap's lock at times.
func (st *State) spill(d Demand, request arena.Request, shortage error) (b Buffer, err error) {
	c := d.Cache
	if request.Spilling == arena.NoSpill || st.store.HostLimit() == 0 || !st.maySpill(d) {
		return b, shortage
	}
	if onDevice, _ := withinReach(st, d, nil); d.Size-max(0, onDevice) > st.store.HostLimit()-st.liveOnHost() {
		return b, shortage
	}
	if request.Spilling == arena.AskBeforeSpill {
		return b, ErrWouldSpill
	}
	if err := st.gather(d); err != nil {
		return b, err
	}
	// Waiting for the host pages that other streams have freed keeps each stream from pinning its own.
	st.sweepHost(c)
	work, elsewhere := st.freedOnHost(c)
	host, onHost := pages.HostSource{Store: &st.store, Shut: elsewhere > worthAWait}, st.store.HostBytes().Current
	job := func(bool) (err error) {
		c.Exclusive(func() {
			if b, err = st.attempt(c, request, true); isShortage(err) && st.maySpill(d) {
				b, err = st.placeSpilled(c, request, host)
			}
		})
		return err
	}
	err = st.try(d, job, true)
	for tries := 0; errors.Is(err, pages.ErrHostFull) && tries < 2; tries++ { // twice, since a pending block that one wait releases may get a new stamp to wait for
		if err = st.awaitForSpill(d, work); err == nil {
			st.sweepHost(c)
			work, elsewhere = st.freedOnHost(c)
			host.Shut = tries == 0 && elsewhere > worthAWait
			err = st.try(d, job, true)
		}
	}
	if err == nil {
		st.noteSpill(b, request)
		return b, nil
	}
	if st.store.HostBytes().Current > onHost {
		st.releaseIdleHost()
	}
	if errors.Is(err, pages.ErrHostFull) || errors.Is(err, pages.ErrNoAddresses) {
		err = shortage
	}
	return Buffer{}, err
}

// worthAWait is a threshold in bytes. If other streams have more freed memory than this, a
// spill waits for their work instead of taking new host memory.
const worthAWait = 16 << 20

// gather makes as much of the device's freed memory as it can available to a demand's cache.
// The steps of relieve leave that memory alone if it cannot serve the whole request, but a
// spill should use all of it. It drops the heap's lock at times.
func (st *State) gather(d Demand) error {
	for waits := 0; ; waits++ {
		if _, err := st.borrow(d, d.Size, nil); err != nil {
			return err
		}
		var work timeline.Fences
		var left int64 // mostly pending blocks, which only their own stream can borrow
		for _, donor := range st.listed {
			if donor != d.Cache && !donor.KeepsIdle() && !donor.Account.Suspended() {
				donor.Exclusive(func() {
					st.eachBusy(donor, func(bytes int64, fences timeline.Fences) {
						work.Merge(fences)
						left += bytes
					})
				})
			}
		}
		if left <= worthAWait || waits == 2 {
			break
		}
		if err := st.awaitForSpill(d, waitable(work)); err != nil {
			return err
		}
		st.sweep(d.Cache, true)
	}
	st.splitIntact(d.Cache)
	st.freeIdlePlain(0, 0)
	return nil
}

// waitable removes from work the fences that must not be waited for: those of collectives, and
// those of streams that other code is capturing.
func waitable(work timeline.Fences) timeline.Fences {
	work.Sort()
	return slices.DeleteFunc(work, func(f timeline.Fence) bool { return f.Collective() || !f.NeedsWholeDevice() && f.Seal() != nil })
}

func (st *State) awaitForSpill(d Demand, work timeline.Fences) error {
	for _, f := range work {
		_ = f.Insist() // if this records no event, a wait for the whole device also stalls other threads' launches
	}
	return st.Await(d.Context, work...)
}

// placeSpilled serves a request with host pages. The caller holds the cache's lock.
func (st *State) placeSpilled(c *Cache, request arena.Request, host pages.Source) (Buffer, error) {
	request.Thorough = true
	job := place.Job{Request: request, Arena: &c.Arena, Tight: true, Source: homeSource{st, c.Account}}
	// While other pools hold memory, the default limit (see SetDefaultLimit) may not let this
	// pool take all the idle pages.
	allowed := c.Account.Room() - st.home.Range.IdleBytes()
	if allowed < 0 {
		st.Evict(st.store.Reserved())
		job.OwnOnly, allowed = true, c.Account.Room()
	}
	underLimit, onDevice, err := st.store.Room(c.Account)
	if err != nil {
		return Buffer{}, err
	}
	var ref arena.Ref
	spare := st.store.Spare(c.Account)
	// The driver may give less than it calls free, and other processes may take the rest meanwhile.
	for _, growth := range [...]int64{onDevice, surelyFree(onDevice), -spare} {
		if ref, err = st.home.Spill(job, min(allowed, min(underLimit, growth)+spare), host); !isShortage(err) {
			break
		}
	}
	if err != nil {
		return Buffer{}, err
	}
	if c.HostSize() > 0 && !slices.Contains(st.spills.caches, c) {
		st.spills.caches = append(st.spills.caches, c)
	}
	return c.Buffer(ref.Index()), nil
}

// eachOnHost calls f under the lock of each cache that has host memory.
func (st *State) eachOnHost(f func(*Cache)) {
	st.spills.caches = slices.DeleteFunc(st.spills.caches, func(c *Cache) (emptied bool) {
		c.Exclusive(func() {
			f(c)
			emptied = c.HostSize() == 0
		})
		return emptied
	})
}

// liveOnHost returns about how much host memory is in use, and would not be freed by waiting.
func (st *State) liveOnHost() (bytes int64) {
	st.eachOnHost(func(c *Cache) {
		if pending, _ := c.Parked(); !c.Account.Suspended() {
			bytes += max(0, c.Spilled()-pending)
		}
	})
	return bytes
}

// sweepHost takes back the free host pages whose work has finished, from every cache but except.
func (st *State) sweepHost(except *Cache) {
	busy := func(f timeline.Fence) bool { return !f.Finished() }
	st.eachOnHost(func(c *Cache) {
		if c == except || c.KeepsIdle() || c.Pool.SleepState().InTransition() || slices.ContainsFunc(c.busyUntil, busy) {
			return
		}
		c.Drain()
		var spans []segments.Span
		for _, hole := range c.HostHoles() {
			if c.Account.Suspended() || !busy(c.After(hole)) {
				c.Cut(hole)
				spans = append(spans, hole.Span)
			}
		}
		c.backing.Release(st, c, spans)
		st.removeIfEmpty(c)
	})
}

// freedOnHost returns the freed host memory in every cache but except, and the work that must
// finish before a sweep can take it.
func (st *State) freedOnHost(except *Cache) (work timeline.Fences, bytes int64) {
	st.eachOnHost(func(c *Cache) {
		if c != except && !c.KeepsIdle() && !c.Account.Suspended() {
			if freed := c.FreedOnHost(&work); freed > 0 {
				work.Merge(c.busyUntil)
				bytes += freed
			}
		}
	})
	return waitable(work), bytes
}

// workOnHost returns the work that must finish before a sweep can take all freed host memory.
func (st *State) workOnHost() timeline.Fences {
	work, _ := st.freedOnHost(nil)
	return work
}

// releaseIdleHost gives the host pages that no cache owns back to the driver.
func (st *State) releaseIdleHost() {
	home := st.home.Range
	st.releaseHome(home.Bindings(home.IdleHost(nil)))
}

// unspill turns spilled segments into ordinary ones after a wake has replaced their host pages
// with device pages.
func (st *State) unspill() {
	st.eachOnHost(func(c *Cache) {
		for _, seg := range c.AppendSegments(nil) {
			if seg.Owner.Class == blocks.Host && !st.home.Range.PageUnder(seg.Addr).OnHost() {
				c.Unspill(seg)
			}
		}
	})
}
