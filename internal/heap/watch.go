package heap

import (
	"fmt"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/history"
	"github.com/gpumem/gpumem/snapshot"
)

// MaxHistory bounds the events that a history keeps.
const MaxHistory = 1 << 28

// ResetPeaks makes each peak the current value.
func (h *Heap) ResetPeaks() {
	h.Inspect(func(st *State) {
		st.store.ResetPeaks()
		st.graphPools.ResetPeak()
		st.past.PeakLive, st.peakRequest = 0, Request{}
		for _, p := range st.pools {
			p.account.ResetPeak()
			p.past.PeakLive = 0
			p.EachCache((*Cache).ResetPeak)
		}
	})
}

// SetHistory starts a new history that keeps the given number of events. 0 turns it off.
func (h *Heap) SetHistory(events int) error {
	if events < 0 || events > MaxHistory {
		return fmt.Errorf("%w: a history of %d events is not between 0 and %d", fault.ErrInvalid, events, MaxHistory)
	}
	return h.Exclusive(func(st *State) error {
		st.RestartHistory(events)
		return nil
	})
}

// RestartHistory is SetHistory for a valid length.
func (st *State) RestartHistory(events int) {
	st.log.Stop()
	st.log = nil
	if events > 0 {
		st.log = history.Start(events)
	}
	st.rewire()
}

// SetStacks makes one in every so many allocations record its call stack. 0 turns that off.
func (st *State) SetStacks(every int) {
	st.stackEvery, st.sparsestStacks = every, max(st.sparsestStacks, every)
	st.rewire()
}

// rewire gives every cache the current history, stack rate and budget meter, at one instant.
func (st *State) rewire() {
	st.index.together(func() {
		for _, c := range st.index.caches {
			st.watch(c)
		}
		st.heap.Events.Attach(st.log)
	})
}

func (st *State) watch(c *Cache) {
	if c.Pool.Kind == snapshot.EagerPool && c.Role != Elastic { // a graph pool needs its free memory too, so it is metered by all that it owns
		c.SetMeter(st.eagerPools.Meter())
	}
	c.Watch(st.log, st.stackEvery)
}
