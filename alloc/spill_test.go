package alloc_test

import (
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/torch"
)

var spilling = alloc.Config{Limit: 128 * MiB, Spill: 256 * MiB}

func TestSpillTakesAllThatTheDeviceHasLeft(t *testing.T) {
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		f := open(t, d, spilling)
		s, other := f.Lease(), f.Lease()
		kept, hole := f.filled(s, f.Alloc(s, 40*MiB), 1), f.filled(s, f.Alloc(s, 20*MiB), 2)
		after := f.filled(s, f.Alloc(s, 8*MiB), 3)
		resume := f.Hold(other)
		f.Churn(other, 30*MiB) // which its unfinished work still uses
		f.Free(hole)

		big := f.filled(s, f.Alloc(s, 100*MiB), 4)
		resume()
		stats := f.Stats()
		equal(t, "bytes on the host", [3]int64{stats.Spilled, stats.SpillReserved, stats.PeakSpillReserved}, [3]int64{20 * MiB, 20 * MiB, 20 * MiB})
		equal(t, "reserved, live and cached", [3]int64{stats.Reserved, stats.Live, stats.Cached}, [3]int64{128 * MiB, 148 * MiB, 0})
		equal(t, "spills and failures", [2]int64{stats.Spills, stats.OutOfMemory}, [2]int64{1, 0})
		equal(t, "the snapshot's usage", f.Snapshot().All().Usage(), snapshot.Usage{Reserved: 128 * MiB, Live: 128 * MiB, Spilled: 20 * MiB})
		f.Check(s, kept, 1)
		f.Check(s, after, 3)
		f.Check(s, big, 4)
		_, err := big.ExportPages()
		wantError(t, "sharing a spilled buffer", err, alloc.ErrUnsupported)
		f.Free(kept, after, big)
	})
}

func TestSpillLeavesTheNextStepOnTheDevice(t *testing.T) {
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		f := open(t, d, spilling)
		s := f.Lease()
		f.Churn(s, 200*MiB)
		f.Sync(s)
		available, err := f.Available()
		f.Must(err)
		equal(t, "available", available, 128*MiB)
		all := []alloc.Buffer{f.filled(s, f.Alloc(s, KiB), 1), f.filled(s, f.Alloc(s, 62*MiB), 2), f.filled(s, f.Alloc(s, 64*MiB), 3)}
		equal(t, "spilled and held on the host", [2]int64{f.Stats().Spilled, f.Stats().SpillReserved}, [2]int64{0, 72 * MiB})
		_, err = f.Trim(128 * MiB)
		f.Must(err)
		equal(t, "held on the host after a trim", f.Stats().SpillReserved, 0)
		f.Free(all...)
	})
}

// A step is activations of many sizes, and then a few huge buffers, as a language model's logits are.
func TestRepeatedSpillIsTightAndCallsNoDriver(t *testing.T) {
	for _, undeclared := range []bool{false, true} {
		for _, percentOver := range []int64{2, 10, 40} {
			t.Run(fmt.Sprint(percentOver, "% over, undeclared ", undeclared), func(t *testing.T) {
				random := rand.New(rand.NewPCG(1, 2))
				var sizes []int64
				var peak int64
				for i := range 600 {
					size := 512 * (1 + random.Int64N([]int64{8, 2 << 10, 20 << 10, 60 << 10}[i%4]))
					if i == 500 || i == 501 {
						size = 700*MiB + 512
					}
					sizes, peak = append(sizes, size), peak+size
				}
				limit := peak * 100 / (100 + percentOver)
				f := openSim(t, sim.Config{}, alloc.Config{Limit: limit, Spill: 4 * GiB})
				s := f.Lease()
				if undeclared {
					s = f.Lease(alloc.UndeclaredUses())
				}
				var calls int
				for step := range 4 {
					if step == 1 {
						calls = f.sim.Calls("MemCreate", "MemMap", "MemUnmap")
					}
					var live []alloc.Buffer
					for _, size := range sizes {
						live = append(live, f.Alloc(s, size))
					}
					f.Free(live...)
				}
				equal(t, "driver calls after the first step", f.sim.Calls("MemCreate", "MemMap", "MemUnmap")-calls, 0)
				if missing, held := peak-limit, f.Stats().PeakSpillReserved; held < missing || held > missing+64*MiB {
					t.Errorf("%d MiB are missing, and the host has %d", missing/MiB, held/MiB)
				}
			})
		}
	}
}

func TestSpillComesAfterTheHookAndStopsAtItsLimit(t *testing.T) {
	var garbage alloc.Buffer
	config := spilling
	config.OnOutOfMemory = func(int64) { _, garbage = garbage.Free(), alloc.Buffer{} }
	f := openSim(t, sim.Config{}, config)
	s := f.Lease()
	garbage = f.Alloc(s, 100*MiB)
	kept := f.Alloc(s, 100*MiB)
	equal(t, "spills where the hook made room", f.Stats().Spills, 0)

	_, err := s.Alloc(286 * MiB)
	wantError(t, "a request past both limits", err, alloc.ErrOutOfMemory)
	equal(t, "held on the host after that", f.Stats().SpillReserved, 0)
	f.Free(f.Alloc(s, 284*MiB))
	f.Must(f.SetSpill(0))
	_, err = s.Alloc(30 * MiB)
	wantError(t, "a request with spill off", err, alloc.ErrOutOfMemory)
	f.Free(kept)
}

