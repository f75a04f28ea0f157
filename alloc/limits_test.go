package alloc_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

func TestLimits(t *testing.T) {
	for name, c := range map[string]struct {
		config alloc.Config
		most   int64
	}{
		"none":           {alloc.Config{}, 1024 * MiB},
		"bytes":          {alloc.Config{Limit: 102 * MiB}, 102 * MiB},
		"odd bytes":      {alloc.Config{Limit: 103 * MiB}, 102 * MiB},
		"fraction":       {alloc.Config{Fraction: 0.25}, 256 * MiB},
		"lower fraction": {alloc.Config{Fraction: 0.25, Limit: 512 * MiB}, 256 * MiB},
		"lower bytes":    {alloc.Config{Fraction: 0.5, Limit: 128 * MiB}, 128 * MiB},
		"tiny fraction":  {alloc.Config{Fraction: 1e-30}, 0},
		"headroom":       {alloc.Config{Headroom: 100 * MiB}, 924 * MiB},
	} {
		t.Run(name, func(t *testing.T) {
			f := openSim(t, sim.Config{Memory: 1024 * MiB}, c.config)
			s := f.Lease()
			f.wantOutOfMemory(s.Alloc(c.most + 1))
			b := f.Alloc(s, c.most)
			f.wantOutOfMemory(s.Alloc(1))
			equal(t, "the device's peak", f.sim.Usage().PeakPhysicalBytes, c.most)
			f.Free(b)
		})
	}
}

func TestBadSettings(t *testing.T) {
	d := testdevice.Sim(t, sim.Config{})
	for _, config := range []alloc.Config{
		{Limit: -1}, {Headroom: -1}, {MaxStreams: -1}, {History: -1}, {History: math.MaxInt32}, {Stacks: -1},
		{Fraction: -0.1}, {Fraction: 1.1}, {Fraction: math.NaN()},
	} {
		config.Driver = d.Driver
		wantError(t, fmt.Sprintf("opening %+v", config), errOf(alloc.Open(config)), alloc.ErrInvalid)
	}
	wantError(t, "opening a missing device", errOf(alloc.Open(alloc.Config{Driver: d.Driver, Device: 1})), cuda.ErrInvalidDevice)

	f := open(t, d, alloc.Config{})
	for call, err := range map[string]error{
		"Trim":          errOf(f.Trim(-1)),
		"TrimPinned":    errOf(f.TrimPinned(-1)),
		"Reserve":       f.Reserve(-1),
		"SetLimit":      f.SetLimit(-1),
		"PoolLimit":     errOf(f.NewPool("p", alloc.PoolLimit(-1))),
		"Pool.SetLimit": f.pool("p").SetLimit(-1),
	} {
		wantError(t, call+"(-1)", err, alloc.ErrInvalid)
	}
}

func TestOpenUsesOnlyTheRealDriverByDefault(t *testing.T) {
	if _, err := cuda.Load(); err == nil {
		t.Skip("this machine has a GPU")
	}
	wantError(t, "opening with no driver", errOf(alloc.Open(alloc.Config{})), cuda.ErrNoDriver)
}

// trimmedTo checks that a trim went far enough, and less than a page further.
func trimmedTo(t *testing.T, reserved, keep int64) {
	t.Helper()
	if reserved > keep || reserved <= keep-16*MiB {
		t.Errorf("%d bytes are reserved after a trim to %d", reserved, keep)
	}
}

func TestSetLimit(t *testing.T) {
	each(t, alloc.Config{}, func(t *testing.T, f fixture) {
		s := f.Lease()
		kept := f.Alloc(s, 64*MiB)
		f.Fill(s, kept, 0)
		f.churn(s, 256*MiB)
		f.Sync(s)
		f.Must(f.SetLimit(128 * MiB))
		trimmedTo(t, f.Stats().Reserved, 128*MiB)
		f.wantOutOfMemory(s.Alloc(65 * MiB))

		f.Must(f.SetLimit(MiB))
		equal(t, "reserved under a limit below what is live", f.Stats().Reserved, 64*MiB)
		f.wantOutOfMemory(s.Alloc(1))

		f.Must(f.SetLimit(0))
		f.churn(s, 256*MiB)
		f.checkAndFree(s, kept)
	})
}

func TestHeadroom(t *testing.T) {
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		d.Enter()
		free, _, err := d.Driver.MemGetInfo()
		if err != nil {
			t.Fatal(err)
		}
		f := open(t, d, alloc.Config{Headroom: 1024 * MiB})
		ballast, err := d.Driver.MemAlloc(free - 3*GiB)
		f.Must(err)

		s, random := f.Lease(), rand.New(rand.NewPCG(1, 2))
		var live []alloc.Buffer
		for range 200 {
			b, err := s.Alloc(1 + random.Int64N(200*MiB))
			if live = append(live, b); err != nil {
				f.wantOutOfMemory(b, err)
				i := random.IntN(len(live))
				f.Free(live[i])
				live = slices.Delete(live, i, i+1)
			}
		}
		equal(t, "the churn reached the bound", f.Stats().OutOfMemory > 0, true)
		theirs, err := d.Driver.MemAlloc(900 * MiB)
		f.Must(err)
		f.Must(d.Driver.MemFree(theirs))
		f.Must(d.Driver.MemFree(ballast))
		f.Free(live...)
	})
}

