package alloc_test

import (
	"errors"
	"fmt"
	"runtime"
	"strings"
	"testing"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/snapshot"
)

func wantInMessage(tb testing.TB, message any, parts ...string) {
	tb.Helper()
	for _, part := range parts {
		if text := fmt.Sprint(message); !strings.Contains(text, part) {
			tb.Errorf("%q is missing from: %s", part, text)
		}
	}
}

func TestOOMMessage(t *testing.T) {
	each(t, alloc.Config{Limit: 256 * MiB}, func(t *testing.T, f fixture) {
		s, u, kv := f.Lease(), f.Lease(alloc.Collectives()), f.pool("kv", alloc.PoolLimit(200*MiB))
		cache, weights, sent := f.allocIn(kv, s, 128*MiB), f.Alloc(s, 64*MiB), f.Alloc(s, 16*MiB)
		small := f.Alloc(s, MiB)
		f.Hold(u)
		f.Fill(u, sent, 1)
		f.Free(sent)

		err := f.outOfMemory(s.Alloc(100 * MiB))
		equal(t, "requested", err.Requested, 100*MiB)
		equal(t, "live", err.Stats.Live, 193*MiB)
		equal(t, "failures", err.Stats.OutOfMemory, 1)
		equal(t, "the device's sum", err.DeviceFree+err.Outside+err.Stats.Reserved, f.Snapshot().Device.Total)
		wantInMessage(t, err, "requested 100MiB", "the allocator is at its limit", "live 193MiB", "cached 1MiB",
			"pending on other streams 16MiB", "limit 256MiB", "device free ", `"kv" holds 128MiB of its limit 200MiB`, `"default" holds 82MiB`)
		f.Free(f.Alloc(s, 4*MiB), cache, weights, small)
	})
}

func TestOOMNamesTheSizeAskedFor(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{Limit: MiB})
	err := f.outOfMemory(f.Lease().AllocAligned(100, MiB))
	equal(t, "requested", err.Requested, 100)
	wantInMessage(t, err, "requested 100B")
}

func TestOOMOnFullDeviceNamesOthersAndTheLargestPools(t *testing.T) {
	f := openSim(t, sim.Config{Memory: 512 * MiB}, alloc.Config{})
	var theirs cuda.DevicePtr
	f.inContext(func(d cuda.Driver) (err error) { theirs, err = d.MemAlloc(200 * MiB); return err })
	defer f.inContext(func(d cuda.Driver) error { return d.MemFree(theirs) })
	s, tiny := f.Lease(), f.pool("tiny")
	for i := range int64(12) {
		defer f.Free(f.allocIn(f.pool(fmt.Sprint("p", i+1)), s, (i+1)*2*MiB))
	}
	err := f.outOfMemory(tiny.Alloc(s, 300*MiB))
	equal(t, "the pool", err.Pool, tiny.ID())
	wantInMessage(t, err, "the device is full", "held outside this allocator 200MiB", `"tiny" holds 0MiB`, `"p12" holds 24MiB`, "and 6 more pools")
}

func TestSnapshotOnOutOfMemory(t *testing.T) {
	var taken []*snapshot.Snapshot
	f := openSim(t, sim.Config{}, alloc.Config{Limit: 64 * MiB, History: 100,
		SnapshotOnOutOfMemory: func(s *snapshot.Snapshot) { taken = append(taken, s) }})
	s := f.Lease()
	f.churn(f.Lease(), 64*MiB)
	b := f.Alloc(s, 48*MiB)
	defer f.Free(b)
	f.wantOutOfMemory(s.Alloc(32 * MiB))
	if len(taken) != 1 {
		t.Fatalf("got %d snapshots, want 1", len(taken))
	}
	equal(t, "live in the snapshot", taken[0].All().Live(), 48*MiB)
	last := taken[0].History[len(taken[0].History)-1]
	equal(t, "its last event", last, snapshot.Event{Time: last.Time, Action: snapshot.OutOfMemory, Size: 32 * MiB, Stream: s.ID(), Site: last.Site})
	equal(t, "who asked", taken[0].Site(last.Site).Frames[0], taken[0].Failure.Site.Frames[0])
}

