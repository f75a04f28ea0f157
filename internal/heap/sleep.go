package heap

import (
	"iter"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/snapshot"
)

// This file has the operations on pools and pages that package sleep needs.

// Asleep reports whether the whole allocator is asleep, falling asleep or waking. It asks the
// default pool, which sleeps only with the whole allocator.
func (h *Heap) Asleep() bool { return !h.state.defaultPool.Awake() }

// Segments yields all segments in order of address, each with its cache.
func (st *State) Segments() iter.Seq2[*Cache, *arena.Segment] {
	return func(yield func(*Cache, *arena.Segment) bool) {
		for seg := range st.index.shared.Segments() {
			if !yield(st.index.caches[seg.Owner.Arena], seg) {
				return
			}
		}
	}
}

// SetSleepState records how far some pools are in going to sleep or in waking. Memory that Reserve set
// aside for a pool is released once the pool is asleep, and reserved again when it wakes.
func (st *State) SetSleepState(state pages.SleepState, some ...*Pool) {
	for _, p := range some {
		setAside := p.account.Owed()
		p.account.SetSleepState(state)
		p.EachCache((*Cache).List) // sweeps treat each state differently
		if state == pages.Asleep {
			st.store.Trim(st.store.Reserved() - setAside)
			p.keepsPages = st.resident(p) > 0
		}
	}
	st.store.KeepFloors()
}

// KeepsPages reports whether the pool is asleep with some of its pages still on the device.
// The caller holds the heap's lock.
func (p *Pool) KeepsPages() bool { return p.keepsPages && p.account.Suspended() }

// resident returns the bytes of a sleeping pool that are still on the device. They stayed
// because they share a page with an exported buffer, or with a pool that could not sleep.
func (st *State) resident(p *Pool) (bytes int64) {
	p.EachCache(func(c *Cache) {
		for _, seg := range c.AppendSegments(nil) {
			bytes += st.residentIn(c, seg)
		}
	})
	return bytes
}

func (st *State) residentIn(c *Cache, seg *arena.Segment) int64 {
	if c.Kind != snapshot.Mapped {
		return 0
	}
	home := st.home.Range
	return seg.Size - int64(home.Dormant().Count(home.Run(seg.Span)))*pages.UnitSize
}

// Suspend releases the physical memory of pages that have been unmapped. The pages keep their
// addresses for the wake.
func (st *State) Suspend(all []*pages.Page) {
	for _, page := range all {
		st.store.Suspend(page)
	}
}

// ReleaseSpare gives back to the driver the idle memory that a wake would not restore: spare
// pages, host pages and plain segments. It drops the heap's lock.
func (st *State) ReleaseSpare() {
	st.SweepAll()
	st.releaseIdleHost()
	st.freeIdlePlain(0, 0)
	st.store.Trim(0)
}

// ForgetIdle makes the next wake leave out the pages that no buffer needs.
func (st *State) ForgetIdle() {
	st.SweepAll()
	home := st.home.Range
	st.releaseHome(home.Bindings(home.Dormant().Without(home.Owned(), nil)))
}

// HasRoom reports whether a pool could grow by size bytes with no wait.
func (st *State) HasRoom(p *Pool, size int64) bool {
	room, err := unowned(st, &p.account)
	return err == nil && size <= room
}

// PayerFor returns the pool whose limits apply when a group of pools wakes together. If any of
// them is exempt from the default limit (see [Heap.SetDefaultLimit]), that limit must not
// apply to the group.
func (st *State) PayerFor(group []*Pool) *Pool {
	for _, p := range group {
		if !p.account.SharesLimit(&st.defaultPool.account) && p.account.Bytes() > 0 {
			return p
		}
	}
	if len(group) == 1 {
		return group[0]
	}
	return st.defaultPool
}

// Resume gives physical memory to the suspended pages in all, and then calls fill. If fill
// fails, it must suspend the pages again. Pages that had spilled to the host come back on the
// device, if the device has room for all of them.
func (st *State) Resume(payer *Pool, all []*pages.Page, fill func() error) (err error) {
	onDevice, onHost := pages.ByPlace(all)
	if size, moving := pages.SizeOf(all), onHost; len(moving) > 0 && size <= payer.account.Room() && st.HasRoom(payer, size) {
		onDevice, onHost = all, nil
		defer func() {
			if err == nil {
				st.unspill()
			} else { // the next wake may have less room
				pages.KeepOnHost(moving)
			}
		}()
	}
	st.Evict(pages.SizeOf(onDevice) - st.store.Spare(nil))
	if err := st.store.Resume(onDevice, &payer.account); err != nil {
		return err
	}
	if err := st.store.ResumeOnHost(onHost); err != nil {
		st.Suspend(onDevice)
		return err
	}
	return fill()
}

// SetSaved notes how much host memory holds the contents of a pool that has slept.
func (st *State) SetSaved(p *Pool, bytes int64) {
	p.saved = bytes
	st.forgetIfEmpty(p)
}
