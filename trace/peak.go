package trace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/snapshot"
)

// The bounds on the events and the labelled buffers in a snapshot of the peak.
const (
	peakHistory = 1 << 20
	peakLabels  = 1 << 12
)

// SnapshotAtPeak replays one cold pass and returns the allocator as it was when
// the most bytes were live, with the history that led there. If memory runs out, it
// returns the snapshot of that moment together with the error.
//
// The snapshot is in the trace's terms. Its Source names the moment, and its pools and
// streams have the trace's numbers. Buffers from a history have their stacks. Otherwise
// the largest are named by their lines, as graphs are.
func (t *Trace) SnapshotAtPeak(ctx context.Context, options Options) (*snapshot.Snapshot, error) {
	options.Passes = 1
	return t.snapshot(ctx, options)
}

// SnapshotAtFailure is SnapshotAtPeak for a replay that may run out of memory in any of
// its passes. If none does, the snapshot is of the last one's peak.
func (t *Trace) SnapshotAtFailure(ctx context.Context, options Options) (*snapshot.Snapshot, error) {
	options.Passes = cmp.Or(options.Passes, DefaultPasses)
	return t.snapshot(ctx, options)
}

func (t *Trace) snapshot(ctx context.Context, options Options) (taken *snapshot.Snapshot, err error) {
	options.Config.History = cmp.Or(options.Config.History, peakHistory)
	var take func(moment string, op int)
	var running *player
	options.Config.SnapshotOnOutOfMemory = func(s *snapshot.Snapshot) {
		taken = s
		if running != nil {
			take("where memory ran out", running.next)
		}
	}
	err = t.withPlayer(ctx, options, func(p *player) (err error) {
		running, take = p, func(moment string, op int) {
			if t.past == nil {
				p.labelLargest()
			}
			taken = p.allocator.Snapshot()
			p.translate(taken)
			taken.Source = p.describeMoment(moment, op)
		}
		p.atPeak = func() { take("at the peak of live bytes", p.next-1) }
		for p.passesDone < options.Passes && err == nil {
			_, err = p.runPass()
		}
		return err
	})
	if err != nil && !errors.Is(err, alloc.ErrOutOfMemory) {
		return nil, err
	}
	return taken, err
}

func (p *player) describeMoment(moment string, op int) string {
	if op >= 0 && op < len(p.trace.ops) {
		moment += ", " + p.trace.lineName(op)
	}
	if p.passesDone > 0 {
		moment += fmt.Sprint(" of pass ", p.passesDone+1)
	}
	if p.trace.graphs > 0 {
		moment += fmt.Sprintf(", with %d of %d captures ended", len(p.pass.Captures), p.trace.graphs)
	}
	return moment
}

// labelLargest labels the largest live buffers with the lines that allocated them.
func (p *player) labelLargest() {
	allocatedAt := make([]int, len(p.buffers))
	for i, o := range p.trace.ops[:p.next] {
		if o.kind == opAlloc {
			allocatedAt[o.object] = i
		}
	}
	var live []int
	for slot, b := range p.buffers {
		if b.Size() > 0 {
			live = append(live, slot)
		}
	}
	slices.SortStableFunc(live, func(a, b int) int { return cmp.Compare(p.buffers[b].Size(), p.buffers[a].Size()) })
	for _, slot := range live[:min(len(live), peakLabels)] {
		_ = p.buffers[slot].SetLabel(p.trace.lineName(allocatedAt[slot])) // the snapshot is of use without it
	}
}

func (t *Trace) lineName(op int) string { return t.errorAt(op, nil).place() }
