package heap

import (
	"context"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/mem/place"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// Plain is the backing of cuMemAlloc segments. Their pages never change, but they
// cannot be stitched, and come and go only whole.
type Plain struct{}

// Traits implements [Backing].
func (Plain) Traits(*Pool) arena.Traits {
	return arena.Traits{Kind: snapshot.Plain, Grain: pages.UnitSize, Whole: true}
}

// Place implements [Backing].
func (Plain) Place(st *State, c *Cache, request arena.Request, effort Effort) (arena.Ref, error) {
	return st.PlaceWhole(c, request, effort, WholeSource{Idle: &st.IdlePlain, Alloc: st.Store.AllocPlain})
}

// A WholeSource is where segments of one kind come from, each a driver allocation.
type WholeSource struct {
	Idle  *place.IdlePlain
	Alloc func(size int64, payer *pages.Account) (segments.Span, error)
	// Prepare, if set, is called before a cache gets a segment.
	Prepare func(segments.Span) error
}

// PlaceWhole is [Backing.Place] for a backing of whole segments.
func (st *State) PlaceWhole(c *Cache, request arena.Request, effort Effort, source WholeSource) (arena.Ref, error) {
	if ref := c.Serve(request); ref != 0 {
		return ref, nil
	}
	span, ok := source.Idle.Take(request, &st.Store, c.Account)
	if !ok {
		if !effort.Grow {
			return 0, place.ErrMustGrow
		}
		size := pages.RoundUp(request.Padded(), pages.UnitSize)
		err := c.Account.Admit(size)
		if err == nil {
			st.Evict(size - st.Store.Spare(c.Account))
			span, err = source.Alloc(size, c.Account)
		}
		if err != nil {
			return 0, err
		}
		if c.phase == Eager {
			st.noteOutgrown(c, size)
		}
	}
	if source.Prepare != nil {
		if err := source.Prepare(span); err != nil {
			*source.Idle = append(*source.Idle, span)
			return 0, err
		}
	}
	c.Adopt(span, request.Class(), 0)
	return c.Serve(request), nil
}

// Release implements [Backing].
func (Plain) Release(st *State, _ *Cache, spans []segments.Span) {
	st.IdlePlain = append(st.IdlePlain, spans...)
}

// noteOutgrown is called when no idle segment could serve a request of size bytes. Where
// requests keep growing, such segments would pile up until the device is full, so it sets
// a bound on them.
func (st *State) noteOutgrown(c *Cache, size int64) {
	idle := func() int64 {
		bytes := st.idleWhole()
		for _, hole := range c.Holes(nil, c.Grain) {
			bytes += hole.Size
		}
		return bytes
	}
	// Once there is a bound, there may be too many to count at every miss.
	if keep := max(size, 2*place.PlainPiece, st.Store.Reserved/8); st.heap.plainToKeep.Load() > 0 || idle() > keep {
		st.heap.plainToKeep.Store(keep)
	}
}

func (st *State) idleWhole() int64 { return st.IdlePlain.Bytes() + st.IdleManaged.Bytes() }

// shedOutgrown brings the idle plain segments within their bound, if one is set. cuMemFree
// waits for every stream, so it does so only at a moment when all are idle.
func (st *State) shedOutgrown() {
	h := st.heap
	busy := func(f timeline.Fence) bool { return !f.Finished() }
	if h.plainToKeep.Load() == 0 || slices.ContainsFunc(append(h.Leases.Fences(), h.Device.Retired()...), busy) {
		return
	}
	st.SweepAll()
	st.FreeIdlePlain(st.Store.Reserved-st.idleWhole()+h.plainToKeep.Swap(0), st.Promised)
}

// FreeIdlePlain frees unowned plain and managed segments until at most keep bytes are
// reserved, but never fewer than floor. It drops the heap's lock at times.
func (st *State) FreeIdlePlain(keep, floor int64) (released int64) {
	for _, idle := range [...]*place.IdlePlain{&st.IdleManaged, &st.IdlePlain} {
		for len(*idle) > 0 && st.Store.Reserved > keep {
			span, ok := idle.TakeSmallest(st.Store.Reserved - floor)
			if !ok {
				break
			}
			freed := make(chan struct{})
			st.leavingPlain = append(st.leavingPlain, freed)
			st.Store.FreePlain(span, st.Unlocked)
			st.leavingPlain = slices.DeleteFunc(st.leavingPlain, func(other chan struct{}) bool { return other == freed })
			close(freed)
			if idle == &st.IdleManaged {
				st.Store.Managed -= span.Size
			}
			released += span.Size
		}
	}
	return released
}

// AwaitLeavingPlain waits for a segment that another call is freeing, and reports whether
// there was one. Until then its memory is neither idle nor gone.
func (st *State) AwaitLeavingPlain(ctx context.Context) (waited bool, err error) {
	if len(st.leavingPlain) == 0 {
		return false, nil
	}
	freed := st.leavingPlain[0]
	st.Unlocked(func() {
		select {
		case <-freed:
		case <-ctx.Done():
			err = context.Cause(ctx)
		}
	})
	return true, err
}