func TestLaterSnapshotsKeepTheFailureAndThePeak(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{Limit: 64 * MiB})
	s := f.Lease()
	b, err := s.Alloc(48 * MiB)
	f.Must(err)
	f.wantOutOfMemory(s.Alloc(33 * MiB))
	f.wantOutOfMemory(s.Alloc(32 * MiB))
	f.Free(b)
	snap := f.Snapshot()
	failure, peak := snap.Failure, snap.Peak
	equal(t, "the failure", fmt.Sprint(failure.Size/MiB, failure.Bound, failure.Limit/MiB, failure.Usage.Live/MiB, failure.Count), "32 allocator 64 48 2")
	equal(t, "the peak", [...]int64{peak.Size, peak.Reserved, peak.Live}, [...]int64{48 * MiB, f.Stats().PeakReserved, 48 * MiB})
	asked, peaked := failure.Site.Frames[0], peak.Site.Frames[0]
	if !strings.HasSuffix(asked.Function, t.Name()) || peaked.Function != asked.Function || peaked.Line+3 != asked.Line {
		t.Errorf("the failure is from %v and the peak from %v", asked, peaked)
	}
	f.ResetPeaks()
	equal(t, "the request of a peak that was reset", f.Snapshot().Peak.Size, 0)
}

func TestHookRunsWhileItFreesSomething(t *testing.T) {
	var f fixture
	var evictable []alloc.Buffer
	calls := 0
	f = openSim(t, sim.Config{Lazy: true}, alloc.Config{Limit: 128 * MiB, OnOutOfMemory: func(size int64) {
		calls++
		equal(t, "the size given to the hook", size, 48*MiB)
		f.Stats() // no lock is held
		if len(evictable) > 0 {
			f.Free(evictable[0])
			evictable = evictable[1:]
		}
	}})
	s, u := f.Lease(), f.Lease()
	f.churn(s, 128*MiB)
	kept := f.Alloc(u, 64*MiB)
	equal(t, "calls while cached memory serves", calls, 0)
	evictable = f.allocMany(u, 4, 16*MiB)
	for _, b := range evictable {
		f.Fill(u, b, 1)
	}
	b := f.Alloc(s, 48*MiB)
	f.Fill(s, b, 2)
	equal(t, "calls to free enough", calls, 3)
	f.wantOutOfMemory(s.Alloc(48 * MiB))
	equal(t, "calls until it frees nothing", calls, 5)
	f.Free(b, kept)
}

func TestHookMayPanicOrClose(t *testing.T) {
	var hook func()
	f := openSim(t, sim.Config{}, alloc.Config{Limit: 16 * MiB, OnOutOfMemory: func(int64) { hook() }})
	s := f.Lease()
	b := f.Alloc(s, 16*MiB)
	hook = func() { panic("in the hook") }
	func() {
		defer func() { equal(t, "the panic", recover(), any("in the hook")) }()
		f.Alloc(s, 1)
	}()
	f.CheckBooks()
	hook = func() { f.Must(errors.Join(b.Free(), f.Close())) }
	wantError(t, "allocating while the hook closes", errOf(s.Alloc(1)), alloc.ErrClosed)
}

// A tensor's buffer is freed only by the garbage collector.
type tensor struct{ alloc.Buffer }

func TestCollectedTensors(t *testing.T) {
	eachCap(t, 1024*MiB, alloc.Config{OnOutOfMemory: alloc.CollectGarbage}, func(t *testing.T, f fixture) {
		var freed, refused atomic.Int64
		s := f.Lease()
		newTensor := func() *tensor {
			x := &tensor{f.Alloc(s, 64*MiB)}
			f.Fill(s, x.Buffer, 1)
			runtime.AddCleanup(x, func(b alloc.Buffer) {
				if err := b.Free(); err == nil {
					freed.Inc()
				} else if errors.Is(err, alloc.ErrClosed) {
					refused.Inc()
				}
			}, x.Buffer)
			return x
		}
		collect := func(count *atomic.Int64, want int64) {
			t.Helper()
			eventually(t, "the cleanups have run", func() bool { alloc.CollectGarbage(0); return count.Load() == want })
		}
		for range 1000 {
			newTensor()
		}
		collect(&freed, 1000)

		duringCapture, afterRelease, afterClose := newTensor(), newTensor(), newTensor()
		g := f.capture(s, f.graphPool(), func() {
			f.churn(s, 64*MiB)
			runtime.KeepAlive(duringCapture)
			duringCapture = nil
			collect(&freed, 1001)
			f.churn(s, 64*MiB)
		})
		f.Must(errors.Join(g.Launch(s), g.Close(), s.Release()))
		runtime.KeepAlive(afterRelease)
		collect(&freed, 1002)
		equal(t, "Close reports the last one", f.Close() != nil, true)
		runtime.KeepAlive(afterClose)
		collect(&refused, 1)
	})
}

