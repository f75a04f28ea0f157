package arena

import (
	"github.com/gpumem/gpumem/internal/blocks"
	"github.com/gpumem/gpumem/internal/streams"
)

// An arena that outlives its captures moves between its stream's timeline and that
// stream's lane in each capture.

// SwitchLine moves the arena to a timeline that follows all of its work so far. Whatever
// has been queued there may have used any block. The caller holds the heap's lock too.
func (a *Arena) SwitchLine(line *streams.Timeline) {
	if !a.Line.IsLane() {
		a.beforeLane = streams.Fence{Line: a.Line}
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
			n.alias.line = line
		}
	}
}

// RunningPast is Past without captured work, which nothing outside its capture can wait for.
func (a *Arena) RunningPast(i blocks.Index) streams.Fence {
	if a.Line.IsLane() {
		return a.beforeLane
	}
	return a.Past(i)
}