func TestTrimTo(t *testing.T) {
	each(t, alloc.Config{}, func(t *testing.T, f fixture) {
		s := f.Lease()
		kept := f.Alloc(s, 100*MiB)
		f.Fill(s, kept, 0)
		f.churn(s, 4096*MiB)
		f.Sync(s)
		before := f.Stats().Reserved
		equal(t, "bytes released when keeping more than there is", f.trim(8*GiB), 0)
		released := f.trim(256 * MiB)
		trimmedTo(t, f.Stats().Reserved, 256*MiB)
		equal(t, "bytes released", released, before-f.Stats().Reserved)
		f.checkAndFree(s, kept)
		f.Must(f.Close())
		equal(t, "reserved after Close", f.Stats().Reserved, 0)
	})
}

func TestReserveKeepsServingFromGrowing(t *testing.T) {
	each(t, alloc.Config{Limit: 512 * MiB}, func(t *testing.T, f fixture) {
		wantError(t, "reserving past the limit", f.Reserve(514*MiB), alloc.ErrOutOfMemory)
		wantError(t, "reserving past the device", f.Reserve(math.MaxInt64), alloc.ErrOutOfMemory)
		f.Must(f.Reserve(100 * MiB))
		equal(t, "reserved", f.Stats().Reserved, 100*MiB)
		f.Must(f.Reserve(512 * MiB))
		f.Must(f.Reserve(MiB))
		equal(t, "reserved", f.Stats().Reserved, 512*MiB)

		calls := f.driverCalls("MemCreate", "MemRelease")
		s, u := f.Lease(), f.Lease()
		kept := f.scatter(s, 4, 48*MiB)
		f.churn(u, 256*MiB)
		f.churn(s, 100)
		f.churn(s, 300*MiB)
		equal(t, "pages made or released while serving", f.driverCalls("MemCreate", "MemRelease"), calls)
		f.checkAndFree(s, kept...)
		f.Sync(s, u)
		equal(t, "bytes trimmed", f.trim(0), 512*MiB)
	})
}

func TestReserveTakesTheLimitAsItIs(t *testing.T) {
	f := openSim(t, sim.Config{Memory: GiB}, alloc.Config{Fraction: 0.9})
	limit := f.Stats().Limit
	f.Must(f.Reserve(limit))
	equal(t, "reserved", f.Stats().Reserved, limit&^(2*MiB-1))
}

// Other code could take the memory, and serving would then fail after all.
func TestReserveSurvivesHopelessRequests(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{Limit: 512 * MiB})
	s := f.Lease()
	f.Must(f.Reserve(512 * MiB))
	f.wantOutOfMemory(f.pool("small", alloc.PoolLimit(32*MiB)).Alloc(s, 64*MiB))
	equal(t, "reserved after a pool met its own limit", f.Stats().Reserved, 512*MiB)
	f.Must(f.Reserve(512 * MiB))
	f.wantOutOfMemory(s.Alloc(GiB))
	equal(t, "reserved after a request above the limit", f.Stats().Reserved, 512*MiB)
}

func TestAvailableCanBeAllocated(t *testing.T) {
	test := func(t *testing.T, f fixture) {
		streams, random := []alloc.Stream{f.Lease(), f.Lease()}, rand.New(rand.NewPCG(3, 4))
		var live [12]alloc.Buffer
		for range 100 {
			s, i := streams[random.IntN(2)], random.IntN(len(live))
			f.Free(live[i])
			live[i] = f.Alloc(s, 1+random.Int64N(1<<(18+random.IntN(9))))
			f.Sync(streams...)
			available, err := f.Available()
			f.Must(err)
			// A live buffer keeps at most a page at each end from being used.
			atMost(t, "what is neither live nor available", GiB-f.Stats().Live-available, int64(len(live)+1)*32*MiB)
			f.Free(f.Alloc(s, available))
		}
		f.Free(live[:]...)
	}
	eachCap(t, GiB, alloc.Config{}, test)
}

func TestAvailableLeavesOutUnfinishedMemory(t *testing.T) {
	each(t, alloc.Config{Limit: 256 * MiB}, func(t *testing.T, f fixture) {
		s := f.Lease()
		resume := f.Hold(s)
		f.churn(s, 64*MiB)
		available, err := f.Available()
		f.Must(err)
		equal(t, "available behind work", available, 192*MiB)
		resume()
		f.Sync(s)
		available, err = f.Available()
		f.Must(err)
		equal(t, "available after it", available, 256*MiB)
	})
}

func TestAvailableFillsTheDevice(t *testing.T) {
	each(t, alloc.Config{}, func(t *testing.T, f fixture) {
		s := f.Lease()
		f.churn(s, MiB)
		available, err := f.Available()
		f.Must(err)
		b := f.Alloc(s, available)
		f.Fill(s, b, 0)
		atMost(t, "what the device has left", f.Snapshot().Device.Free, 128*MiB)
		wantInMessage(t, f.outOfMemory(s.Alloc(256*MiB)), "the device is full")

		var rest []alloc.Buffer // down to the last unit that the driver will give
		for err == nil {
			var small alloc.Buffer
			small, err = s.Alloc(2 * MiB)
			rest = append(rest, small)
		}
		wantError(t, "the first failure", err, alloc.ErrOutOfMemory)
		f.Free(rest...)
		f.checkAndFree(s, b)
	})
}
