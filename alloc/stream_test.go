package alloc_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/snapshot"
)

// soon returns a context that ends in a moment.
func soon(tb testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(tb.Context(), 5*time.Millisecond)
	tb.Cleanup(cancel)
	return ctx
}

func TestManyCallers(t *testing.T) {
	each(t, alloc.Config{}, func(t *testing.T, f fixture) {
		for range 64 {
			var caller errgroup.Group
			caller.Go(func() error {
				runtime.LockOSThread() // never unlocked, so the next caller has another thread
				s, err := f.Stream(t.Context())
				if err != nil {
					return err
				}
				b, allocErr := s.Alloc(1024 * MiB)
				p, err := b.On(s)
				return errors.Join(allocErr, err,
					s.Do(func(raw cuda.Stream) error { return f.Device.Fill(raw, p, b.Size(), 1) }), b.Free(), s.Release())
			})
			f.Must(caller.Wait())
		}
		stats := f.Stats()
		equal(t, "streams", stats.Streams, 1)
		equal(t, "leases still out", stats.LeasedStreams, 0)
		equal(t, "peak reserved", stats.PeakReserved, 1024*MiB)
		equal(t, "misses", stats.Misses, 1)
	})
}

func TestLeases(t *testing.T) {
	each(t, alloc.Config{MaxStreams: 40}, func(t *testing.T, f fixture) {
		var first alloc.Stream
		handles, ids := map[cuda.Stream]bool{}, map[snapshot.StreamID]bool{}
		for range 40 {
			first = f.Lease()
			handles[f.Raw(first)], ids[first.ID()] = true, true
		}
		equal(t, "distinct handles", len(handles), 40)
		equal(t, "distinct IDs", len(ids), 40)
		wantError(t, "one lease too many", errOf(f.Stream(soon(t))), context.DeadlineExceeded)

		f.capture(first, f.graphPool(), func() {
			capturing, err := first.Capturing()
			f.Must(err)
			equal(t, "capturing", capturing, true)
			wantError(t, "releasing in a capture", first.Release(), alloc.ErrCapturing)
			wantError(t, "waiting in a capture", first.Sync(t.Context()), alloc.ErrCapturing)
			f.churn(first, KiB)
		})

		var next alloc.Stream
		var waiter errgroup.Group
		waiter.Go(func() (err error) { next, err = f.Stream(t.Context()); return err })
		f.Must(first.Release())
		f.Must(waiter.Wait())
		equal(t, "the waiter's stream", next.ID(), first.ID())

		b := f.Alloc(next, KiB)
		f.Fill(next, b, 0)
		wantError(t, "a second release", first.Release(), alloc.ErrReleased)
		wantError(t, "allocating on the old lease", errOf(first.Alloc(KiB)), alloc.ErrReleased)
		wantError(t, "using a buffer on it", errOf(b.On(first)), alloc.ErrReleased)
		wantError(t, "a lease after the second release", errOf(f.Stream(soon(t))), context.DeadlineExceeded)
		f.checkAndFree(next, b)

		waiter.Go(func() error { return errOf(f.Stream(t.Context())) })
		f.Must(f.Close())
		wantError(t, "waiting at Close", waiter.Wait(), alloc.ErrClosed)
	})
}

func TestZeroStream(t *testing.T) {
	var s alloc.Stream
	for call, err := range map[string]error{
		"Alloc":   errOf(s.Alloc(1)),
		"On":      errOf(alloc.Buffer{}.On(s)),
		"Do":      s.Do(nil),
		"Record":  errOf(s.Record()),
		"Release": s.Release(),
		"Scope":   s.Scope(nil),
		"Sync":    s.Sync(t.Context()),
		"Wait":    s.Wait(alloc.Event{}),
	} {
		wantError(t, call, err, alloc.ErrReleased)
	}
	equal(t, "its ID", s.ID(), snapshot.NoStream)
	equal(t, "its allocator", s.Allocator(), nil)
}

func TestLeasingAnIdleStreamMakesNothing(t *testing.T) {
	each(t, alloc.Config{MaxStreams: 1}, func(t *testing.T, f fixture) {
		cycle := func() { f.Must(f.Lease().Release()) }
		for range 100 {
			cycle()
		}
		// The simulator makes allocations of its own.
		if allocs := testing.AllocsPerRun(100, cycle); f.sim == nil {
			equal(t, "Go allocations", allocs, 0)
		}
		equal(t, "streams", f.Stats().Streams, 1)
		atMost(t, "streams made", f.driverCalls("StreamCreateWithPriority"), 1)
		atMost(t, "events made", f.driverCalls("EventCreate"), 32)
	})
	t.Run("instant-driver", func(t *testing.T) {
		d := testdevice.Sim(t, sim.Config{})
		f := open(t, d, alloc.Config{Driver: instantDriver{d.Driver, d.Enter()}})
		equal(t, "Go allocations", testing.AllocsPerRun(1000, func() { f.Must(f.Lease().Release()) }), 0)
	})
}

// instantDriver does nothing to set a thread up or to record an event, so that
// what is left of a call's cost is the allocator's. It serves a thread that is
// already in the context.
type instantDriver struct {
	cuda.Driver
	context cuda.Context
}

func (d instantDriver) CtxGetCurrent() (cuda.Context, error)    { return d.context, nil }
func (instantDriver) EventRecord(cuda.Event, cuda.Stream) error { return nil }
func (instantDriver) EventQuery(cuda.Event) (bool, error)       { return true, nil }

func (instantDriver) ThreadExchangeStreamCaptureMode(mode cuda.CaptureMode) (cuda.CaptureMode, error) {
	return mode, nil
}

