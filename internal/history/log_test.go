package history_test

import (
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem/internal/history"
	"github.com/gpumem/gpumem/snapshot"
)

func start(t *testing.T, capacity, writers int) (*history.Log, []history.Writer) {
	log := history.Start(capacity)
	t.Cleanup(log.Stop)
	all := make([]history.Writer, writers)
	for i := range all {
		all[i].Attach(log)
	}
	return log, all
}

// wantLatest checks a log whose events have sizes 1 to total.
func wantLatest(t *testing.T, log *history.Log, capacity, total int) {
	t.Helper()
	events := log.View().Events()
	if len(events) != min(capacity, total) {
		t.Fatalf("got %d events of %d, with room for %d", len(events), total, capacity)
	}
	for i, e := range events {
		if want := int64(total - len(events) + i + 1); e.Size != want || e.Time < events[max(i-1, 0)].Time {
			t.Fatalf("event %d is %+v, want size %d and no step back in time", i, e, want)
		}
	}
}

func TestLogKeepsTheLatestEvents(t *testing.T) {
	for seed := range uint64(40) {
		random := rand.New(rand.NewPCG(seed, 0))
		capacity := 1 + random.IntN(1<<random.IntN(12))
		log, writers := start(t, capacity, 1+random.IntN(20))
		for total := 0; total < 5000; {
			w := &writers[random.IntN(len(writers))]
			for range random.IntN(1 << random.IntN(9)) {
				total++
				w.Add(snapshot.Event{Size: int64(total)})
			}
			if random.IntN(8) == 0 { // its arena goes, and another comes
				w.Attach(nil)
				w.Add(snapshot.Event{Size: -1})
				w.Attach(log)
			}
			wantLatest(t, log, capacity, total)
		}
	}
}

func TestConcurrentWritersLoseNothing(t *testing.T) {
	const each = 2000
	log, writers := start(t, 4*each, 4)
	var all sync.WaitGroup
	for i := range writers {
		all.Go(func() {
			for n := range int64(each) {
				writers[i].Add(snapshot.Event{Stream: snapshot.StreamID(i), Size: n})
			}
		})
	}
	all.Wait()
	var seen [4]int64
	for _, e := range log.View().Events() {
		if e.Size != seen[e.Stream] {
			t.Fatalf("writer %d's event %d comes after %d others", e.Stream, e.Size, seen[e.Stream])
		}
		seen[e.Stream]++
	}
	if seen != [4]int64{each, each, each, each} {
		t.Errorf("got %v events, want %d of each writer", seen, each)
	}
}

func TestFullLogReusesItsMemory(t *testing.T) {
	_, writers := start(t, 1000, 1)
	fill := func() {
		for range 100_000 {
			writers[0].Add(snapshot.Event{})
		}
	}
	if allocs := testing.AllocsPerRun(1, fill); allocs > 200 {
		t.Errorf("100,000 events made %v allocations", allocs)
	}
}

func TestEventsCarryTheTime(t *testing.T) {
	began := time.Now().UnixMicro()
	log, writers := start(t, 1, 1)
	later := time.Now().UnixMicro() + 1
	for deadline := time.Now().Add(5 * time.Second); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		writers[0].Add(snapshot.Event{})
		if at := log.View().Events()[0].Time; at < began || at > time.Now().UnixMicro() {
			t.Fatalf("an event has time %d in a log that began at %d", at, began)
		} else if at >= later {
			return
		}
	}
	t.Error("the clock stands still")
}
