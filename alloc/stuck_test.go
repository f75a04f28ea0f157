package alloc_test

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"testing"
	"time"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda/sim"
)

// freedBehindAHold returns a new stream that has freed size bytes, and that runs nothing until resume.
func (f fixture) freedBehindAHold(size int64, options ...alloc.StreamOption) (s alloc.Stream, resume func()) {
	f.tb.Helper()
	s = f.Lease(options...)
	resume = f.Hold(s)
	f.churn(s, size)
	return s, resume
}

// whenWaiting runs then once, on another goroutine, when the host first waits for the device.
func (f fixture) whenWaiting(then func()) (done <-chan struct{}) {
	finished := make(chan struct{})
	var begun atomic.Bool
	f.sim.SetHook(func(call string) {
		if call == "EventSynchronize" && !begun.Swap(true) {
			go func() {
				defer close(finished)
				then()
			}()
		}
	})
	return finished
}

func (f fixture) tryCapture(ctx context.Context, s alloc.Stream, size int64) error {
	g, err := capture.Run(ctx, s, f.graphPool(), func(*capture.Scope) error {
		b, err := s.Alloc(size)
		return errors.Join(err, b.Free())
	})
	if err != nil {
		return err
	}
	return g.Close()
}

func TestBorrowingWaitsForAsFewStreamsAsWillDo(t *testing.T) {
	for _, how := range []string{"freed there", "used there"} {
		f := openSim(t, sim.Config{Memory: GiB, Lazy: true}, alloc.Config{})
		s, stuck, healthy := f.Lease(), f.Lease(), f.Lease()
		resume := f.Hold(stuck)
		for _, c := range []struct {
			user alloc.Stream
			size int64
		}{{stuck, 32 * MiB}, {healthy, 880 * MiB}} {
			owner := c.user
			if how == "used there" {
				owner = s
			}
			b := f.Alloc(owner, c.size)
			f.Fill(c.user, b, 1)
			f.Free(b)
		}
		noHostWait(t, resume, func() {
			f.churn(s, 512*MiB)
			f.Sync(s)
		})
		resume()
	}
}

func TestHostWaitEndsAsSoonAsEnoughHasCome(t *testing.T) {
	for _, stuckSize := range []int64{32 * MiB, 560 * MiB} { // the second looks the better bet
		f := openSim(t, sim.Config{Memory: GiB, Lazy: true}, alloc.Config{})
		_, resume := f.freedBehindAHold(stuckSize)
		f.churn(f.Lease(), 992*MiB-stuckSize)
		noHostWait(t, resume, func() { f.Must(f.tryCapture(context.Background(), f.Lease(), 384*MiB)) })
		resume()
	}
}

func TestContextEndsAWaitForMemory(t *testing.T) {
	f := openSim(t, sim.Config{Memory: GiB}, alloc.Config{})
	s, weights := f.Lease(), f.pool("weights", alloc.Sleepable())
	w := f.allocIn(weights, s, 512*MiB)
	f.Must(weights.Sleep(t.Context(), alloc.DiscardContents))
	_, resume := f.freedBehindAHold(896 * MiB)
	for name, call := range map[string]func(context.Context) error{
		"a capture": func(ctx context.Context) error { return f.tryCapture(ctx, s, 512*MiB) },
		"a wake":    weights.WakeContext,
		"Close":     f.CloseContext,
	} {
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		noHostWait(t, resume, func() { wantError(t, name, call(ctx), context.DeadlineExceeded) })
		cancel()
	}
	resume()
	f.Must(weights.WakeContext(t.Context()))
	f.Free(w)
	f.Must(f.CloseContext(t.Context()))
}

func TestWaitsThatTimeOutLeaveNothingBehind(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	s, resume := f.freedBehindAHold(MiB)
	before := runtime.NumGoroutine()
	for range 100 {
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Microsecond)
		wantError(t, "Sync", s.Sync(ctx), context.DeadlineExceeded)
		cancel()
	}
	atMost(t, "goroutines left behind", runtime.NumGoroutine()-before, 5) // the timers' own may still be ending
	resume()
	f.Must(s.Sync(t.Context()))
}

