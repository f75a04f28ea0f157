package sleep_test

import (
	"context"
	"testing"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/sleep"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
)

// graphs stands in for an allocator's graphs.
type graphs struct {
	work timeline.Fences
	err  error
}

func (g *graphs) WorkOn(*heap.State, *heap.Pool) (timeline.Fences, error) { return g.work, g.err }
func (*graphs) Registered(*heap.State) []*heap.Pool                       { return nil }

func (*graphs) Windows(*heap.State, *heap.Pool) []*pages.Range { return nil }

func TestStatesAndWhatAFailedStepLeaves(t *testing.T) {
	f := testalloc.OpenParts(t, sim.Config{}, alloc.Config{})
	pool, err := f.NewPool("weights", alloc.Sleepable())
	f.Must(err)
	s, launcher, users := f.Lease(), f.Lease(), &graphs{err: fault.ErrBusy}
	handle, sleeper := (*heap.Handle)(pool), sleep.New(users, f.Core.Host())
	b, err := pool.Alloc(s, 4*testalloc.MiB)
	f.Must(err)
	f.Fill(s, b, 7)
	want := func(when string, state pages.SleepState, reserved int64) {
		testalloc.Equal(t, "the state "+when, handle.Pool().SleepState(), state)
		testalloc.Equal(t, "reserved "+when, f.Stats().Reserved, reserved)
	}
	awake := f.Stats().Reserved

	testalloc.WantError(t, "during a launch", sleeper.Sleep(t.Context(), handle, true), fault.ErrBusy)
	want("after that", pages.Awake, awake)

	resume := f.Hold(launcher)
	*users = graphs{work: timeline.Fences{heap.Stream(launcher).Entry().Line.Now()}}
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	testalloc.WantError(t, "behind a queued launch", sleeper.Sleep(ctx, handle, true), context.DeadlineExceeded)
	want("after that", pages.Awake, awake)

	resume()
	f.Must(sleeper.Sleep(t.Context(), handle, true))
	want("asleep", pages.Asleep, 0)
	f.Sim.Fail(sim.Failure{Method: "MemcpyAsync"})
	testalloc.WantError(t, "a wake whose copy fails", sleeper.Wake(t.Context(), handle), cuda.ErrUnknown)
	want("after that", pages.Asleep, 0)
	f.Must(sleeper.Wake(t.Context(), handle))
	want("awake", pages.Awake, awake)
	f.Check(s, b, 7)
	f.Free(b)
}
