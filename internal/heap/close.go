package heap

import (
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// Closing has three steps, between which the caller waits for the device and closes
// the allocator's other parts.

// Shut makes every later call fail with cause, unless a call of Do is in progress.
func (st *State) Shut(cause error) error {
	h := st.heap
	// Do counts itself and then looks at closing, so one of the two sees the other.
	h.closing.Store(true)
	if h.inDo.Load() > 0 || slices.ContainsFunc(h.Leases.Fences(), func(f timeline.Fence) bool { return f.Line.InUse() }) {
		h.closing.Store(false)
		return fmt.Errorf("%w: a call of Do has not returned", fault.ErrBusy)
	}
	h.shut(cause)
	h.Device.Alert()
	return nil
}

// admit returns an error unless a call of Do that has counted itself may go on.
func (h *Heap) admit() error {
	if h.closing.Load() { // Shut decides under the lock
		return h.Exclusive(func(*State) error { return nil })
	}
	return h.Device.Failure()
}

// AwaitCallers waits until no call is inside [State.Unlocked].
func (st *State) AwaitCallers() {
	for st.heap.outside > 0 {
		st.heap.returned.Wait()
	}
}

// Empty releases the pages and addresses, and forgets every pool. All work must have
// finished. It returns the releases that may wait for the device, which the caller
// makes without the lock.
func (st *State) Empty() (releases []func() error) {
	for _, p := range st.pools {
		p.EachCache(func(c *Cache) {
			if sparse, ok := c.backing.(Sparse); ok {
				sparse.Close()
			}
		})
	}
	for _, annex := range st.annexes {
		annex.Close()
	}
	st.home.Close()
	st.releaseHome(st.home.Range.Bindings(st.home.Range.Backed))
	st.home.Range.Close()
	for s := range st.index.shared.Index.All() {
		if s.Owner.Arena.Whole {
			st.idlePlain = append(st.idlePlain, s.Span)
		}
	}
	for _, span := range append(st.idlePlain, st.idleManaged...) {
		releases = append(releases, func() error { return st.heap.Device.Driver.MemFree(span.Addr) })
	}
	st.store.Close()
	st.index.Clear()
	clear(st.pools)
	st.idlePlain, st.idleManaged, st.donors = nil, nil, newDonors()
	return releases
}
