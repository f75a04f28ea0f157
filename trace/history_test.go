package trace

import (
	"errors"
	"strings"
	"sync"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/snapfile"
)

func openFixture(t *testing.T) *testalloc.Fixture {
	return testalloc.Open(t, testdevice.Sim(t, sim.Config{}), alloc.Config{})
}

func mustRecord(f *testalloc.Fixture, maxEvents int) *Recorder {
	r, err := Record(f.Allocator, maxEvents)
	f.Must(err)
	return r
}

// wantRecorded stops r, and checks its trace's text and that it replays.
func wantRecorded(t *testing.T, r *Recorder, want string) {
	t.Helper()
	tr, err := r.Stop()
	if err != nil {
		t.Fatal(err)
	}
	if got := strings.ReplaceAll(strings.TrimSpace(textOf(t, tr)), "\n", "; "); got != want {
		t.Errorf("recorded %s\nand want %s", got, want)
	}
	replay(t, nil, tr, Options{Passes: 2, Verify: true})
}

func TestRecordEveryAction(t *testing.T) {
	f := openFixture(t)
	s, other := f.Lease(), f.Lease()
	freed, kept := f.Alloc(s, 100), f.Alloc(s, 200)
	r := mustRecord(f, 1000)

	f.On(other, freed)
	f.Free(freed)
	pool, err := capture.NewPool(f.Allocator, "decode")
	f.Must(err)
	var output alloc.Buffer
	g, err := capture.Run(t.Context(), s, pool, func(*capture.Scope) error {
		f.Free(f.Alloc(s, 300))
		output = f.Alloc(s, 400)
		return nil
	})
	f.Must(err)
	f.Must(g.Launch(other))
	f.Sync(other)
	f.Free(output)
	f.Must(errors.Join(g.Close(), pool.Close()))
	_, err = f.Trim(mib)
	f.Must(err)

	wantRecorded(t, r, "a 0 100 0; a 1 200 0; u 0 1; f 0; capture 1 0; a 2 300 0; f 2; a 3 400 0; end; launch 0 1; sync 1; f 3; destroy 0; close 1; empty 1048576")
	f.Free(kept)
}

func TestRecordOverlappingCaptures(t *testing.T) {
	f := openFixture(t)
	s, other := f.Lease(), f.Lease()
	r := mustRecord(f, 1000)
	eager, err := f.NewPool("weights")
	f.Must(err)
	within := func(s alloc.Stream, body func()) {
		pool, err := capture.NewPool(f.Allocator, "")
		f.Must(err)
		_, err = capture.Run(t.Context(), s, pool, func(*capture.Scope) error { body(); return nil })
		f.Must(err)
	}
	var weights alloc.Buffer
	within(s, func() {
		b := f.Alloc(s, 1)
		weights, err = eager.Alloc(s, 2)
		f.Must(err)
		within(other, func() { f.Free(f.Alloc(other, 3)) })
		f.Free(b)
	})
	wantRecorded(t, r, "capture 1 0; a 0 1 0; a 1 2 1; f 0; end; capture 2 2; a 2 3 2; f 2; end")
	f.Free(weights)
}

func TestRecordWhileGoroutinesRun(t *testing.T) {
	f := openFixture(t)
	r := mustRecord(f, 1<<20)
	const goroutines, each = 4, 500
	var group sync.WaitGroup
	for range goroutines {
		s := f.Lease()
		group.Go(func() {
			for i := range int64(each) {
				b, err := s.Alloc((i + 1) << 14)
				if err := errors.Join(err, b.Free()); err != nil {
					t.Error(err)
				}
			}
		})
	}
	group.Wait()
	tr, err := r.Stop()
	if f.Must(err); tr.Calls() != 2*goroutines*each {
		t.Errorf("recorded %d calls, want %d", tr.Calls(), 2*goroutines*each)
	}
}

func TestRecordAdmitsLostEvents(t *testing.T) {
	f := openFixture(t)
	s := f.Lease()
	pair := func() { f.Free(f.Alloc(s, 1)) }
	pair() // so that the recordings have no growth in them
	for _, c := range []struct {
		name string
		work func()
		want error
	}{
		{"just fits", func() { pair(); pair() }, nil},
		{"one too many", func() { pair(); pair(); f.Sync(s) }, ErrEventsLost},
		{"history restarted", func() { pair(); f.Must(f.SetHistory(100)); pair() }, ErrEventsLost},
		{"history stopped", func() { pair(); f.Must(f.SetHistory(0)) }, ErrEventsLost},
		{"idle", func() {}, ErrEmpty},
	} {
		r := mustRecord(f, 4)
		c.work()
		if _, err := r.Stop(); !errors.Is(err, c.want) {
			t.Errorf("%s: the error is %v, want %v", c.name, err, c.want)
		}
	}
	_, err := Record(f.Allocator, 0)
	testalloc.WantError(t, "recording no events", err, alloc.ErrInvalid)
}

// A history that is cut anywhere, even inside a capture, must replay and end with
// the snapshot's buffers live.
func checkCutHistories(t *testing.T, whole *snapshot.Snapshot) {
	for cut := 0; cut < len(whole.History)-10; cut += len(whole.History)/13 + 1 {
		s := *whole
		s.History = s.History[cut:]
		tr, original, err := FromSnapshot(&s)
		if err != nil {
			t.Fatalf("from event %d: %v", cut, err)
		}
		sizes, live := make([]int64, tr.slots), int64(0)
		for _, o := range tr.ops {
			switch o.kind {
			case opAlloc:
				sizes[o.object], live = o.size, live+o.size
			case opFree:
				live -= sizes[o.object]
			}
		}
		if want := s.All().Requested(); live != want || original.PeakReserved < tr.PeakLive() {
			t.Errorf("from event %d: %d bytes end live, want %d; %+v", cut, live, want, original)
		}
		replay(t, nil, tr, Options{Passes: 1, Verify: cut%4 == 0})
	}
}

