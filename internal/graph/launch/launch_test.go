package launch

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

func TestAWaitIsLoggedOnceAndEndsWithTheWorkOrTheContext(t *testing.T) {
	for _, c := range []struct {
		work, timeout time.Duration
		want          error
		warnings      int
	}{
		{Patience * 3 / 4, time.Hour, nil, 0},
		{10 * Patience, time.Hour, nil, 1},
		{10 * Patience, Patience / 2, context.DeadlineExceeded, 0},
		{10 * Patience, 2 * Patience, context.DeadlineExceeded, 1},
	} {
		synctest.Test(t, func(t *testing.T) {
			var logged strings.Builder
			device := timeline.NewDevice(nil, 0, 0, slog.New(slog.NewTextHandler(&logged, nil)))
			turn, lent, waiting := NewTurn(), new(timeline.Timeline), device.NewTimeline(1, 0, timeline.Traits{})
			go func() {
				_ = turn.Take(t.Context(), "", lent)
				defer turn.Give()
				_ = turn.Eager(lent, func() error { time.Sleep(c.work); return nil })
			}()
			synctest.Wait()
			ctx, cancel := context.WithTimeout(t.Context(), c.timeout)
			defer cancel()
			err := turn.Take(ctx, "decode", waiting)
			if warnings := strings.Count(logged.String(), "pool=decode"); !errors.Is(err, c.want) || warnings != c.warnings {
				t.Errorf("%+v: got error %v and %d warnings", c, err, warnings)
			}
			time.Sleep(c.work)
			if len(waits.all) != 0 {
				t.Error("the wait is still listed")
			}
		})
	}
}

func TestEagerWorkIsKnownByGoroutineOrStream(t *testing.T) {
	turn, stream := NewTurn(), new(timeline.Timeline)
	if err := turn.Take(t.Context(), "", stream); err != nil {
		t.Fatal(err)
	}
	defer turn.Give()
	_ = turn.Eager(stream, func() error {
		errs := make(chan error, 2)
		errs <- turn.Take(t.Context(), "", new(timeline.Timeline))
		go func() { errs <- turn.Take(t.Context(), "", stream) }()
		for range cap(errs) {
			if err := <-errs; !errors.Is(err, errCycle) {
				t.Errorf("got error %v, want %v", err, errCycle)
			}
		}
		return nil
	})
}

func TestOutputsAreValidUntilAnotherLaunch(t *testing.T) {
	order, line := new(Order), timeline.NewDevice(nil, 0, 0, nil).NewTimeline(1, 0, timeline.Traits{})
	first, second := &Member{Order: order}, &Member{Order: order}
	for i, step := range []struct {
		do                      func() error
		firstStale, secondStale bool
	}{
		{func() error { return first.Begin(line) }, false, true},
		{func() error { second.Join(); return nil }, false, false},
		{func() error { return second.Begin(line) }, true, false},
		{func() error { return first.Begin(line) }, false, true},
	} {
		if err := step.do(); err != nil {
			t.Fatal(err)
		}
		if errors.Is(first.Admit(line), fault.ErrTransient) != step.firstStale || errors.Is(second.Admit(line), fault.ErrTransient) != step.secondStale {
			t.Errorf("after step %d the wrong outputs are refused", i)
		}
	}
}

// BenchmarkTurn is what a launch pays for its turn, with and without eager work.
func BenchmarkTurn(b *testing.B) {
	for name, calls := range map[string]int{"whole": 0, "pieces": 1} {
		b.Run(name, func(b *testing.B) {
			turn, stream := NewTurn(), new(timeline.Timeline)
			for b.Loop() {
				_ = turn.Take(b.Context(), "", stream)
				for range calls {
					_ = turn.Eager(stream, func() error { return nil })
				}
				turn.Give()
			}
		})
	}
}
