package arena

import (
	"math"

	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// A pending block has been freed, but other streams may still use it.

// HasPending reports whether any freed block waits for a fence.
func (a *Arena) HasPending() bool { return a.pending.Len() > 0 }

// Drain releases the pending blocks whose fences have passed, or are known to come
// before the later work of the arena's stream. With undeclared uses, any stream may be the next
// buffer's first user, so the fences must come before the whole device's later work.
func (a *Arena) Drain() { a.DrainUpTo(math.MaxInt, false) }

// DrainUpTo is Drain that gives up after finding so many streams busy. If the arena's own
// stream wants the memory, it may also be joined to streams that it has all but waited for.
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

// followed notes that the arena's later work follows a fence of a pending block. Its stream may have waited for
// that fence only after the free. So another stream that gets the block must follow this epoch, not that of the free.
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

// Hasten releases the oldest pending blocks that chosen accepts, up to about size bytes,
// by making the arena's stream, or the whole device, wait for their fences.
// Only the stream's holder may call it.
//
// Choosing takes a look at every pending block, so of a long list it releases a fixed share.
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
