package heap

import (
	"slices"

	"github.com/gpumem/gpumem/internal/arena"
	"github.com/gpumem/gpumem/internal/blocks"
	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/internal/place"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// Plain is the backing of cuMemAlloc segments. Their pages never change, but they
// cannot be stitched, and come and go only whole.
type Plain struct{}

// plainPiece is the largest segment that any request may take. A larger one goes
// only to a request of like size, since it cannot be shared or released in part.
const plainPiece = 32 << 20

// plainClass returns the class that a whole segment takes to serve a request.
// Small blocks get only the smallest segments, since one of them would keep a
// larger one for good.
func plainClass(segment, request int64) blocks.Class {
	if segment > pages.UnitSize {
		return blocks.Large
	}
	return blocks.ClassOf(request)
}

// Traits implements [Backing].
func (Plain) Traits(*Pool) arena.Traits {
	return arena.Traits{Kind: snapshot.Plain, Grain: pages.UnitSize, Whole: true}
}

// Place implements [Backing].
func (Plain) Place(st *State, c *Cache, request arena.Request, effort Effort) (arena.Ref, error) {
	if ref := c.Serve(request); ref != 0 {
		return ref, nil
	}
	size := pages.RoundUp(request.Padded(), pages.UnitSize)
	best, idle := -1, int64(0)
	for i, span := range st.IdlePlain {
		idle += span.Size
		fits := span.Size >= size && span.Size <= max(4*size, plainPiece) && plainClass(span.Size, request.Padded()) == request.Class() && c.Account.Admit(span.Size) == nil
		if fits && (best < 0 || span.Size < st.IdlePlain[best].Size) {
			best = i
		}
	}
	var span segments.Span
	switch {
	// What other pools have reserved must still fit once the rest is released.
	case best >= 0 && st.Store.Admit(st.IdlePlain[best].Size-idle, c.Account) == nil:
		span = st.IdlePlain[best]
		st.IdlePlain = slices.Delete(st.IdlePlain, best, best+1)
	case !effort.Grow:
		return 0, place.ErrMustGrow
	default:
		err := c.Account.Admit(size)
		if err == nil {
			st.Evict(size - st.Store.Spare(c.Account))
			span, err = st.Store.AllocPlain(size, c.Account)
		}
		if err != nil {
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

// freeIdlePlain frees unowned plain segments until at most keep bytes are
// reserved. It drops the heap's lock at times.
func (st *State) freeIdlePlain(keep int64) (released int64) {
	for len(st.IdlePlain) > 0 && st.Store.Reserved > keep {
		span := st.IdlePlain[len(st.IdlePlain)-1]
		st.IdlePlain = st.IdlePlain[:len(st.IdlePlain)-1]
		st.Store.FreePlain(span, st.Unlocked)
		released += span.Size
	}
	return released
}
