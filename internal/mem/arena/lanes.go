package arena

import (
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// A lane is the timeline of a stream's part in a capture. An arena that outlives its captures moves
// to a lane when each capture begins, and back to its stream's timeline afterwards.

// SwitchLine moves the arena to another timeline, whose work must follow all of the arena's work so
// far. Work that is already queued on that timeline may have used any block, so every block is
// stamped with the current epoch. The caller holds the heap's lock too.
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
		if n.alias != nil { // the stitched buffer will be freed in an epoch of the new timeline
			n.alias.line = a.stamps
		}
	}
}

// BeforeFirstUse returns the fence that another stream must wait for before it first uses a live block. The
// fence follows the work of the earlier buffers in the same memory. It covers captured work only if the
// other stream is in the same capture, since nothing else can wait for captured work. On a stream with
// undeclared uses there is no fence, because the program orders the uses itself.
func (a *Arena) BeforeFirstUse(i blocks.Index, sameCapture bool) timeline.Fence {
	switch {
	case a.line != nil && a.line.Undeclared:
		return timeline.Fence{}
	case a.line.IsLane() && !sameCapture:
		return a.beforeLane
	}
	return a.Past(i)
}
