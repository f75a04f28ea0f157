package heap

import (
	"iter"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/snapshot"
)

// This file has what package sleep does with pools and pages.

// Asleep reports whether the whole allocator sleeps, or is on its way to or from sleep. The default pool sleeps only then.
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

// SetSleepState says how far some pools are in going to sleep or in waking. The memory that was
// reserved ahead for a pool goes when it has fallen asleep, and comes back with it.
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

// KeepsPages reports whether the pool sleeps, and some of its pages had to stay. The caller holds the heap's lock.
func (p *Pool) KeepsPages() bool { return p.keepsPages && p.account.Suspended() }

// resident returns the bytes of a sleeping pool that still have memory. They share a page with a buffer
// of which another process may have an import, or with a pool that could not sleep.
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

// Suspend releases the memory of unmapped pages, which keep their places.
func (st *State) Suspend(all []*pages.Page) {
	for _, page := range all {
		st.store.Suspend(page)
	}
}

// ReleaseSpare gives the driver the idle memory that has no place to come back to at a wake. It drops the heap's lock.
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

// HasRoom reports whether a pool could have so many more bytes, with no wait.
func (st *State) HasRoom(p *Pool, size int64) bool {
	room, err := unowned(st, &p.account)
	return err == nil && size <= room
}

// PayerFor returns the pool whose limits apply when some pools wake together. The second limit
// must not apply if one of them is outside it.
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

// Resume gives memory to all of some suspended pages, and calls fill, which must suspend them again if it fails.
// Pages that had spilled to the host come back on the device, if it has room for all of them.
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
