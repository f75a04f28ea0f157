package launch

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// hold takes a turn on a new goroutine, and makes eager calls of the given lengths.
func hold(t *testing.T, turn *Turn, calls ...time.Duration) {
	go func() {
		stream := new(timeline.Timeline)
		if err := turn.Take(stream); err != nil {
			t.Error(err)
			return
		}
		defer turn.Give()
		for _, length := range calls {
			_ = turn.Eager(stream, func() error { time.Sleep(length); return nil })
		}
	}()
	synctest.Wait()
}

func TestPatienceIsForOneEagerCall(t *testing.T) {
	short := Patience * 3 / 4
	for want, calls := range map[error][]time.Duration{nil: {short, short, short}, errStalled: {short, 2 * Patience}} {
		synctest.Test(t, func(t *testing.T) {
			turn := NewTurn()
			hold(t, turn, calls...)
			if err := turn.Take(new(timeline.Timeline)); !errors.Is(err, want) {
				t.Errorf("behind calls of %v: got error %v, want %v", calls, err, want)
			}
			time.Sleep(3 * Patience)
			if len(waits.all) != 0 {
				t.Error("the wait is still listed")
			}
		})
	}
}

func TestEagerWorkIsKnownByGoroutineOrStream(t *testing.T) {
	turn, stream := NewTurn(), new(timeline.Timeline)
	if err := turn.Take(stream); err != nil {
		t.Fatal(err)
	}
	defer turn.Give()
	_ = turn.Eager(stream, func() error {
		errs := make(chan error, 2)
		errs <- turn.Take(new(timeline.Timeline))
		go func() { errs <- turn.Take(stream) }()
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
				_ = turn.Take(stream)
				for range calls {
					_ = turn.Eager(stream, func() error { return nil })
				}
				turn.Give()
			}
		})
	}
}