func TestSpillWaitsForAnotherStreamsHostPages(t *testing.T) {
	f := openSim(t, sim.Config{Lazy: true}, spilling)
	first, second := f.Lease(), f.Lease()
	f.Churn(first, 384*MiB)
	b := f.filled(second, f.Alloc(second, 384*MiB), 1)
	f.Check(second, b, 1)
	f.Free(b)
}

func TestOnlyOrdinaryBuffersSpill(t *testing.T) {
	f := openSim(t, sim.Config{}, spilling)
	s := f.Lease()
	const size = 130 * MiB
	graphs, err := capture.NewPool(f.Allocator, "graphs")
	f.Must(err)
	_, err = capture.Run(t.Context(), s, graphs, func(*capture.Scope) error { return errOf(s.Alloc(size)) })
	wantError(t, "a graph's buffer", err, alloc.ErrOutOfMemory)
	cache, err := s.AllocElastic(size)
	f.Must(err)
	wantError(t, "an elastic buffer", cache.Grow(s, size), alloc.ErrOutOfMemory)
	for name, option := range map[string]alloc.PoolOption{"plain": alloc.PlainSegments(), "limited": alloc.PoolLimit(GiB)} {
		pool, err := f.NewPool(name, option)
		f.Must(err)
		wantError(t, "a buffer of a pool that is "+name, errOf(pool.Alloc(s, size)), alloc.ErrOutOfMemory)
	}
	_, err = f.Budget(t.Context(), func() error { return errOf(s.Alloc(size)) })
	wantError(t, "a budget's warm-up", err, alloc.ErrOutOfMemory)
	equal(t, "the most on the host", f.Stats().PeakSpillReserved, 0)
	f.Must(errors.Join(cache.Free(), graphs.Close()))
}

func TestSpillIsRefusedAtTheStart(t *testing.T) {
	for reason, device := range map[string]sim.Config{
		"the container refuses": {NoHostPages: true}, "needs virtual memory": {NoVirtualMemory: true}, "the host's already": {Integrated: true},
	} {
		_, err := alloc.Open(alloc.Config{Driver: testdevice.Sim(t, device).Driver, Spill: GiB})
		if !errors.Is(err, alloc.ErrUnsupported) || !strings.Contains(err.Error(), reason) {
			t.Errorf("got %v, want a refusal that says %q", err, reason)
		}
	}
}

func TestWakeBringsSpilledBuffersToTheDeviceIfThereIsRoom(t *testing.T) {
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		f := open(t, d, spilling)
		s := f.Lease()
		ballast, split, small := f.filled(s, f.Alloc(s, 100*MiB), 1), f.filled(s, f.Alloc(s, 60*MiB), 2), f.filled(s, f.Alloc(s, 100*KiB), 3)
		nap := func() {
			f.Must(errOf(f.Sleep(t.Context())))
			equal(t, "host pages in sleep", f.Stats().SpillReserved, 0)
			f.Must(f.Wake(t.Context()))
			f.Check(s, split, 2)
			f.Check(s, small, 3)
			f.CheckBooks()
		}
		nap()
		equal(t, "spilled after a wake with no room", f.Stats().Spilled, 32*MiB+100*KiB)
		f.Free(ballast)
		nap()
		equal(t, "held on the host after a wake with room", f.Stats().SpillReserved, 0)
		f.Free(split, small)
		f.Churn(s, 128*MiB)
		equal(t, "spills once all is on the device", f.Stats().Spills, 2)
	})
}

// lines is a log that a timer may write to.
type lines chan string

func (l lines) Write(line []byte) (int, error) {
	l <- string(line)
	return len(line), nil
}

func TestSpillsAreLoggedAndIdlePagesGo(t *testing.T) {
	for _, options := range [][]alloc.StreamOption{nil, {alloc.UndeclaredUses()}} {
		synctest.Test(t, func(t *testing.T) {
			log := make(lines, 100)
			config := spilling
			config.Logger = slog.New(slog.NewTextHandler(log, nil))
			f := openSim(t, sim.Config{}, config)
			s := f.Lease(options...)
			after := func(pause time.Duration, parts ...string) {
				t.Helper()
				time.Sleep(pause)
				synctest.Wait()
				equal(t, "lines of the log", len(log), min(len(parts), 1))
				if len(log) > 0 {
					wantInMessage(t, <-log, parts...)
				}
			}
			for range 2 {
				f.Free(f.Alloc(s, 160*MiB))
			}
			after(0, `size=160MiB`, `on_host=32MiB`, "spill_test.go", "no_spill")
			for range 10 { // a long batch every 20 seconds keeps its pages
				f.Churn(s, 160*MiB)
				after(20 * time.Second)
				equal(t, "held on the host between spills", f.Stats().SpillReserved, 32*MiB)
			}
			after(90 * time.Second)
			equal(t, "held on the host when long idle", f.Stats().SpillReserved, 0)

			stays := f.Alloc(s, 140*MiB)
			after(59 * time.Second)
			after(time.Second, "still on the host", `on_host=12MiB`, "spill_test.go")
			after(time.Hour)
			f.Free(stays)
		})
	}
}

