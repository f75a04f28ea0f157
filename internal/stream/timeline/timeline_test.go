package timeline_test

import (
	"context"
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

func TestFrozenTimelineAnswersWithoutItsStream(t *testing.T) {
	r := newRig(t)
	line, other := r.line(), r.line()
	f := r.write(line)
	r.must(line.Freeze())
	r.beginCapture(line)

	equal(r, "the fence of a frozen timeline", line.Now(), f)
	r.must(f.Order(other))
	r.wantError("freezing twice", line.Freeze(), fault.ErrCapturing)
	r.wantError("making it wait", r.write(other).OrderIfRunning(line), fault.ErrCapturing)
	r.must(f.Wait(context.Background()))

	r.endCapture(line)
	line.Thaw()
	equal(r, "work after the thaw has finished", r.work(line).Finished(), false)
	r.must(other.Now().OrderIfRunning(line))
}

func TestFailedFreezeLeavesTheTimelineRunning(t *testing.T) {
	r := newRig(t)
	line := r.line()
	r.sim.Fail(sim.Failure{Method: "EventRecord"})
	r.wantError("freezing", line.Freeze(), cuda.ErrUnknown)
	r.must(line.Enqueue(func() error { return nil }))
}

func TestUnannouncedCaptureIsNeverBroken(t *testing.T) {
	exposed := func(_ *rig, line *timeline.Timeline) { line.Exposed = true }
	for name, c := range map[string]struct {
		suspect      func(*rig, *timeline.Timeline)
		beginsBefore string // a driver call
	}{
		"exposed stream":           {exposed, "StreamIsCapturing"},
		"another capture is open":  {func(r *rig, _ *timeline.Timeline) { r.CountCapture(1) }, "StreamIsCapturing"},
		"between check and record": {exposed, "EventRecord"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			line := r.line()
			c.suspect(r, line)
			f := r.work(line)
			r.sim.SetHook(func(method string) {
				if method == c.beginsBefore {
					r.sim.SetHook(nil)
					r.beginCapture(line)
				}
			})
			_, err := f.Poll()
			r.wantError("polling", err, fault.ErrCapturing)
			r.wantError("queueing", line.Enqueue(func() error { return nil }), fault.ErrCapturing)
			r.endCapture(line)
			r.must(f.Wait(context.Background()))
		})
	}
}

func TestLanesAreOrderedByTheGraphsEdges(t *testing.T) {
	r := newRig(t)
	first := r.line()
	origin, left, right := r.closeLater(first.NewLane()), r.closeLater(r.line().NewLane()), r.closeLater(r.line().NewLane())
	r.beginCapture(first)
	root := r.work(origin)
	r.must(root.Order(left))
	r.must(root.Order(right))
	onLeft := r.work(left)
	r.work(right)
	equal(r, "the root precedes a fork", root.Precedes(right), true)
	equal(r, "one fork precedes the other", onLeft.Precedes(right), false)
	equal(r, "a fork precedes the origin", onLeft.Precedes(origin), false)

	r.must(onLeft.Order(right))
	r.must(r.work(right).Order(origin))
	equal(r, "a fork precedes the origin by way of another", onLeft.Precedes(origin), true)
	equal(r, "a lane precedes a running stream", onLeft.Precedes(r.line()), false)
	r.sim.Finish()
	equal(r, "captured work has finished", root.Finished(), false)

	r.endCapture(first)
	r.wantError("sealing after the capture", origin.Now().Seal(), fault.ErrOutsideCapture)
	origin.Abandon(true)
	equal(r, "an abandoned lane is gone", origin.Gone(), true)
}

func TestRetiredTimelineIsRememberedUntilItsWorkEnds(t *testing.T) {
	r := newRig(t)
	retire := func() *timeline.Timeline {
		line := r.line()
		r.work(line)
		r.must(line.Freeze())
		r.Retire(line)
		return line
	}
	first := retire()
	retire()
	equal(r, "gone with work queued", first.Gone(), false)
	equal(r, "retired timelines with work queued", len(r.Fences()), 2)
	r.sim.Finish()
	retire()
	equal(r, "gone", first.Gone(), true)
	equal(r, "retired timelines once two have finished", len(r.Fences()), 1)
}

func TestWhatEndsTheDevicesUse(t *testing.T) {
	failing := func(times int, err error) func() error {
		return func() error {
			if times--; times >= 0 {
				return err
			}
			return nil
		}
	}
	for name, c := range map[string]struct {
		do   func(*rig)
		want error
	}{
		"an ordinary error":     {func(r *rig) { _ = r.Do(failing(1, cuda.ErrOutOfMemory)) }, nil},
		"a sticky error":        {func(r *rig) { _ = r.Do(failing(1, cuda.ErrIllegalAddress)) }, cuda.ErrIllegalAddress},
		"an undo failing once":  {func(r *rig) { r.Undo(failing(1, cuda.ErrUnknown)) }, nil},
		"an undo failing twice": {func(r *rig) { r.Undo(failing(2, cuda.ErrUnknown)) }, cuda.ErrUnknown},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			c.do(r)
			r.wantError("a later call", r.Do(func() error { return nil }), c.want)
			equal(r, "fast paths are off", !r.Calm(), c.want != nil)
			r.Close()
			r.wantError("a call after Close", r.Do(func() error { return nil }), fault.ErrClosed)
		})
	}
}
