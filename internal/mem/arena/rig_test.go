package arena_test

import (
	"cmp"
	"log/slog"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/history"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

const (
	unit  = pages.UnitSize
	units = 8 // in a rig's memory
)

// A rig is an empty arena, on a simulated device that runs work only when told to.
// A race fails the test at its end. One goroutine uses it, so it takes no locks.
type rig struct {
	*arena.Arena
	t      *testing.T
	sim    *sim.Driver
	device *timeline.Device
	shared *arena.Shared
	base   cuda.DevicePtr // the start of its memory
	lines  int
}

func newRig(t *testing.T) *rig {
	d := testdevice.Sim(t, sim.Config{Lazy: true})
	r := &rig{t: t, sim: d.Sim, shared: &arena.Shared{Index: segments.NewIndex[arena.Owner](), Sites: new(history.Sites)}}
	r.device = timeline.NewDevice(d.Driver, 0, d.Enter(), slog.New(slog.DiscardHandler))
	memory, err := r.sim.MemAlloc((units + 1) * unit)
	r.must(err)
	t.Cleanup(func() {
		r.must(r.sim.MemFree(memory))
		r.device.Close()
	})
	r.base, r.Arena = cuda.DevicePtr(pages.RoundUp(int64(memory), unit)), r.newArena()
	return r
}

func (r *rig) newArena() *arena.Arena {
	a := &arena.Arena{Account: new(pages.Account)}
	a.Init(r.shared, r.line())
	return a
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func equal[T comparable](r *rig, what string, got, want T) {
	r.t.Helper()
	if got != want {
		r.t.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}

// line returns the timeline of a new stream.
func (r *rig) line() *timeline.Timeline {
	raw, err := r.sim.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
	r.must(err)
	r.t.Cleanup(func() { r.must(r.sim.StreamDestroy(raw)) })
	r.lines++
	line := r.device.NewTimeline(snapshot.StreamID(r.lines), raw, timeline.Traits{})
	return line
}

// span returns the rig's memory from one unit up to another.
func (r *rig) span(start, end int64) segments.Span {
	return segments.Span{Addr: r.base.Add(start * unit), Size: (end - start) * unit}
}

// give adds units to the arena, for large blocks.
func (r *rig) give(start, end int64) { r.Adopt(r.span(start, end), blocks.Large, 0) }

func (r *rig) alloc(size int64) arena.Ref {
	r.t.Helper()
	ref, _ := r.Alloc(size)
	if ref == 0 {
		r.t.Fatalf("no block for %d bytes", size)
	}
	return ref
}

func (r *rig) addr(ref arena.Ref) cuda.DevicePtr { return r.At(ref.Index()).Addr }

// write notes a use of a buffer, and queues a kernel that writes the memory behind it.
func (r *rig) write(line *timeline.Timeline, ref arena.Ref) {
	r.t.Helper()
	r.must(r.Use(ref.Index(), line))
	r.Backing(ref.Index(), func(s segments.Span) { r.must(r.sim.Enqueue(line.Raw, sim.Write(s.Addr, s.Size))) })
}

func (r *rig) holes() []arena.Hole {
	holes := r.Holes(nil, unit)
	slices.SortFunc(holes, func(x, y arena.Hole) int { return cmp.Compare(x.Addr, y.Addr) })
	return holes
}

func (r *rig) wantHoles(when string, want ...segments.Span) {
	r.t.Helper()
	if got := r.holes(); !slices.EqualFunc(got, want, func(h arena.Hole, s segments.Span) bool { return h.Span == s }) {
		r.t.Errorf("holes %s: got %+v, want %+v", when, got, want)
	}
}

func (r *rig) wantParked(when string, pending, held int64) {
	r.t.Helper()
	gotPending, gotHeld := r.Parked()
	equal(r, "pending and held bytes "+when, [2]int64{gotPending, gotHeld}, [2]int64{pending, held})
}
