package timeline_test

import (
	"context"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

func TestEpochCostsOneEventHoweverManyAsk(t *testing.T) {
	r := newRig(t)
	line := r.line()
	first, second := r.work(line), r.work(line)
	equal(r, "two fences of the open epoch", first, second)
	equal(r, "events before anyone asks", r.sim.Calls("EventRecord"), 0)

	r.must(first.Seal())
	r.must(second.Order(r.line()))
	equal(r, "finished while the work is queued", first.Finished(), false)
	equal(r, "events", r.sim.Calls("EventRecord"), 1)
	equal(r, "the open epoch", line.Now().Epoch, first.Epoch+1)

	r.sim.Finish()
	equal(r, "known to have passed before a poll", first.Passed(), false)
	equal(r, "finished", first.Finished(), true)
	equal(r, "known to have passed after it", second.Passed(), true)
}

func TestPollLearnsOfEveryFinishedEpochAndNoOther(t *testing.T) {
	const epochs = 4
	for finished := range epochs + 1 {
		r := newRig(t)
		line := r.line()
		var fences []timeline.Fence
		for i := range epochs {
			if i == finished {
				defer r.sim.Hold(line.Raw)()
			}
			fences = append(fences, r.sealed(line))
		}
		r.sim.Finish()
		fences[0].Finished()
		for i, f := range fences {
			equal(r, "passed", f.Passed(), i < finished)
		}
	}
}

func TestEventsAreReusedThoughNobodyPolls(t *testing.T) {
	r := newRig(t)
	line := r.line()
	for range 1000 {
		r.sealed(line)
		r.sim.Finish()
	}
	if n := r.sim.Calls("EventCreate"); n > 20 {
		t.Errorf("1000 epochs took %d events", n)
	}
}

// The simulator reports the two writes as a race unless the call orders them.
func TestWaysToOrderWorkAfterAFence(t *testing.T) {
	for name, c := range map[string]struct {
		order      func(timeline.Fence, *timeline.Timeline) error
		hostWaited bool
	}{
		"Order":          {timeline.Fence.Order, false},
		"OrderIfRunning": {timeline.Fence.OrderIfRunning, false},
		"Fences.Order":   {func(f timeline.Fence, l *timeline.Timeline) error { return timeline.Fences{{}, f}.Order(l) }, false},
		"Wait":           {func(f timeline.Fence, _ *timeline.Timeline) error { return f.Wait(context.Background()) }, true},
		"Fences.Wait": {func(f timeline.Fence, _ *timeline.Timeline) error {
			return timeline.Fences{{}, f}.Wait(context.Background())
		}, true},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			earlier, later := r.line(), r.line()
			f := r.write(earlier)
			r.must(c.order(f, later))
			r.write(later)
			equal(r, "passed", f.Passed(), c.hostWaited)
		})
	}
}

func TestNeedlessOrderCallsNoDriver(t *testing.T) {
	r := newRig(t)
	line, other := r.line(), r.line()
	passed := r.work(line)
	r.must(passed.Wait(context.Background()))
	open, before := r.work(line), r.sim.Calls()
	for f, later := range map[timeline.Fence]*timeline.Timeline{{}: other, passed: other, open: line} {
		equal(r, "precedes", f.Precedes(later), true)
		r.must(f.Order(later))
	}
	equal(r, "an unfinished fence precedes another stream", open.Precedes(other), false)
	equal(r, "driver calls", r.sim.Calls(), before)
}

func TestWaitEndsWithItsContext(t *testing.T) {
	r := newRig(t)
	f := r.work(r.line())
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	r.wantError("waiting for queued work", f.Wait(ctx), context.Canceled)
	r.sim.Finish()
	r.must(f.Wait(ctx))
}

// Were the event recorded again, the wait would be for some other stream's work.
func TestEventIsNotReusedWhileTheHostWaitsForIt(t *testing.T) {
	r := newRig(t)
	f, other := r.work(r.line()), r.line()
	var unrelated timeline.Fence
	r.sim.SetHook(func(method string) {
		if method == "EventSynchronize" {
			r.sim.Finish()
			equal(r, "another caller sees the work finished", f.Finished(), true)
			unrelated = r.sealed(other)
		}
	})
	r.must(f.Wait(context.Background()))
	r.sim.SetHook(nil)
	equal(r, "the wait made unrelated work finish", unrelated.Finished(), false)
}

func TestEpochThatCouldNotBeSealedIsCoveredByTheNext(t *testing.T) {
	for _, method := range []string{"EventCreate", "EventRecord"} {
		t.Run(method, func(t *testing.T) {
			r := newRig(t)
			earlier, later := r.line(), r.line()
			f := r.write(earlier)
			r.sim.Fail(sim.Failure{Method: method})
			r.wantError("ordering", f.Order(later), cuda.ErrUnknown)
			equal(r, "passed", f.Passed(), false)
			r.must(f.Order(later))
			r.write(later)
		})
	}
}

func TestFencesKeepTheLatestOfEachStream(t *testing.T) {
	r := newRig(t)
	a, b := r.line(), r.line()
	passed := r.sealed(b)
	r.must(passed.Wait(context.Background()))
	a1, a2, a3, b1 := r.sealed(a), r.sealed(a), r.sealed(a), r.sealed(b)

	var fences timeline.Fences
	fences.Merge(timeline.Fences{{}, passed, a2, a3, b1, a1})
	equal(r, "the fences are the last of each stream", slices.Equal(fences, timeline.Fences{a3, b1}), true)
}

func TestWaitingForACollectiveSpreadsToLaterWork(t *testing.T) {
	r := newRig(t)
	collectives, second, third := r.line(), r.line(), r.line()
	collectives.Collectives = true
	before, collective := r.sealed(second), r.work(collectives)
	r.must(collective.Order(second))
	after := r.work(second)
	r.must(after.Order(third))
	cases := map[string]struct {
		fence timeline.Fence
		want  bool
	}{
		"the collective":        {collective, true},
		"work before the wait":  {before, false},
		"work after the wait":   {after, true},
		"work that follows it":  {r.work(third), true},
		"an unconnected stream": {r.work(r.line()), false},
	}
	for name, c := range cases {
		equal(r, name, c.fence.Collective(), c.want)
	}
	r.sim.Finish()
	for name, c := range cases {
		equal(r, name+", once the collective has finished", c.fence.Collective(), false)
	}
}

func TestSecondCollectiveOfAStreamIsNotForgottenWithTheFirst(t *testing.T) {
	r := newRig(t)
	collectives, line := r.line(), r.line()
	collectives.Collectives = true
	first := r.work(collectives)
	r.must(first.Order(line))
	defer r.sim.Hold(collectives.Raw)()
	r.must(r.work(collectives).Order(line))
	r.sim.Finish()
	equal(r, "the first has finished", first.Finished(), true)
	equal(r, "later work follows a collective", r.work(line).Collective(), true)
}
