package heap

import (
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
	return st.placeWhole(c, request, effort, nil)
}

// placeWhole is [Backing.Place] for a backing of whole segments, each of which is one allocation
// of the driver's. prepare, if set, is called before the cache gets a segment.
func (st *State) placeWhole(c *Cache, request arena.Request, effort Effort, prepare func(segments.Span) error) (arena.Ref, error) {
	if ref := c.Serve(request); ref != 0 {
		return ref, nil
	}
	idle := st.idleOf(c.Kind)
	span, ok := idle.Take(request, &st.store, c.Account)
	if !ok {
		if !effort.Grow {
			return 0, place.ErrMustGrow
		}
		size := pages.RoundUp(request.Padded(), pages.UnitSize)
		err := c.Account.Admit(size)
		if err == nil {
			st.Evict(size - st.store.Spare(c.Account))
			span, err = st.store.AllocWhole(c.Kind, size, c.Account)
		}
		if err != nil {
			return 0, err
		}
		if c.phase == Eager {
			st.noteOutgrown(c, size)
		}
	}
	if prepare != nil {
		if err := prepare(span); err != nil {
			*idle = append(*idle, span)
			return 0, err
		}
	}
	c.Adopt(span, request.Class(), 0)
	return c.Serve(request), nil
}

// Release implements [Backing].
func (Plain) Release(st *State, c *Cache, spans []segments.Span) {
	idle := st.idleOf(c.Kind)
	*idle = append(*idle, spans...)
}

// wholeKinds are the kinds of whole segments, in the order that idle ones are freed.
var wholeKinds = [...]snapshot.SegmentKind{snapshot.Managed, snapshot.Plain}

// idleOf returns the plain or the managed segments that no cache owns.
func (st *State) idleOf(kind snapshot.SegmentKind) *place.IdlePlain {
	if kind == snapshot.Managed {
		return &st.idleManaged
	}
	return &st.idlePlain
}

// noteOutgrown is called when no idle segment could serve a request of size bytes. If requests
// keep growing, idle segments that are too small would pile up until the device is full, so it
// sets a bound on them for shedOutgrown to enforce.
func (st *State) noteOutgrown(c *Cache, size int64) {
	// Skip the count if a bound is set already, since there may be too many holes to count at every miss.
	if keep := max(size, 2*place.PlainPiece, st.store.Reserved()/8); st.heap.plainToKeep.Load() > 0 || st.idleWhole()+c.holeBytes() > keep {
		st.heap.plainToKeep.Store(keep)
	}
}

func (st *State) idleWhole() int64 { return st.idlePlain.Bytes() + st.idleManaged.Bytes() }

// shedOutgrown brings the idle plain segments within their bound, if one is set. cuMemFree
// waits for every stream, so it does so only at a moment when all are idle.
func (st *State) shedOutgrown() {
	h := st.heap
	busy := func(f timeline.Fence) bool { return !f.Finished() }
	if h.plainToKeep.Load() == 0 || slices.ContainsFunc(h.Device.Fences(), busy) {
		return
	}
	st.SweepAll()
	st.freeIdlePlain(st.store.Reserved()-st.idleWhole()+h.plainToKeep.Swap(0), st.promised)
}

// freeIdlePlain frees unowned plain and managed segments until at most keep bytes are
// reserved, but never fewer than floor. It drops the heap's lock at times.
func (st *State) freeIdlePlain(keep, floor int64) (released int64) {
	for _, kind := range wholeKinds {
		idle := st.idleOf(kind)
		for len(*idle) > 0 && st.store.Reserved() > keep {
			span, ok := idle.TakeSmallest(st.store.Reserved() - floor)
			if !ok {
				break
			}
			st.leavingPlain++
			st.store.FreeWhole(kind, span, st.Unlocked)
			st.leavingPlain--
			st.progress()
			released += span.Size
		}
	}
	return released
}
