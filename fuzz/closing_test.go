package fuzz

import (
	"context"
	"errors"
	"log/slog"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
)

// TestCloseAmongCallers closes the allocator under goroutines that are calling it.
// They may see it closed and nothing worse, and the driver gets everything back.
func TestCloseAmongCallers(t *testing.T) {
	for round, start := 0, time.Now(); !t.Failed() && (*duration == 0 && round < 30 || time.Since(start) < *duration); round++ {
		d := sim.New(sim.Config{Lazy: true, NoVirtualMemory: round%4 == 3})
		d.SetHook(func(string) { runtime.Gosched() })
		a, err := alloc.Open(alloc.Config{Driver: d, PinnedCache: -1, Logger: slog.New(slog.DiscardHandler)})
		if err != nil {
			t.Fatal(err)
		}
		var options []alloc.StreamOption
		if round%3 == 2 {
			options = append(options, alloc.UndeclaredUses())
		}
		var group sync.WaitGroup
		for range 3 {
			group.Go(func() {
				err := error(nil)
				for err == nil {
					err = useEverything(a, options...)
				}
				testalloc.WantError(t, "calling a closing allocator", err, alloc.ErrClosed)
			})
		}
		time.Sleep(time.Duration(round%30) * 50 * time.Microsecond)
		for err = a.Close(); errors.Is(err, alloc.ErrBusy); err = a.Close() {
			runtime.Gosched()
		}
		if _, leak := errors.AsType[*alloc.LeakError](err); err != nil && !leak {
			t.Errorf("Close: %v", err)
		}
		group.Wait()
		if err := errors.Join(d.Err(), d.Leaks()); err != nil {
			t.Errorf("round %d: %v", round, err)
		}
	}
}

// useEverything makes one of each kind of thing, and gives it up again.
func useEverything(a *alloc.Allocator, options ...alloc.StreamOption) (err error) {
	var (
		ctx    = context.Background()
		s      alloc.Stream
		eager  *alloc.Pool
		graphs *capture.Pool
		g      *capture.Graph
		b, out alloc.Buffer
		pinned alloc.Pinned
		cache  alloc.Elastic
	)
	for _, call := range []func(){
		func() { s, err = a.Stream(ctx, options...) },
		func() { eager, err = a.NewPool("eager", alloc.Sleepable()) },
		func() { b, err = eager.Alloc(s, 4*kiB) },
		func() { pinned, err = a.AllocPinned(4 * kiB) },
		func() { _, err = pinned.On(s) },
		func() {
			if cache, err = eager.AllocElastic(s, 8*miB); err == nil {
				err = errors.Join(cache.Grow(s, 4*miB), cache.GiveBack(0, 4*miB), cache.Free())
			} else if errors.Is(err, alloc.ErrUnsupported) {
				err = nil
			}
		},
		func() { graphs, err = capture.NewPool(a, "graphs") },
		func() {
			g, err = capture.Run(ctx, s, graphs, func(c *capture.Scope) (err error) {
				out, err = s.Alloc(20 * miB)
				return errors.Join(err, c.Keep(b))
			})
		},
		func() { err = g.Launch(s) },
		func() {
			if err = eager.Sleep(ctx, alloc.KeepContents); errors.Is(err, alloc.ErrUnsupported) {
				err = nil
			}
		},
		func() { err = eager.Wake() },
		func() {
			err = errors.Join(b.Free(), out.Free(), pinned.Free(), g.Close(), graphs.Close(), eager.Close())
		},
		func() { err = s.Sync(ctx) },
		func() { _, err = a.Trim(0) },
		func() { err = a.Synchronize() },
		func() { err = s.Release() },
	} {
		if call(); err != nil {
			break
		}
	}
	return err
}
