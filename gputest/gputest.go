// Package gputest tests your own GPU code with no GPU.
//
// [Open] gives a test an allocator on the simulated device of package sim, and
// fails the test if its code leaks, races or touches memory that it should not.
// The simulator runs no PTX: stand in for each kernel with [sim.Driver.Register],
// or only declare its reads and writes with [sim.Driver.Enqueue].
package gputest

import (
	"cmp"
	"log/slog"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

// pollsToWait is how many queries of unfinished work amount to waiting for it.
const pollsToWait = 64

// Device is an allocator and the simulated device under it.
type Device struct {
	*alloc.Allocator
	// Sim is nil if the test gave [Open] a driver that is not simulated.
	Sim *sim.Driver

	tb testing.TB
}

// Open opens an allocator, and closes it after the test's own cleanups. The test
// then fails on a race, a bad access, a buffer that was never freed, which is
// named by its call site, a lease that was never released, or a driver resource
// that was never destroyed. Leave the closing to Open.
//
// If config.Driver is nil, the device is as slow as a GPU may be: work stays
// queued until something waits for it. For another machine, pass a [*sim.Driver]
// that no other allocator uses, or a driver that embeds one. On a real driver, only
// buffers and leases are checked.
func Open(tb testing.TB, config alloc.Config) *Device {
	tb.Helper()
	d := &Device{tb: tb}
	if config.Driver == nil {
		// A simulator that is not lazy would hide races: when the allocator looks for
		// idle memory it sees the work finished, and that orders it before all later
		// work, which on a GPU is luck.
		config.Driver = sim.New(sim.Config{Lazy: true})
	}
	if simulated, ok := config.Driver.(interface{ Simulator() *sim.Driver }); ok {
		d.Sim = simulated.Simulator()
		d.Sim.FinishWhenPolled(pollsToWait)
	}
	config.Stacks = cmp.Or(config.Stacks, alloc.AllStacks)
	if config.Logger == nil {
		config.Logger = slog.New(slog.NewTextHandler(tb.Output(), nil))
	}
	var err error
	if d.Allocator, err = alloc.Open(config); err != nil {
		tb.Fatalf("gputest: %v", err)
	}
	tb.Cleanup(d.check)
	return d
}

func (d *Device) check() {
	d.tb.Helper()
	if n := d.Stats().LeasedStreams; n > 0 {
		d.tb.Errorf("gputest: stream leases never released: %d", n)
	}
	errs := []error{d.Close()}
	if d.Sim != nil {
		d.Sim.Finish()
		errs = append(errs, d.Sim.Err(), d.Sim.Leaks())
	}
	for _, err := range errs {
		if err != nil {
			d.tb.Errorf("gputest: %v", err)
		}
	}
}

// Lease leases a stream that is released when the test ends, if it was not before.
func (d *Device) Lease(options ...alloc.StreamOption) alloc.Stream {
	d.tb.Helper()
	s, err := d.Stream(d.tb.Context(), options...)
	if err != nil {
		d.tb.Fatalf("gputest: %v", err)
	}
	d.tb.Cleanup(func() { _ = s.Release() }) // check reports a lease that stays
	return s
}

// Hold acts as a long kernel on s: later work on it does not run until resume is
// called or the test ends. It needs the simulated device.
func (d *Device) Hold(s alloc.Stream) (resume func()) {
	d.tb.Helper()
	if d.Sim == nil {
		d.tb.Fatal("gputest: Hold needs the simulated device")
	}
	err := s.Do(func(raw cuda.Stream) error {
		resume = d.Sim.Hold(raw)
		return nil
	})
	if err != nil {
		d.tb.Fatalf("gputest: %v", err)
	}
	d.tb.Cleanup(resume)
	return resume
}