func TestFailedDeviceAnswersAtOnceAndCloses(t *testing.T) {
	// The driver of a failed device gives nothing back, so no leak check applies.
	driver := sim.New(sim.Config{})
	a, err := alloc.Open(alloc.Config{Driver: driver, MaxStreams: 1})
	if err != nil {
		t.Fatal(err)
	}
	s, err := a.Stream(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	waiter := make(chan error, 1)
	go func() { waiter <- errOf(a.Stream(t.Context())) }()
	for range 100 {
		runtime.Gosched()
	}
	driver.Poison(cuda.ErrIllegalAddress)
	wantError(t, "waiting for the stream", s.Sync(t.Context()), cuda.ErrIllegalAddress)
	wantError(t, "allocating", errOf(s.Alloc(1)), cuda.ErrIllegalAddress)
	wantError(t, "trimming", errOf(a.Trim(0)), cuda.ErrIllegalAddress)
	wantError(t, "releasing", s.Release(), cuda.ErrIllegalAddress)
	noHostWait(t, func() { _ = a.Close() }, func() { wantError(t, "waiting for a lease", <-waiter, cuda.ErrIllegalAddress) })
	wantError(t, "closing", a.Close(), cuda.ErrIllegalAddress)
}

func TestOutOfMemoryAccountsForEveryByte(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{Limit: 256 * MiB})
	s := f.Lease()
	f.capture(s, f.graphPool(), func() { f.churn(s, 64*MiB) })
	combed := f.allocMany(s, 128, MiB)
	for i := 0; i < len(combed); i += 2 {
		f.Free(combed[i]) // half of each page
	}
	f.churn(s, 32*MiB)
	oom := f.outOfMemory(s.Alloc(160 * MiB))
	got := oom.Stats
	equal(t, "the sum", got.Live+got.Cached+got.Pending+got.Held+got.Scratch, got.Reserved)
	equal(t, "stranded, against a snapshot's", oom.Stranded, f.Snapshot().All().Usage().Stranded)
	equal(t, "stranded, in the snapshot's failure", f.Snapshot().Failure.Usage.Stranded, oom.Stranded)
	wantInMessage(t, oom, "64MiB of it stranded", "graphs' scratch 64MiB")
	for i := 1; i < len(combed); i += 2 {
		f.Free(combed[i])
	}
}

type crowdedGPU []cuda.Process

func (c crowdedGPU) Usage(cuda.UUID) (cuda.Usage, error) { return cuda.Usage{Processes: c}, nil }

func TestOOMGivesTheCauseTheOtherProcessesAndWhatToTry(t *testing.T) {
	others := crowdedGPU{{PID: 7, Name: "serve\x1b[2J", Bytes: 300 * MiB}, {PID: 9, Bytes: 64 * MiB}}
	f := openSim(t, sim.Config{Memory: 512 * MiB}, alloc.Config{Monitor: others})
	s := f.Lease()
	defer f.Free(f.Alloc(s, 64*MiB))
	wantInMessage(t, f.outOfMemory(s.Alloc(460*MiB)), "It failed because 64MiB of live data left no room for it. Keep less live", "gpumem.set_spill")

	var theirs cuda.DevicePtr
	f.inContext(func(d cuda.Driver) (err error) { theirs, err = d.MemAlloc(300 * MiB); return err })
	defer f.inContext(func(d cuda.Driver) error { return d.MemFree(theirs) })
	f.Must(f.SetSpill(16 * MiB))
	wantInMessage(t, f.outOfMemory(s.Alloc(200*MiB)), "It failed because 300MiB was in use outside the allocator. Stop or limit",
		"than the 16MiB allowed", `the largest are serve\x1b[2J (process 7) with 300MiB, a program (process 9) with 64MiB.`)
	if text := f.outOfMemory(f.pool("plain", alloc.PlainSegments()).Alloc(s, 600*MiB)).Error(); strings.Contains(text, "pill") {
		t.Errorf("spill cannot help a plain pool, but the error says: %s", text)
	}
}
