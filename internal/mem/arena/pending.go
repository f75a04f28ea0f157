package arena

import (
	"math"
	"slices"
	"sort"

	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// A pending block has been freed, but other streams may still use it. It is on the
// waitlist of one of them at a time, so a drain looks only at blocks that can move on.
type pending struct {
	waitlists []*waitlist
	byLine    map[*timeline.Timeline]*waitlist
	moved     []blocks.Index // scratch
}

type waitlist struct {
	line    *timeline.Timeline
	waiters []waiter // in order of epoch
}

type waiter struct {
	epoch uint64
	block blocks.Index
}

// enqueue makes a parked block wait for its first fence.
func (a *Arena) enqueue(i blocks.Index, n *note) {
	f := n.fences[0]
	list := a.byLine[f.Line]
	if list == nil {
		if a.byLine == nil {
			a.byLine = map[*timeline.Timeline]*waitlist{}
		}
		list = &waitlist{line: f.Line}
		a.byLine[f.Line], a.waitlists = list, append(a.waitlists, list)
	}
	at := sort.Search(len(list.waiters), func(k int) bool { return list.waiters[k].epoch > f.Epoch })
	n.queued, list.waiters = true, slices.Insert(list.waiters, at, waiter{f.Epoch, i})
}

// HasPending reports whether any freed block waits for a fence.
func (a *Arena) HasPending() bool { return len(a.waitlists) > 0 }

// Drain releases the pending blocks whose fences have passed, or are known to come
// before the later work of the arena's stream. With undeclared uses, any stream may be the next
// buffer's first user, so the fences must come before the whole device's later work.
func (a *Arena) Drain() { a.DrainUpTo(math.MaxInt, false) }

// DrainUpTo is Drain that gives up after finding so many streams busy. If the arena's own
// stream wants the memory, it may also be joined to streams that it has all but waited for.
func (a *Arena) DrainUpTo(patience int, join bool) {
	if len(a.waitlists) == 0 {
		return
	}
	ready := func(f timeline.Fence) bool {
		return f.Line == a.Line || f.Finished() || f.Precedes(a.stamps) || join && f.Join(a.stamps)
	}
	a.waitlists = Rotate(a.waitlists, patience, func(list *waitlist) (fruitful, stays bool) {
		for ; len(list.waiters) > 0 && ready(timeline.Fence{Line: list.line, Epoch: list.waiters[0].epoch}); fruitful = true {
			a.moved, list.waiters = append(a.moved, list.waiters[0].block), list.waiters[1:]
		}
		return fruitful, a.keeps(list)
	})
	a.advanceMoved(ready)
}

// keeps reports whether a waitlist has waiters, and else forgets it.
func (a *Arena) keeps(list *waitlist) bool {
	if len(list.waiters) == 0 {
		delete(a.byLine, list.line)
	}
	return len(list.waiters) > 0
}

// advanceMoved drops the ready fences of the blocks that were taken off their waitlists,
// and releases each or puts it on its next list.
func (a *Arena) advanceMoved(ready func(timeline.Fence) bool) {
	for _, i := range a.moved {
		n := a.note(i)
		n.queued = false
		n.fences = slices.DeleteFunc(n.fences, func(f timeline.Fence) bool {
			if !ready(f) {
				return false
			}
			if !f.Passed() {
				// The arena's stream may have waited for the fence only after the free. So
				// another stream that gets the block must follow this epoch, not that of the free.
				a.set.At(i).Stamp = a.epoch.Load()
			}
			return true
		})
		a.settle(i, n)
	}
	a.moved = a.moved[:0]
}

// EachPending calls f for the pending blocks that no graph holds, with the fences of the
// other streams that each waits for, and the fence after its own stream's use.
func (a *Arena) EachPending(f func(size int64, others timeline.Fences, own timeline.Fence)) {
	for _, list := range a.waitlists {
		for _, w := range list.waiters {
			if n := a.note(w.block); n.holds == 0 {
				f(a.set.At(w.block).Size, n.fences, a.Past(w.block))
			}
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
	a.waitlists = slices.DeleteFunc(a.waitlists, func(list *waitlist) bool {
		least := len(list.waiters) / share
		list.waiters = slices.DeleteFunc(list.waiters, func(w waiter) bool {
			n := a.note(w.block)
			if released >= size && len(a.moved) >= least || err != nil || n.holds > 0 || !chosen(n.fences) {
				return false
			}
			if err = n.fences.Order(a.stamps); err != nil {
				return false
			}
			a.moved, released = append(a.moved, w.block), released+a.set.At(w.block).Size
			return true
		})
		return !a.keeps(list)
	})
	a.advanceMoved(func(timeline.Fence) bool { return true })
	return released, err
}
