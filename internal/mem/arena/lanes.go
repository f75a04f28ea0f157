package arena

import (
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// An arena that outlives its captures moves between its stream's timeline and that
// stream's lane in each capture.

// SwitchLine moves the arena to a timeline that follows all of its work so far. Whatever
// has been queued there may have used any block. The caller holds the heap's lock too.
func (a *Arena) SwitchLine(line *timeline.Timeline) {
	if !a.line.IsLane() {
		a.beforeLane = a.Fence(0)
		for i := range a.LiveBlocks() {
			a.beforeLane.Epoch = max(a.beforeLane.Epoch, a.set.At(i).Stamp)
		}
	}
	a.SetLine(line)
	records, now := a.set.Records(), a.epoch.Load()
	for i := range records {
		records[i].Stamp = now
	}
	for _, n := range a.notes {
		if n.alias != nil { // its free will be in an epoch of the new line
			n.alias.line = a.stamps
		}
	}
}

// BeforeFirstUse returns what another stream must wait for before it first uses a live block:
// the block's previous life. Captured work counts only for a user in the same capture, since
// nothing else can wait for it. With undeclared uses, the program orders the two itself.
func (a *Arena) BeforeFirstUse(i blocks.Index, sameCapture bool) timeline.Fence {
	switch {
	case a.line != nil && a.line.Undeclared:
		return timeline.Fence{}
	case a.line.IsLane() && !sameCapture:
		return a.beforeLane
	}
	return a.Past(i)
}
