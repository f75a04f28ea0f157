package arena

import (
	"math"

	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// A pending block has been freed, but other streams may still use it.

// HasPending reports whether any freed block waits for a fence.
func (a *Arena) HasPending() bool { return a.pending.Len() > 0 }

// Drain releases each pending block whose fences have passed, or are known to precede the next work
// on the arena's stream. On a stream with undeclared uses, any stream may be the first to use the
// next buffer, so the fences must precede the whole device's next work.
func (a *Arena) Drain() { a.DrainUpTo(math.MaxInt, false) }

// DrainUpTo is like Drain, but gives up once it has found patience streams busy. Set join if the
// arena's own stream wants the memory: that stream may then be given extra waits that should cost
// nothing, as [timeline.Fence.Join] describes.
func (a *Arena) DrainUpTo(patience int, join bool) {
	if !a.HasPending() {
		return
	}
	ready := func(i blocks.Index, f timeline.Fence) bool {
		if !f.Finished() && f.Line != a.line && !f.Precedes(a.stamps) && (!join || !f.Join(a.stamps)) {
			return false
		}
		a.followed(i, f)
		return true
	}
	a.pending.Release(patience, func(i blocks.Index) *timeline.Fences { return &a.note(i).fences }, ready, a.endWait)
}

// followed records that a pending block no longer waits for f, because the arena's stream follows
// f. The stream may have waited for f only after the block was freed. So the block gets the current
// epoch as its stamp, and any other stream that takes the block follows that wait too.
func (a *Arena) followed(i blocks.Index, f timeline.Fence) {
	if !f.Passed() {
		a.set.At(i).Stamp = a.epoch.Load()
	}
}

// endWait releases a block that has left the waitlist, unless it is held.
func (a *Arena) endWait(i blocks.Index) {
	n := a.note(i)
	n.queued, n.fences = false, n.fences[:0]
	a.settle(i, n)
}

// EachPending calls f for the pending blocks that no graph holds, with the fences of the
// other streams that each waits for, and the fence after its own stream's use.
func (a *Arena) EachPending(f func(size int64, others timeline.Fences, own timeline.Fence)) {
	for i := range a.pending.All {
		if n := a.note(i); n.holds == 0 {
			f(a.set.At(i).Size, n.fences, a.Past(i))
		}
	}
}

// Hasten releases pending blocks early, by making the arena's stream (or, with undeclared uses, the
// whole device) wait for their fences. It takes the oldest blocks that chosen accepts, up to about
// size bytes. Only the stream's holder may call it.
//
// Each call scans every pending block. To spread that cost, it releases at least a 32nd of the
// list, even if that is more than size bytes.
func (a *Arena) Hasten(size int64, chosen func(timeline.Fences) bool) (released int64, err error) {
	const share = 32
	least := a.pending.Len() / share
	taken := a.pending.Take(func(i blocks.Index) bool {
		n := a.note(i)
		if released >= size && least <= 0 || err != nil || n.holds > 0 || !chosen(n.fences) {
			return false
		}
		if err = n.fences.Order(a.stamps); err == nil {
			released, least = released+a.set.At(i).Size, least-1
		}
		return err == nil
	})
	for _, i := range taken {
		for _, f := range a.note(i).fences {
			a.followed(i, f)
		}
		a.endWait(i)
	}
	return released, err
}
