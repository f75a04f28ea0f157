package arena

import (
	"slices"

	"github.com/gpumem/gpumem/internal/blocks"
	"github.com/gpumem/gpumem/internal/streams"
)

// HasPending reports whether any freed block waits for a fence.
func (a *Arena) HasPending() bool { return len(a.pending) > 0 }

// Obstacles returns the fences that keep freed memory from leaving in pieces of
// grain bytes, but for those of blocks that wait for a collective too.
func (a *Arena) Obstacles(grain int64) (fences []streams.Fence) {
	for _, hole := range a.Holes(nil, grain) {
		fences = append(fences, streams.Fence{Line: a.Line, Epoch: hole.Stamp})
	}
	for _, i := range a.pending {
		if waits := a.note(i).fences; !slices.ContainsFunc(waits, streams.Fence.Collective) {
			// It may merge with any later free, so its own stamp is not enough.
			fences = append(append(fences, waits...), a.Past(i), a.Line.Now())
		}
	}
	return fences
}

// Drain releases the pending blocks whose fences have passed or, in a capture,
// precede the arena's lane.
func (a *Arena) Drain() {
	ready := func(f streams.Fence) bool { return f.Finished() || f.Precedes(a.Line) }
	if len(a.pending) == 0 || !slices.ContainsFunc(a.blockers, ready) {
		return
	}
	a.blockers = a.blockers[:0]
	a.drain(func(n *note) bool {
		return !slices.ContainsFunc(n.fences, func(f streams.Fence) bool { return a.blockers.Block(f, ready) })
	})
}

// Hasten releases the oldest pending blocks, up to about size bytes, by making
// the arena's stream wait for their fences. It never waits for collectives.
// Only the stream's holder may call it.
func (a *Arena) Hasten(size int64) (released bool, err error) {
	a.drain(func(n *note) bool {
		if size <= 0 || err != nil || slices.ContainsFunc(n.fences, streams.Fence.Collective) {
			return false
		}
		if err = n.fences.Order(a.Line); err != nil {
			return false
		}
		size -= a.set.At(n.block).Size
		released = true
		return true
	})
	return released, err
}

func (a *Arena) drain(ready func(*note) bool) {
	a.pending = slices.DeleteFunc(a.pending, func(i blocks.Index) bool {
		n := a.note(i)
		if n.holds > 0 {
			n.queued = false
			return true
		}
		if !ready(n) {
			return false
		}
		if slices.ContainsFunc(n.fences, func(f streams.Fence) bool { return !f.Passed() }) {
			// The stream was made to wait for those fences just now, so another stream
			// that reuses the block must follow this epoch, and not that of the free.
			a.set.At(i).Stamp = a.epoch.Load()
		}
		a.release(i, n)
		return true
	})
}