func TestSpillOnAFullDeviceWhoseDriverGivesLessThanItSays(t *testing.T) {
	for refusals, onHost := range []int64{44 * MiB, 78 * MiB} {
		f := openSim(t, sim.Config{Memory: 256 * MiB}, alloc.Config{Spill: GiB})
		f.sim.SetHook(func(method string) {
			if usage := f.sim.Usage(); refusals > 0 && method == "MemCreate" && usage.PhysicalBytes == 250*MiB {
				refusals--
				f.sim.Fail(sim.Failure{Method: "MemCreate", Result: cuda.ErrOutOfMemory})
			}
		})
		b := f.Alloc(f.Lease(), 300*MiB)
		equal(t, "spilled", f.Stats().Spilled, onHost)
		f.Free(b)
	}
}

func TestSpillTakesWhatIsPendingInOtherCaches(t *testing.T) {
	for _, options := range [][]alloc.StreamOption{nil, {alloc.UndeclaredUses()}} {
		f := openSim(t, sim.Config{Lazy: true}, spilling)
		owner, user, asker := f.Lease(options...), f.Lease(options...), f.Lease(options...)
		f.Free(f.filled(user, f.Alloc(owner, 100*MiB), 1))
		b := f.filled(asker, f.Alloc(asker, 130*MiB), 2)
		equal(t, "spilled", f.Stats().Spilled, 2*MiB)
		f.Free(b)
	}
}

func TestStreamsThatSpillInTurnsShareHostPages(t *testing.T) {
	for _, options := range [][]alloc.StreamOption{nil, {alloc.UndeclaredUses()}} {
		f := openSim(t, sim.Config{Lazy: true}, spilling)
		for range 8 {
			f.Churn(f.Lease(options...), 160*MiB)
		}
		equal(t, "the most on the host", f.Stats().PeakSpillReserved, 32*MiB)
	}
}

func TestReviewsKeepWhatEachStepNeedsAndNeverWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := openSim(t, sim.Config{}, spilling)
		var streams []alloc.Stream
		for range 4 {
			streams = append(streams, f.Lease(alloc.UndeclaredUses()))
		}
		ballast, stays := f.Alloc(streams[0], 128*MiB), f.Alloc(streams[0], MiB)
		steps := func(count int, size int64) {
			for range count {
				var all []alloc.Buffer
				for _, s := range streams {
					all = append(all, f.Alloc(s, size))
				}
				f.Free(all...)
				time.Sleep(7 * time.Second)
			}
			synctest.Wait()
		}
		steps(1, 60*MiB)
		made := f.sim.Calls("MemCreate")
		steps(40, 60*MiB)
		equal(t, "pages made again", f.sim.Calls("MemCreate")-made, 0)

		f.Free(ballast)
		events := f.sim.Calls("CtxRecordEvent")
		steps(100, MiB)
		equal(t, "held on the host once the steps fit", f.Stats().SpillReserved, 2*MiB)
		equal(t, "context events", f.sim.Calls("CtxRecordEvent")-events, 1)
		equal(t, "waits for the device", f.sim.Calls("MemFree", "CtxSynchronize"), 0)
		f.Free(stays)
	})
}

func TestFailedWakeCanStillGoBackToTheHost(t *testing.T) {
	f := openSim(t, sim.Config{}, spilling)
	s := f.Lease()
	b := f.filled(s, f.Alloc(s, 160*MiB), 1)
	f.Must(errors.Join(errOf(f.Sleep(t.Context())), f.SetLimit(GiB)))
	f.sim.Fail(sim.Failure{Method: "MemMap", Nth: 75})
	wantError(t, "a wake that fails near its end", f.Wake(t.Context()), cuda.ErrUnknown)
	f.Must(errors.Join(f.SetLimit(128*MiB), f.Wake(t.Context())))
	equal(t, "spilled", f.Stats().Spilled, 32*MiB)
	f.Check(s, b, 1)
	f.Free(b)
}

func TestPyTorchsHistoryLeavesOutTheHost(t *testing.T) {
	config := spilling
	config.History = 1000
	f := openSim(t, sim.Config{}, config)
	s := f.Lease()
	f.Churn(s, 200*MiB)
	defer f.Free(f.Alloc(s, 100*MiB), f.Alloc(s, 60*MiB), f.Alloc(s, 20*MiB))
	sums := map[string]int64{}
	_, steps := torch.View(f.Snapshot())
	for _, e := range steps {
		sums[e.Name] += e.Size
	}
	equal(t, "ever reserved", sums["segment_map"]+sums["segment_alloc"], 128*MiB)
	equal(t, "live at the end", sums["alloc"]-sums["free_completed"], 128*MiB)
}
