package arena_test

import (
	"context"
	"testing"

	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/snapshot"
)

// pend frees a new buffer of one unit that has work queued on user.
func (r *rig) pend(user *timeline.Timeline) arena.Ref {
	r.t.Helper()
	ref := r.alloc(unit)
	r.write(user, ref)
	r.must(r.Free(ref))
	return ref
}

func TestFirstUseElsewhereWaitsForThePreviousBuffer(t *testing.T) {
	for name, c := range map[string]struct {
		finished bool
		waits    int
	}{"queued": {false, 1}, "finished": {true, 0}} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.give(0, 1)
			r.pend(r.Line())
			if c.finished {
				r.must(r.Line().Now().Wait(context.Background()))
			}
			ref, other := r.alloc(unit), r.line()
			r.write(other, ref)
			r.write(other, ref)
			equal(r, "waits", r.sim.Calls("StreamWaitEvent"), c.waits)
			equal(r, "users", len(r.Users(ref.Index())), 1)
		})
	}
}

func TestPendingBlockWaitsForItsOwnUsersOnly(t *testing.T) {
	r := newRig(t)
	r.give(0, 2)
	slow, quick := r.line(), r.line()
	resume := r.sim.Hold(slow.Raw)
	r.pend(slow)
	r.pend(quick)
	defer r.sim.Hold(quick.Raw)() // its work after the free does not matter
	r.Drain()
	r.wantParked("with both streams busy", 2*unit, 0)
	r.wantHoles("with both streams busy")

	r.sim.Finish()
	r.Drain()
	r.wantHoles("once one has finished", r.span(1, 2))

	resume()
	r.sim.Finish()
	r.Drain()
	r.wantParked("once both have", 0, 0)
	r.write(r.Line(), r.alloc(2*unit))
}

func TestDrainAsksABusyStreamOnce(t *testing.T) {
	r := newRig(t)
	r.give(0, units)
	user := r.line()
	for range units {
		r.pend(user)
	}
	before := r.sim.Calls("EventQuery")
	r.Drain()
	if n := r.sim.Calls("EventQuery") - before; n > 2 { // its newest event and its oldest
		t.Errorf("%d queries for %d blocks", n, units)
	}
}

func TestHasten(t *testing.T) {
	for name, c := range map[string]struct {
		refused, failing bool
		size, released   int64
	}{
		"as much as is asked for": {size: unit + 1, released: 2 * unit},
		"all that there is":       {size: 9 * unit, released: 3 * unit},
		"only those chosen":       {size: unit, refused: true},
		"not if the wait fails":   {size: 9 * unit, failing: true},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.give(0, 3)
			user := r.line()
			for range 3 {
				r.pend(user)
			}
			r.must(r.Line().Now().Wait(context.Background())) // so that the stamps of the frees protect nothing
			if c.failing {
				r.sim.Fail(sim.Failure{Method: "StreamWaitEvent"})
			}
			released, err := r.Hasten(c.size, func(timeline.Fences) bool { return !c.refused })
			equal(r, "released", released, c.released)
			equal(r, "failed", err != nil, c.failing)
			r.wantParked("afterwards", 3*unit-c.released, 0)
			if released > 0 { // a third stream has to follow the user too
				r.write(r.line(), r.alloc(c.released))
			}
		})
	}
}

func TestHeldBlockWaitsForEveryHolderAndItsWork(t *testing.T) {
	r := newRig(t)
	r.give(0, 1)
	ref, launcher := r.alloc(unit), r.line()
	i := ref.Index()
	r.Hold(i)
	r.Hold(i)
	r.must(r.Free(ref))
	r.must(r.sim.Enqueue(launcher.Raw, sim.Read(r.base, unit)))
	r.Unhold(i, timeline.Fences{launcher.Now()})
	r.wantParked("with one hold left", 0, unit)

	r.Unhold(i, nil)
	r.Drain()
	r.wantParked("with the launch queued", unit, 0)
	r.sim.Finish()
	r.Drain()
	r.write(r.Line(), r.alloc(unit))
}

func TestPendingBlockCanStillBeHeld(t *testing.T) {
	r := newRig(t)
	r.give(0, 1)
	i := r.pend(r.line()).Index()
	r.Hold(i)
	r.sim.Finish()
	r.Drain()
	r.wantParked("though its user has finished", 0, unit)
	r.Unhold(i, nil)
	r.Drain()
	r.wantHoles("after the hold", r.span(0, 1))
}

func TestAllWorkCoversLiveAndPendingBuffers(t *testing.T) {
	r := newRig(t)
	r.give(0, 3)
	r.pend(r.line())
	r.write(r.line(), r.alloc(unit))
	r.write(r.Line(), r.alloc(unit))

	var fences timeline.Fences
	r.AllWork(&fences)
	last := r.line()
	r.must(fences.Order(last))
	r.must(r.sim.Enqueue(last.Raw, sim.Write(r.base, 3*unit)))
	equal(r, "fences", len(fences), 3)
}

func TestListerShowsEachState(t *testing.T) {
	r := newRig(t)
	r.give(0, 4)
	r.alloc(unit - 1)
	r.pend(r.line())
	held := r.alloc(unit)
	r.Hold(held.Index())
	r.must(r.Free(held))

	lister := r.Lister()
	listed := lister.Add(r.shared.Index.Find(r.base))
	lister.Fill(snapshot.Idle)
	equal(r, "blocks", len(listed), 4)
	for i, want := range []snapshot.Block{
		{State: snapshot.Live, Requested: unit - 1},
		{State: snapshot.Pending, Requested: unit},
		{State: snapshot.Held, Requested: unit},
		{State: snapshot.Idle},
	} {
		want.Addr, want.Size = uint64(r.base.Add(int64(i)*unit)), unit
		equal(r, "the block", listed[i], want)
	}
}
