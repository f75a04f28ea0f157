package alloc_test

import (
	"context"
	"errors"
	"log/slog"
	"runtime"
	"testing"
	"time"

	"go.uber.org/atomic"
	"golang.org/x/sync/errgroup"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

func TestEveryCallAfterCloseFails(t *testing.T) {
	each(t, alloc.Config{}, func(t *testing.T, f fixture) {
		s, pool, host, ctx := f.Lease(), f.pool("p", alloc.Sleepable()), f.pin(KiB), t.Context()
		b := f.Alloc(s, KiB)
		address, event := f.On(s, b), f.record(s)
		f.Must(f.FreeAddress(f.On(s, f.Alloc(s, KiB)))) // so that its fast path is ready
		if f.Close() == nil {
			t.Error("Close reported no leak")
		}
		for call, err := range map[string]error{
			"Close":               f.Close(),
			"Adopt":               errOf(f.Adopt(cuda.StreamLegacy)),
			"AllocPinned":         errOf(f.AllocPinned(1)),
			"Available":           errOf(f.Available()),
			"Do":                  f.Do(func() error { return nil }),
			"FreeAddress":         f.FreeAddress(address),
			"Import":              errOf(f.Import(alloc.Export{})),
			"Lookup":              errOf(f.Lookup(address)),
			"NewPool":             errOf(f.NewPool("q")),
			"Reserve":             f.Reserve(MiB),
			"SetHistory":          f.SetHistory(1),
			"SetLimit":            f.SetLimit(MiB),
			"SetStacks":           f.SetStacks(alloc.AllStacks),
			"Stream":              errOf(f.Stream(ctx)),
			"Trim":                errOf(f.Trim(0)),
			"TrimPinned":          errOf(f.TrimPinned(0)),
			"Buffer.Export":       errOf(b.Export()),
			"Buffer.Free":         b.Free(),
			"Buffer.On":           errOf(b.On(s)),
			"Buffer.SetLabel":     b.SetLabel("x"),
			"Event.Done":          errOf(event.Done()),
			"Event.Wait":          event.Wait(ctx),
			"Pinned.Bytes":        errOf(host.Bytes()),
			"Pinned.Free":         host.Free(),
			"Pinned.On":           errOf(host.On(s)),
			"Pool.Alloc":          errOf(pool.Alloc(s, 1)),
			"Pool.Close":          pool.Close(),
			"Pool.SetLimit":       pool.SetLimit(1),
			"Pool.Share":          errOf(pool.Share()),
			"Pool.Sleep":          pool.Sleep(ctx, alloc.KeepContents),
			"Pool.Wake":           pool.Wake(),
			"Stream.Alloc":        errOf(s.Alloc(1)),
			"Stream.AllocAligned": errOf(s.AllocAligned(1, KiB)),
			"Stream.Capturing":    errOf(s.Capturing()),
			"Stream.Do":           s.Do(func(cuda.Stream) error { return nil }),
			"Stream.Record":       errOf(s.Record()),
			"Stream.Release":      s.Release(),
			"Stream.Scope":        s.Scope(func(*alloc.Scope) error { return nil }),
			"Stream.Sync":         s.Sync(ctx),
			"Stream.Wait":         s.Wait(event),
		} {
			wantError(t, call, err, alloc.ErrClosed)
		}
		f.ResetPeaks()
		equal(t, "reserved in Stats", f.Stats().Reserved+f.Stats().PinnedReserved+pool.Stats().Reserved, 0)
		equal(t, "segments", len(f.Snapshot().Segments), 0)
	})
}

func TestCloseWaitsForWork(t *testing.T) {
	d := testdevice.Sim(t, sim.Config{Lazy: true})
	f := open(t, d, alloc.Config{})
	raw, destroy := f.foreignStream()
	ours, idle, adopted := f.Lease(), f.Lease(), f.adopt(raw)
	for _, s := range []alloc.Stream{ours, idle, adopted} {
		f.churn(s, 32*MiB)
	}
	f.Must(errors.Join(idle.Release(), adopted.Release()))
	destroy()
	f.Must(f.Close())
	d.Sim.Finish()
	f.Must(errors.Join(d.Sim.Err(), d.Sim.Leaks()))
}

// A server shuts down while its handlers are still at work.
func TestCloseRacesWithEveryKindOfCall(t *testing.T) {
	ctx := context.Background()
	free := func(b alloc.Buffer, err error) error { return errors.Join(err, b.Free()) }
	jobs := []func(*alloc.Allocator, alloc.Stream) error{
		func(_ *alloc.Allocator, s alloc.Stream) error { return free(s.Alloc(40 * MiB)) },
		func(_ *alloc.Allocator, s alloc.Stream) error { return errors.Join(errOf(s.Record()), s.Sync(ctx)) },
		func(a *alloc.Allocator, _ alloc.Stream) error { a.Snapshot(); return errOf(a.Trim(0)) },
		func(a *alloc.Allocator, _ alloc.Stream) error { a.Stats(); return a.SetHistory(10) },
		func(a *alloc.Allocator, s alloc.Stream) error {
			p, err := a.AllocPinned(3 * MiB)
			return errors.Join(err, errOf(p.On(s)), p.Free())
		},
		func(a *alloc.Allocator, s alloc.Stream) error {
			pool, err := a.NewPool("plain", alloc.PlainSegments())
			if err != nil {
				return err
			}
			return errors.Join(free(pool.Alloc(s, MiB)), pool.Close())
		},
		func(a *alloc.Allocator, s alloc.Stream) error {
			pool, err := a.NewPool("sleeper", alloc.Sleepable())
			if err != nil {
				return err
			}
			b, err := pool.Alloc(s, KiB)
			return errors.Join(err, pool.Sleep(ctx, alloc.KeepContents), pool.Wake(), b.Free(), pool.Close())
		},
	}
	for round := range int64(60) {
		d := testdevice.Sim(t, sim.Config{})
		f := open(t, d, alloc.Config{PinnedCache: -1, MaxStreams: 6, Logger: slog.New(slog.DiscardHandler)})
		var calls atomic.Int64
		ready := make(chan struct{})
		d.Sim.SetHook(func(string) {
			if calls.Inc() == 1+17*round {
				close(ready)
			}
			runtime.Gosched()
		})
		var workers errgroup.Group
		for _, job := range jobs {
			workers.Go(func() error {
				for {
					s, err := f.Stream(ctx, alloc.Priority(-int(calls.Load()%3)))
					if err == nil {
						err = errors.Join(job(f.Allocator, s), s.Release())
					}
					if err != nil {
						return besidesClosed(err)
					}
				}
			})
		}
		<-ready
		if err := errors.Join(besidesClosed(f.Close()), workers.Wait(), d.Sim.Err(), d.Sim.Leaks()); err != nil {
			t.Fatalf("round %d: %v", round, err)
		}
	}
}

// besidesClosed returns those of some joined errors that Close does not explain.
func besidesClosed(err error) (rest error) {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		for _, err := range joined.Unwrap() {
			rest = errors.Join(rest, besidesClosed(err))
		}
		return rest
	}
	if _, leak := errors.AsType[*alloc.LeakError](err); leak || errors.Is(err, alloc.ErrClosed) {
		return nil
	}
	return err
}

func TestCloseLeavesNoGoroutine(t *testing.T) {
	before := runtime.NumGoroutine()
	f := openSim(t, sim.Config{Lazy: true}, alloc.Config{History: 10, PinnedCache: -1})
	s := f.Lease()
	dst, src := f.Alloc(s, MiB), f.pin(MiB)
	f.Must(errors.Join(f.SetHistory(20), upload(s, dst, src), src.Free(), dst.Free(), f.Close()))
	eventually(t, "its goroutines have ended", func() bool { return runtime.NumGoroutine() <= before })
}

func TestCloseDuringAnotherGoroutinesSync(t *testing.T) {
	f := openSim(t, sim.Config{Lazy: true}, alloc.Config{})
	s := f.Lease()
	f.churn(s, KiB)
	var closer errgroup.Group
	f.sim.SetHook(func(method string) {
		if method == "EventSynchronize" {
			f.sim.SetHook(nil)
			closer.Go(f.Close)
			time.Sleep(20 * time.Millisecond) // Close may finish, or wait for this call
		}
	})
	f.Must(besidesClosed(s.Sync(context.Background())))
	f.Must(closer.Wait())
	f.Must(f.sim.Leaks())
}
