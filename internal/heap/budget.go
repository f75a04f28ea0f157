package heap

import (
	"cmp"
	"context"
	"fmt"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/mem/pages"
)

// A budget divides memory between elastic buffers and everything else. The working set is the
// most memory that everything else needs to repeat the warm-up's steps. The part of the
// working set that is not in use now is kept free: Available does not count it, and no elastic
// buffer can take it.

// Budget runs warmUp, and takes the memory that it needed as the working set. It returns the
// memory that is left for elastic buffers, including what they have already.
func (h *Heap) Budget(ctx context.Context, warmUp func() error) (bytes int64, err error) {
	if err := cmp.Or(fault.RequireContext(ctx), fault.Require("the function", warmUp != nil)); err != nil {
		return 0, err
	}
	if err := h.BeginBudget(ctx); err != nil {
		return 0, err
	}
	warmed := false
	defer func() { // also if warmUp panics
		if !warmed {
			h.CancelBudget()
		}
	}()
	if err := warmUp(); err != nil {
		return 0, fmt.Errorf("gpumem: the budget's warm-up: %w", err)
	}
	warmed = true
	return h.EndBudget(ctx)
}

// BeginBudget is the part of Budget before the warm-up. If it succeeds, EndBudget or
// CancelBudget must follow.
func (h *Heap) BeginBudget(ctx context.Context) error {
	return h.Exclusive(func(st *State) error {
		if st.eagerPools.Meter() != nil {
			return fmt.Errorf("%w: another budget is being made", fault.ErrBusy)
		}
		st.eagerPools.StartMeter() // so that no other budget begins while settle drops the lock
		if err := settle(ctx, st); err != nil {
			st.stopMeters()
			return err
		}
		st.eagerPools.StartMeter()
		st.graphPools.StartMeter()
		st.rewire()
		return nil
	})
}

// EndBudget is the part of Budget after the warm-up.
func (h *Heap) EndBudget(ctx context.Context) (bytes int64, err error) {
	h.Inspect(func(st *State) {
		defer st.stopMeters()
		if err = settle(ctx, st); err == nil {
			// Lent work allocates in the graph pools' memory, so the allowance covers all of
			// that memory too.
			need := st.eagerPools.Meter().Need() + st.graphPools.Meter().Need()
			bytes, err = setAside(st, need+allowance(need-st.eagerPools.Bytes()))
		}
	})
	return bytes, err
}

// CancelBudget undoes BeginBudget.
func (h *Heap) CancelBudget() { h.Inspect((*State).stopMeters) }

func (st *State) stopMeters() {
	st.eagerPools.StopMeter()
	st.graphPools.StopMeter()
	st.rewire()
}

// allowance returns the margin to add for the transient bytes that a warm-up allocated and
// freed. Real steps have other sizes or another order, and so waste different amounts at the
// ends of buffers.
func allowance(transient int64) int64 {
	const parts, least = 128, 4 * pages.UnitSize
	if transient == 0 {
		return 0
	}
	return pages.RoundUp(least+transient/parts, pages.UnitSize)
}

// settle waits for every stream's work, and takes the caches' idle memory from them. It drops the heap's lock.
func settle(ctx context.Context, st *State) error {
	h := st.heap
	if err := cmp.Or(h.Err(), context.Cause(ctx)); err != nil {
		return err
	}
	if err := st.Await(ctx, h.AllWork()...); err != nil {
		return err
	}
	st.SweepAll()
	if st.store.Paged { // the working set is set aside as pages, so idle plain segments must make room
		st.freeIdlePlain(0, 0)
	}
	if h.Asleep() {
		return fault.ErrAsleep
	}
	return h.Err()
}

// setAside changes the working set, reserves memory for it, and returns what is left for elastic buffers.
func setAside(st *State, workingSet int64) (left int64, err error) {
	// Release the idle pages first. The warm-up had room to spare, so it got large pages,
	// which would strand memory later.
	promised := min(st.promised, st.store.Reserved())
	st.Evict(st.store.Reserved())
	st.store.Trim(0)
	free, err := unowned(st, nil)
	if err != nil {
		return 0, err
	}
	kept := min(max(0, workingSet-st.workBytes()), free)
	if size := max(kept, promised-st.store.Reserved()); size > 0 && st.store.Paged {
		err := st.growHome(pages.RoundUp(size, pages.UnitSize), pages.UnitSize)
		if isShortage(err) {
			err = fmt.Errorf("%w: set the warm-up's memory aside: %w", fault.ErrOutOfMemory, err)
		}
		if err != nil {
			return 0, err
		}
	}
	st.workingSet = workingSet
	return free - kept + elasticBytes(st), nil
}

// elasticBytes returns the memory of the elastic buffers that are awake.
func elasticBytes(st *State) (bytes int64) {
	st.index.each(func(c *Cache) {
		if c.Role == Elastic && !c.Account.Suspended() {
			bytes += c.Counts().Live
		}
	})
	return bytes
}

// SpareWork returns a [pages.Shortage] if taking size bytes would leave too little for the
// working set.
func SpareWork(st *State, size int64) error {
	kept := st.keptForWork()
	if kept == 0 || size == 0 {
		return nil
	}
	underLimit, onDevice, err := st.store.Room(nil)
	if err != nil {
		return err
	}
	short := size + kept - min(underLimit, onDevice) - st.store.Spare(nil)
	switch {
	case short <= 0 || short <= idleBytes(st):
		return nil
	case underLimit <= onDevice:
		return pages.OverLimit
	}
	return pages.DeviceFull
}