func TestPyTorchHistory(t *testing.T) {
	snaps, err := snapfile.Open("../snapshot/testdata/torch-2.11-graph-pool.pickle")
	if err != nil {
		t.Fatal(err)
	}
	s := snaps[0]
	tr, original, err := FromSnapshot(s)
	if err != nil {
		t.Fatal(err)
	}
	if want := (Original{PyTorch: true, PeakReserved: 497025024 + 25165824}); original != want || tr.Captures() == 0 {
		t.Errorf("the original is %+v, want %+v; %d captures", original, want, tr.Captures())
	}
	checkCutHistories(t, s)

	s.History = []snapshot.Event{{Action: snapshot.Free, Addr: 4096, Size: 1}}
	if _, original, err = FromSnapshot(s); err != nil || !original.EarlierGraphs || original.EarlierBuffers < 2 {
		t.Errorf("a history after the captures gives %+v, %v", original, err)
	}
	s.History = nil
	_, _, err = FromSnapshot(s)
	testalloc.WantError(t, "converting no history", err, ErrNoHistory)
}

func TestReleasedPrivatePoolLosesItsGraphs(t *testing.T) {
	s := &snapshot.Snapshot{Pools: []snapshot.Pool{{}, {ID: 1, Kind: snapshot.GraphPool, Torch: &snapshot.Pair{0, 1}}}}
	for _, action := range []snapshot.Action{snapshot.Reserve, snapshot.Reserve, snapshot.Alloc, snapshot.Free, snapshot.Release} {
		s.History = append(s.History, snapshot.Event{Action: action, Pool: 1, Addr: 512, Size: 100})
	}
	const captured = "capture 1 0\na 0 100 0\nf 0\nend\n"
	for _, want := range []string{captured, captured + "destroy 0\n", captured + "destroy 0\n"} {
		if tr, _, err := FromSnapshot(s); err != nil || textOf(t, tr) != want {
			t.Fatalf("after %d events: got %v, %v, want %q", len(s.History), tr, err, want)
		}
		s.History = append(s.History, s.History[4])
	}
}

func TestOwnHistory(t *testing.T) {
	tr := recording(t, "graphs-descending")
	config := alloc.Config{Driver: testdevice.Sim(t, sim.Config{}).Driver}
	peak, err := tr.SnapshotAtPeak(t.Context(), Options{Config: config})
	if err != nil {
		t.Fatal(err)
	}
	again, original, err := FromSnapshot(peak)
	if err != nil {
		t.Fatal(err)
	}
	reserved, _ := replay(t, nil, again, Options{Passes: 1}).PeakReserved()
	if want := (Original{PeakReserved: reserved}); original != want || again.PeakLive() != tr.PeakLive() {
		t.Errorf("the original is %+v, want %+v; %d bytes live, want %d", original, want, again.PeakLive(), tr.PeakLive())
	}
	checkCutHistories(t, peak)
}

func TestHistoryOfWaits(t *testing.T) {
	const buffer, scratch, pool = 512, 1024, 3
	tr, _, err := FromSnapshot(&snapshot.Snapshot{History: []snapshot.Event{
		{Action: snapshot.Alloc, Addr: buffer, Size: 100, Stream: 40},
		{Action: snapshot.Wait, Stream: 50, Addr: 40},
		{Action: snapshot.Use, Addr: buffer, Stream: 50},
		{Action: snapshot.Done, Addr: buffer, Stream: 50},
		{Action: snapshot.Wait, Stream: 40, Addr: 60},
		{Action: snapshot.BeginCapture, Addr: 1, Pool: pool, Stream: 40},
		{Action: snapshot.Alloc, Addr: scratch, Size: 200, Pool: pool, Stream: 40},
		{Action: snapshot.Wait, Stream: 50, Addr: 40},
		{Action: snapshot.Done, Addr: scratch, Stream: 50},
		{Action: snapshot.EndCapture, Addr: 1, Pool: pool, Stream: 40},
	}})
	if err != nil {
		t.Fatal(err)
	}
	const want = "version 2\na 0 100 0\nwait 1 0\nu 0 1\ndone 0 1\nwait 0 2\ncapture 1 0\na 1 200 0\nend\n"
	if got := textOf(t, tr); got != want {
		t.Errorf("the trace is:\n%s", got)
	}
	replay(t, nil, tr, Options{Passes: 2, Verify: true, Busy: true})
}

// The bundled recording has four streams that take turns, and waits for none of them.
func TestUndeclaredUsesKeepMemoryWithItsStream(t *testing.T) {
	tr, err := Open("testdata/bert-streams.trace.gz")
	if err != nil {
		t.Fatal(err)
	}
	waste := func(options Options) int64 {
		options.Config.Driver, options.Passes = sim.New(sim.Config{Memory: 80 << 30}), 1
		result, err := tr.Replay(t.Context(), options)
		if err != nil {
			t.Fatal(err)
		}
		return (result.Passes[0].PeakReserved - tr.PeakLive()) >> 20
	}
	const expandableSegments = 4222 // MiB that PyTorch's best mode wastes on it
	shared, apart := waste(Options{}), waste(Options{UndeclaredUses: true})
	limited := waste(Options{UndeclaredUses: true, Busy: true, Config: alloc.Config{Limit: tr.PeakLive() + 128<<20}})
	if apart < 10*shared || apart > expandableSegments || limited > 128 {
		t.Errorf("MiB wasted: %d by Go's rule, %d by PyTorch's, and %d by PyTorch's under a limit", shared, apart, limited)
	}
}
