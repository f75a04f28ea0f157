package heap

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/fault"
)

// Closing has three steps: Shut, AwaitCallers and Empty. Between them the caller waits for the
// device and closes the allocator's other parts.

// Shut makes every later call fail with cause, unless a capture, a launch or a call of Do is in progress.
func (st *State) Shut(cause error) error {
	h := st.heap
	if err := h.Closed(); err != nil {
		return err
	}
	// A launch or a Do marks itself as in progress and then reads closing, in Admit. Shut does
	// the reverse, so at least one of the two sees the other.
	h.closing.Store(true)
	if err := st.checkIdle(); err != nil {
		h.closing.Store(false)
		return err
	}
	h.shut(cause)
	h.Device.Alert()
	return nil
}

func (st *State) checkIdle() error {
	h := st.heap
	if err := h.Captures.CheckIdle(st); err != nil {
		return err
	}
	inDo := h.inDo.Load() > 0
	for _, f := range h.Device.Fences() {
		if errors.Is(f.Seal(), fault.ErrCapturing) {
			return fmt.Errorf("%w: other code is capturing stream %v", fault.ErrBusy, f.Line.ID)
		}
		inDo = inDo || f.Line.InUse()
	}
	if inDo {
		return fmt.Errorf("%w: a call of Do has not returned", fault.ErrBusy)
	}
	return nil
}

// Admit returns an error if the heap has closed or failed. The caller must first mark its work
// as in progress, so that a later Shut sees it.
func (h *Heap) Admit() error {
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

// Empty releases the pages and addresses, and forgets every pool. All work must have finished.
// It returns the driver calls that may wait for the device, so that the caller can make them
// without the lock.
func (st *State) Empty() (releases []func() error) {
	st.index.each(func(c *Cache) {
		if sparse, ok := c.backing.(Sparse); ok {
			sparse.Close()
		}
	})
	st.spills.stop()
	for _, annex := range st.annexes {
		annex.Close()
	}
	st.home.Close()
	st.releaseHome(st.home.Range.Bindings(st.home.Range.Backed()))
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
