package trace

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/snapshot"
)

func TestPeakNamesTheLines(t *testing.T) {
	tr := mustRead(t, "a 0 1000 0\nf 0\na 0 4194304 0\ncapture 0 1\na 1 1000 1\nend\na 2 67108864 0\nf 2")
	for limit, want := range map[int64]string{0: "[line 7 line 3 line 5] line 4", 40 << 20: "[line 3 line 5] line 4"} {
		peak, err := tr.SnapshotAtPeak(t.Context(), Options{Config: alloc.Config{Driver: sim.New(sim.Config{}), Limit: limit}})
		if peak == nil || errors.Is(err, alloc.ErrOutOfMemory) != (limit > 0) {
			t.Fatalf("with a limit of %d: got %v", limit, err)
		}
		var labels []string
		for _, holder := range peak.All().Holders() {
			labels = append(labels, peak.Site(holder.Site).Label)
		}
		if got := fmt.Sprint(labels, " ", peak.Graphs[0].Name); got != want {
			t.Errorf("with a limit of %d: got %s, want %s", limit, got, want)
		}
	}
}

func TestStepsSurviveASnapshotAndItsTrace(t *testing.T) {
	const text = "a 0 100 0\nstep\na 1 200 0\nf 0\nstep\na 2 300 0\nf 2\nstep\nf 1\n"
	for history, want := range map[int]string{0: text, 4: "a 0 100 0\na 1 200 0\nf 0\nstep\na 2 300 0\nf 2\nstep\nf 1\n"} {
		snap, err := mustRead(t, text).SnapshotAtEnd(t.Context(), Options{Config: alloc.Config{Driver: sim.New(sim.Config{}), History: history}})
		if err != nil || snap.Validate() != nil {
			t.Fatal(err, snap.Validate())
		}
		if again, _, err := FromSnapshot(snap); err != nil || textOf(t, again) != want {
			t.Errorf("with a history of %d: got %q, %v", history, textOf(t, again), err)
		}
	}
}

func TestSnapshotHasTheTracesNumbers(t *testing.T) {
	tr := mustRead(t, "capture 7 5\na 0 1000 5\nend\ncapture 0 5\na 1 2000 5\nend\ncapture 1 5\na 2 67108864 5\nend")
	for range 2 { // the allocator's own ids never repeat
		snap, err := tr.SnapshotAtFailure(t.Context(), Options{Config: alloc.Config{Driver: sim.New(sim.Config{}), Limit: 60 << 20}})
		var named []string
		for _, pool := range snap.Pools[1:] {
			named = append(named, fmt.Sprint(pool.ID, "=", pool.Name))
		}
		f := snap.Failure
		got := fmt.Sprint(named, snap.Pool(7).Requested(), f.Pool, f.Stream, f.Site, " ", snap.Source)
		if want := "[1=pool 1 2=pool 0 7=pool 7] 1000 1 5 line 8 where memory ran out, line 8, with 2 of 3 captures ended"; got != want || snap.Validate() != nil {
			t.Errorf("got %s, want %s; %v", got, want, snap.Validate())
		}
		if !strings.Contains(err.Error(), `pool 1 "pool 1"`) || !strings.Contains(err.Error(), `pool 7 "pool 7"`) {
			t.Errorf("the error is %v", err)
		}
	}
}

func TestReplayOfAHistoryKeepsItsStacksAndEvents(t *testing.T) {
	site := func(name string) snapshot.Site { return snapshot.Site{Frames: []snapshot.Frame{{Function: name}}} }
	tr, _, err := FromSnapshot(&snapshot.Snapshot{Sites: []snapshot.Site{{}, site("brief"), site("weights"), site("logits")}, History: []snapshot.Event{
		{Action: snapshot.Alloc, Addr: 1 << 30, Size: 100, Site: 1}, {Action: snapshot.Free, Addr: 1 << 30, Size: 100},
		{Action: snapshot.Reserve, Size: 1 << 30}, {Action: snapshot.Alloc, Addr: 1 << 30, Size: 32 << 20, Site: 2},
		{Action: snapshot.Alloc, Addr: 2 << 30, Size: 48 << 20, Site: 3},
	}})
	if err != nil {
		t.Fatal(err)
	}
	snap, err := tr.SnapshotAtPeak(t.Context(), Options{Config: alloc.Config{Driver: sim.New(sim.Config{}), Limit: 64 << 20}})
	var stacks []string
	for _, e := range snap.History {
		if e.Action == snapshot.Alloc || e.Action == snapshot.OutOfMemory {
			stacks = append(stacks, snap.Site(e.Site).Frames[0].Function)
		}
	}
	got := fmt.Sprint(stacks, snap.Site(snap.All().Holders()[0].Site), snap.Failure.Site)
	if want := "[brief weights logits] weights (:0) logits (:0)"; got != want || !strings.HasPrefix(err.Error(), "recorded event 5: ") {
		t.Errorf("got %s and %v, want %s at event 5", got, err, want)
	}
}
