package alloc_test

import (
	"context"
	"errors"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

func TestEventsMarkAPointInTheWork(t *testing.T) {
	each(t, alloc.Config{}, func(t *testing.T, f fixture) {
		s, u := f.Lease(), f.Lease()
		b := f.Alloc(s, MiB)
		early := f.record(s)
		resume := f.Hold(s)
		f.Fill(s, b, 0)
		late := f.record(s)

		noHostWait(t, resume, func() { f.Must(early.Wait(t.Context())) })
		equal(t, "the early event is done", f.done(early), true)
		equal(t, "the late event is done", f.done(late), false)
		wantError(t, "waiting for the event", late.Wait(soon(t)), context.DeadlineExceeded)
		wantError(t, "waiting for the stream", s.Sync(soon(t)), context.DeadlineExceeded)

		f.Must(errors.Join(s.Release(), u.Wait(late)))
		f.checkAndFree(u, b)
		wantError(t, "waiting for a stream behind it", u.Sync(soon(t)), context.DeadlineExceeded)
		resume()
		f.Must(errors.Join(late.Wait(context.Background()), u.Sync(t.Context())))

		again := f.Lease()
		f.Hold(again)
		equal(t, "a new event of the next lease is done", f.done(f.record(again)), false)
		equal(t, "the old one still is", f.done(late), true)

		var zero alloc.Event
		equal(t, "the zero Event is done", f.done(zero), true)
		f.Must(errors.Join(zero.Wait(t.Context()), u.Wait(zero)))
	})
}

func TestEventsNeedNoClosing(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	s := f.Lease()
	for range 2000 {
		f.record(s)
	}
	atMost(t, "the driver's events", f.sim.Usage().Events, 32)
}

func TestEventOfAnotherDevice(t *testing.T) {
	for name, lease := range map[string]func(fixture) alloc.Stream{
		"ours":   func(f fixture) alloc.Stream { return f.Lease() },
		"legacy": func(f fixture) alloc.Stream { return f.adopt(cuda.StreamLegacy) },
	} {
		t.Run(name, func(t *testing.T) {
			d := testdevice.Sim(t, sim.Config{Devices: 2})
			first, second := open(t, d, alloc.Config{}), open(t, d, alloc.Config{Device: 1})
			s, u := first.Lease(), lease(second)
			resume := first.Hold(s)
			first.Must(u.Wait(first.record(s)))
			behind := second.record(u)
			equal(t, "done before the event it waits for", second.done(behind), false)
			resume()
			equal(t, "done after it", second.done(behind), true)
		})
	}
}
