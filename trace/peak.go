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

// momentHistory bounds the events in a snapshot of one moment, and runHistory those in a snapshot of a whole
// run. mostLabels bounds the buffers that get a label.
const (
	momentHistory = 1 << 20
	runHistory    = 1 << 24
	mostLabels    = 1 << 12
)

// watcher is what a replay keeps in order to take a snapshot.
type watcher struct {
	// at is how many operations run before the snapshot is taken: up to the peak, or to the end. moment describes
	// that point in words.
	at     int
	moment string
	// stepEnds has the allocator's count of allocations and frees at each step line.
	stepEnds []int64
	taken    *snapshot.Snapshot
}

// SnapshotAtPeak replays one cold pass and returns the allocator as it was when
// the most bytes were live, with the history that led there. If memory runs out, it
// returns the snapshot of that moment together with the error.
//
// The snapshot uses the trace's terms. Its Source names the moment, and its pools and streams have the trace's
// numbers. If the trace was made from a history, buffers have their recorded stacks. Otherwise the largest
// buffers, like graphs, are named by their lines in the trace.
func (t *Trace) SnapshotAtPeak(ctx context.Context, options Options) (*snapshot.Snapshot, error) {
	options.Passes = 1
	return t.SnapshotAtFailure(ctx, options)
}

// SnapshotAtFailure is like SnapshotAtPeak, but runs all the passes, since memory may run out in any of them.
// If it never does, the snapshot is of the last pass's peak.
func (t *Trace) SnapshotAtFailure(ctx context.Context, options Options) (*snapshot.Snapshot, error) {
	options.Passes, options.Config.History = cmp.Or(options.Passes, DefaultPasses), cmp.Or(options.Config.History, momentHistory)
	return t.snapshot(ctx, options, &watcher{at: t.peakAt, moment: "at the peak of live bytes"})
}

// SnapshotAtEnd is like SnapshotAtPeak, but takes the snapshot at the end of the trace, so its history covers
// the whole run.
func (t *Trace) SnapshotAtEnd(ctx context.Context, options Options) (*snapshot.Snapshot, error) {
	options.Passes, options.Config.History = 1, cmp.Or(options.Config.History, runHistory)
	return t.snapshot(ctx, options, &watcher{at: len(t.ops), moment: "at its end"})
}

func (t *Trace) snapshot(ctx context.Context, options Options, w *watcher) (*snapshot.Snapshot, error) {
	var running *player
	options.Config.SnapshotOnOutOfMemory = func(s *snapshot.Snapshot) {
		if w.taken = s; running != nil {
			running.labelLargest()
			running.takeSnapshot("where memory ran out", running.next)
		}
	}
	err := t.withPlayer(ctx, options, func(p *player) (err error) {
		running, p.watcher = p, w
		for p.passesDone < options.Passes && err == nil {
			_, err = p.runPass()
		}
		return err
	})
	if err != nil && !errors.Is(err, alloc.ErrOutOfMemory) {
		return nil, err
	}
	return w.taken, err
}

func (p *player) takeSnapshot(moment string, op int) {
	s := p.allocator.Snapshot()
	p.translate(s)
	s.Source, s.Steps = p.describeMoment(moment, op), p.stepsIn(s.History)
	p.watcher.taken = s
}

func (p *player) callsMade() int64 {
	stats := p.allocator.Stats()
	return stats.Allocs + stats.Frees
}

func (p *player) noteStep() {
	if p.watcher != nil {
		p.watcher.stepEnds = append(p.watcher.stepEnds, p.callsMade())
	}
}

// stepsIn returns the positions in the history at which steps ended. It counts allocations and frees backwards
// from the end, since the history may have lost its first events.
func (p *player) stepsIn(history []snapshot.Event) (steps []int) {
	calls := p.callsMade()
	for i, e := range slices.Backward(history) {
		if e.Action == snapshot.Alloc || e.Action == snapshot.Free {
			if _, ends := slices.BinarySearch(p.watcher.stepEnds, calls); ends {
				steps = append(steps, i+1)
			}
			calls--
		}
	}
	slices.Reverse(steps)
	return steps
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

// labelLargest labels the largest live buffers with the lines that allocated them. It does nothing for a trace
// that was made from a history, whose buffers have their recorded sites.
func (p *player) labelLargest() {
	if p.trace.past != nil {
		return
	}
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
	for _, slot := range live[:min(len(live), mostLabels)] {
		_ = p.buffers[slot].SetLabel(p.trace.lineName(allocatedAt[slot])) // the snapshot is still useful without the label
	}
}

func (t *Trace) lineName(op int) string { return t.errorAt(op, nil).place() }