func TestPriorities(t *testing.T) {
	each(t, alloc.Config{MaxStreams: 2}, func(t *testing.T, f fixture) {
		var least, greatest int
		f.inContext(func(d cuda.Driver) (err error) { least, greatest, err = d.CtxGetStreamPriorityRange(); return err })
		for _, c := range [][2]int{{0, 0}, {-1, -1}, {-1000, greatest}, {1000, least}, {-1, -1}} {
			s := f.Lease(alloc.Priority(c[0]))
			f.Must(s.Do(func(raw cuda.Stream) error {
				got, err := f.Driver().StreamGetPriority(raw)
				equal(t, fmt.Sprint("the stream for priority ", c[0]), got, c[1])
				return err
			}))
			f.churn(s, 32*MiB)
			f.Must(s.Release())
			atMost(t, "streams", f.Stats().Streams, 2)
		}
	})
}

func TestAdoptedStreams(t *testing.T) {
	each(t, alloc.Config{MaxStreams: 1}, func(t *testing.T, f fixture) {
		ours := f.Lease()
		wantError(t, "adopting our own stream", errOf(f.Adopt(f.Raw(ours))), alloc.ErrBusy)
		foreign, destroy := f.foreignStream()
		defer destroy()
		for _, raw := range []cuda.Stream{foreign, cuda.StreamLegacy, 0} {
			s := f.adopt(raw)
			equal(t, "the adopted handle", f.Raw(s), max(raw, cuda.StreamLegacy))
			wantError(t, "adopting it twice", errOf(f.Adopt(raw)), alloc.ErrBusy)
			b := f.Alloc(s, 32*MiB)
			f.Fill(s, b, 0)
			filled := f.record(s)
			f.Must(errors.Join(s.Release(), ours.Wait(filled)))
			f.checkAndFree(ours, b)
		}
		equal(t, "streams after the releases", f.Stats().Streams, 1)
	})
}

func TestAdoptingComesAndGoesWithoutGrowth(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	for range 500 {
		raw, destroy := f.foreignStream()
		s := f.adopt(raw)
		f.churn(s, 32*MiB)
		f.Must(s.Release())
		destroy()
	}
	equal(t, "peak reserved", f.Stats().PeakReserved, 32*MiB)
	atMost(t, "events", f.sim.Usage().Events, 4)
}

func TestAnyGoroutine(t *testing.T) {
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		if d.Sim != nil {
			d = testdevice.Sim(t, sim.Config{Devices: 3})
		}
		count, err := d.Driver.DeviceGetCount()
		if err != nil {
			t.Fatal(err)
		}
		var all [3]fixture // the third stands for other code
		for i := range all {
			all[i] = open(t, d, alloc.Config{Device: cuda.Device(i % count), MaxStreams: 16})
		}
		var workers errgroup.Group
		for i := range 256 {
			workers.Go(func() error {
				work := func() error { return roundTrip(t.Context(), all[i%2].Allocator, uint32(i)) }
				if i%4 < 2 {
					return work()
				}
				return onOthersThread(d.Driver, []cuda.Context{0, all[2].Context()}[i/4%2], work)
			})
		}
		all[0].Must(workers.Wait())
	})
}

// onOthersThread runs work on a thread that other code has set up, and checks
// that it is left as it was.
func onOthersThread(d cuda.Driver, ctx cuda.Context, work func() error) error {
	runtime.LockOSThread()
	if err := errors.Join(d.CtxSetCurrent(ctx), errOf(d.ThreadExchangeStreamCaptureMode(cuda.CaptureThreadLocal)), work()); err != nil {
		return err
	}
	current, ctxErr := d.CtxGetCurrent()
	mode, modeErr := d.ThreadExchangeStreamCaptureMode(cuda.CaptureGlobal)
	if current != ctx || mode != cuda.CaptureThreadLocal {
		return fmt.Errorf("the thread has context %#x and mode %d, not %#x and thread-local", current, mode, ctx)
	}
	return errors.Join(ctxErr, modeErr)
}

// roundTrip sends bytes through two buffers, yielding between the steps.
func roundTrip(ctx context.Context, a *alloc.Allocator, seed uint32) error {
	s, err := a.Stream(ctx)
	if err != nil {
		return err
	}
	sent, received := testdevice.Pattern(4*KiB, seed), make([]byte, 4*KiB)
	err = s.Scope(func(*alloc.Scope) error {
		var p [2]cuda.DevicePtr
		for i := range p {
			b, err := s.Alloc(4*KiB + int64(seed%5)*MiB)
			if runtime.Gosched(); err != nil {
				return err
			}
			if p[i], err = b.On(s); err != nil {
				return err
			}
		}
		return s.Do(func(raw cuda.Stream) error {
			d := a.Driver()
			return errors.Join(d.MemcpyHtoDAsync(p[0], sent, raw), d.MemcpyAsync(p[1], p[0], 4*KiB, raw), d.MemcpyDtoHAsync(received, p[1], raw))
		})
	})
	if err == nil && !bytes.Equal(sent, received) {
		err = fmt.Errorf("goroutine %d got another's bytes", seed)
	}
	return errors.Join(err, s.Sync(ctx), s.Release())
}

func TestDoRestoresTheThreadAfterAPanic(t *testing.T) {
	each(t, alloc.Config{}, func(t *testing.T, f fixture) {
		s := f.Lease()
		var caller errgroup.Group
		caller.Go(func() error {
			return onOthersThread(f.Driver(), 0, func() error {
				defer func() { equal(t, "the panic", recover(), any(f.Context())) }()
				return s.Do(func(cuda.Stream) error {
					current, _ := f.Driver().CtxGetCurrent()
					panic(current)
				})
			})
		})
		f.Must(caller.Wait())
	})
}
