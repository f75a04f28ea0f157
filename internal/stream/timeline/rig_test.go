package timeline_test

import (
	"errors"
	"log/slog"
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/snapshot"
)

// A rig is a simulated device that runs work only when told to, or when the host
// waits. A race or a leaked event fails the test at its end.
type rig struct {
	*timeline.Device
	t      *testing.T
	sim    *sim.Driver
	memory cuda.DevicePtr
	lines  timeline.Fences
}

func newRig(t *testing.T) *rig {
	d := testdevice.Sim(t, sim.Config{Lazy: true})
	r := &rig{t: t, sim: d.Sim}
	r.Device = timeline.NewDevice(d.Driver, 0, d.Enter(), slog.New(slog.DiscardHandler))
	var err error
	r.memory, err = r.sim.MemAlloc(4)
	r.must(err)
	t.Cleanup(func() {
		r.sim.Heal()
		r.must(r.sim.MemFree(r.memory))
		for _, f := range r.lines {
			f.Line.Abandon(true)
		}
		r.Close()
	})
	return r
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) wantError(doing string, err, want error) {
	r.t.Helper()
	if !errors.Is(err, want) {
		r.t.Errorf("%s: got error %v, want %v", doing, err, want)
	}
}

func equal[T comparable](r *rig, what string, got, want T) {
	r.t.Helper()
	if got != want {
		r.t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// line returns the timeline of a new stream.
func (r *rig) line() *timeline.Timeline {
	raw, err := r.sim.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
	r.must(err)
	r.t.Cleanup(func() { r.must(r.sim.StreamDestroy(raw)) })
	return r.closeLater(r.NewTimeline(snapshot.StreamID(len(r.lines)+1), raw, timeline.Traits{}))
}

func (r *rig) closeLater(line *timeline.Timeline) *timeline.Timeline {
	r.lines = append(r.lines, line.Now())
	return line
}

// work queues a kernel, and returns the fence after it.
func (r *rig) work(line *timeline.Timeline, accesses ...sim.Access) timeline.Fence {
	r.t.Helper()
	r.must(r.sim.Enqueue(line.Raw, accesses...))
	return line.Now()
}

// write is work that races with any other write that it is not ordered with.
func (r *rig) write(line *timeline.Timeline) timeline.Fence {
	r.t.Helper()
	return r.work(line, sim.Write(r.memory, 4))
}

// sealed is work in an epoch of its own.
func (r *rig) sealed(line *timeline.Timeline) timeline.Fence {
	r.t.Helper()
	f := r.work(line)
	r.must(f.Seal())
	return f
}

func (r *rig) beginCapture(line *timeline.Timeline) {
	r.t.Helper()
	r.must(r.sim.StreamBeginCapture(line.Raw, cuda.CaptureRelaxed))
}

// endCapture fails the test if the capture was broken.
func (r *rig) endCapture(line *timeline.Timeline) {
	r.t.Helper()
	graph, err := r.sim.StreamEndCapture(line.Raw)
	r.must(err)
	r.must(r.sim.GraphDestroy(graph))
}