// Each holder keeps 512 MiB of a device of 1 GiB from a request for 640.
func TestHopelessRequestWaitsForNothingAndKeepsTheCache(t *testing.T) {
	const size = 512 * MiB
	for name, hold := range map[string]func(f fixture, s alloc.Stream) (letGo func()){
		"a live buffer": func(f fixture, s alloc.Stream) func() {
			b := f.Alloc(s, size)
			return func() { f.Free(b) }
		},
		"a graph's scratch": func(f fixture, s alloc.Stream) func() {
			f.capture(s, f.graphPool(), func() { f.churn(s, size) })
			return func() {}
		},
		"a graph's freed input": func(f fixture, s alloc.Stream) func() {
			b := f.Alloc(s, size)
			f.capture(s, f.graphPool(), func() { f.Fill(s, b, 1) })
			f.Free(b)
			return func() {}
		},
		"a reservation": func(f fixture, _ alloc.Stream) func() {
			f.Must(f.graphPool().Reserve(size))
			return func() {}
		},
		"a collective": func(f fixture, _ alloc.Stream) func() {
			_, resume := f.freedBehindAHold(size, alloc.Collectives())
			return resume
		},
	} {
		t.Run(name, func(t *testing.T) {
			hooks := 0
			f := openSim(t, sim.Config{Memory: GiB, Lazy: true}, alloc.Config{OnOutOfMemory: func(int64) { hooks++ }})
			s := f.Lease()
			defer hold(f, s)()
			_, resume := f.freedBehindAHold(64 * MiB)
			f.churn(s, 256*MiB)
			before, waits := f.Stats().Reserved, f.sim.Calls("StreamWaitEvent")
			noHostWait(t, resume, func() { f.wantOutOfMemory(s.Alloc(640 * MiB)) })
			equal(t, "reserved", f.Stats().Reserved, before)
			equal(t, "waits on the device", f.sim.Calls("StreamWaitEvent"), waits)
			equal(t, "calls of the hook", hooks, 1)
			resume()
		})
	}
}

func TestMemoryThatARequestWaitsForIsItsOwn(t *testing.T) {
	f := openSim(t, sim.Config{Memory: GiB}, alloc.Config{})
	busy, resume := f.freedBehindAHold(768 * MiB)
	var taken alloc.Buffer
	done := f.whenWaiting(func() {
		time.AfterFunc(10*time.Millisecond, resume)
		taken, _ = busy.Alloc(768 * MiB) // this must wait its turn, and may then fail
	})
	f.Must(f.tryCapture(context.Background(), f.Lease(), 384*MiB))
	<-done
	f.Free(taken)
}

func TestClaimOnAStuckStreamDoesNotLastForEver(t *testing.T) {
	f := openSim(t, sim.Config{Memory: GiB}, alloc.Config{})
	stuck, resume := f.freedBehindAHold(768 * MiB)
	done := f.whenWaiting(func() {
		defer resume()
		b, err := stuck.Alloc(768 * MiB)
		if err := errors.Join(err, b.Free()); err != nil {
			t.Error(err)
		}
	})
	f.Must(f.tryCapture(context.Background(), f.Lease(), 384*MiB))
	<-done
}

func TestWakeWaitsForNoOtherStreamAndNamesItsPool(t *testing.T) {
	f := openSim(t, sim.Config{Memory: GiB}, alloc.Config{PinnedCache: -1})
	s, weights := f.Lease(), f.pool("weights", alloc.Sleepable())
	w := f.allocIn(weights, s, 64*MiB)
	f.Fill(s, w, 1)
	f.Must(weights.Sleep(t.Context(), alloc.KeepContents))
	rest := f.Alloc(s, 992*MiB)
	equal(t, "the pool that failed", f.outOfMemory(alloc.Buffer{}, weights.Wake()).Pool, weights.ID())
	f.Free(rest)
	f.Sync(s)
	_, resume := f.freedBehindAHold(MiB)
	noHostWait(t, resume, func() { f.Must(weights.Wake()) })
	resume()
	f.Check(s, w, 1)
	f.Free(w)
}

func TestHitDoesNotWaitForAnotherStreamsMiss(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	hot, cold, s := f.Lease(), f.Lease(), f.Lease()
	kept := f.Alloc(hot, 256)
	f.Must(f.FreeAddress(f.On(hot, f.Alloc(hot, 256))))
	hits := func() {
		inDriver, leave, left := make(chan struct{}), make(chan struct{}), make(chan error)
		var once atomic.Bool
		f.sim.SetHook(func(call string) {
			if call == "MemMap" && !once.Swap(true) {
				close(inDriver)
				<-leave
			}
		})
		go func() {
			b, err := cold.Alloc(f.Stats().Reserved + GiB)
			left <- errors.Join(err, b.Free())
		}()
		<-inDriver
		resume := sync.OnceFunc(func() { close(leave) })
		noHostWait(t, resume, func() {
			f.churn(hot, 4*KiB)
			f.churn(s, 4*KiB)
			f.Must(f.FreeAddress(f.On(hot, f.Alloc(hot, 256))))
		})
		resume()
		f.Must(<-left)
	}
	inner := f.Alloc(s, 256)
	hits()
	f.capture(s, f.graphPool(), func() {
		f.churn(s, 4*KiB)
		hits()
	})
	f.Free(kept, inner)
}
