package alloc_test

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

// The README promises that a request succeeds if it and the live buffers fit under the
// limit with two pages to spare for each. No work finishes here unless somebody waits
// for it, and the heap is kept as full as the promise allows.
func TestWhatFitsWithItsWorstCaseSucceeds(t *testing.T) {
	if testing.Short() {
		t.Skip("it makes long runs of calls on one goroutine")
	}
	for name, c := range map[string]struct {
		device, limit, page, largest int64
	}{
		"small buffers under a limit": {device: 80 * GiB, limit: 128 * MiB, page: 2 * MiB, largest: 12 * MiB},
		"large buffers under a limit": {device: 80 * GiB, limit: 2 * GiB, page: 2 * MiB, largest: 400 * MiB},
		"a small device":              {device: 8 * GiB, page: 4 * MiB, largest: GiB},
		"a large device":              {device: 50 * GiB, page: 64 * MiB, largest: 4 * GiB},
	} {
		for seed := range uint64(3) {
			t.Run(fmt.Sprint(name, " ", seed), func(t *testing.T) {
				f := openSim(t, sim.Config{Memory: c.device, Lazy: true}, alloc.Config{Limit: c.limit})
				room := c.device
				if c.limit > 0 {
					room = c.limit
				}
				f.keepFull(rand.New(rand.NewPCG(seed, 0)), room, c.page, c.largest)
			})
		}
	}
}

func (f fixture) keepFull(random *rand.Rand, room, page, largest int64) {
	streams := []alloc.Stream{f.Lease(), f.Lease(), f.Lease()}
	anyStream := func() alloc.Stream { return streams[random.IntN(len(streams))] }
	pools, graphs := []*alloc.Pool{f.pool("ordinary"), f.pool("sleepable", alloc.Sleepable())}, f.graphPool()
	var live []alloc.Buffer
	var worstCase int64
	for range 250 {
		size := int64(math.Pow(float64(largest), math.Pow(random.Float64(), 0.1)))
		for worstCase+size+2*page > room {
			i := random.IntN(len(live))
			worstCase -= live[i].Size() + 2*page
			f.Free(live[i])
			live = slices.Delete(live, i, i+1)
		}
		s := anyStream()
		var b alloc.Buffer
		switch kind := random.IntN(16); kind {
		case 0:
			f.Must(f.capture(s, graphs, func() { f.Free(f.touch(s, f.Alloc(s, size))) }).Close())
			continue
		case 1, 2, 3, 4:
			b = f.allocIn(pools[kind%2], s, size)
		default:
			b = f.Alloc(s, size)
		}
		f.touch(s, b)
		if other := anyStream(); random.IntN(4) == 0 {
			f.follow(other, s)
			f.touch(other, b)
		}
		live, worstCase = append(live, b), worstCase+size+2*page
	}
	f.CheckBooks()
	f.Free(live...)
}

// comb makes buffers, frees every other one, and asks for all that those had.
func comb(get func(int64) alloc.Buffer, free func(...alloc.Buffer), teeth int, size int64) {
	var kept, gaps []alloc.Buffer
	for range teeth {
		kept, gaps = append(kept, get(size)), append(gaps, get(size))
	}
	free(gaps...)
	free(get(int64(teeth) * size))
	free(kept...)
}

func TestCombFitsInEveryKindOfPool(t *testing.T) {
	const teeth, size = 6, 20 * MiB
	for name, test := range map[string]func(fixture, alloc.Stream){
		"default": func(f fixture, s alloc.Stream) {
			comb(func(n int64) alloc.Buffer { return f.Alloc(s, n) }, f.Free, teeth, size)
		},
		"sleepable": func(f fixture, s alloc.Stream) {
			pool := f.pool("p", alloc.Sleepable())
			comb(func(n int64) alloc.Buffer { return f.allocIn(pool, s, n) }, f.Free, teeth, size)
		},
		"graph": func(f fixture, s alloc.Stream) {
			f.capture(s, f.graphPool(), func() {
				comb(func(n int64) alloc.Buffer { return f.touch(s, f.Alloc(s, n)) }, f.Free, teeth, size)
			})
		},
	} {
		for when, earlier := range map[string]int64{"cold": 0, "after other work": 2 * teeth * size} {
			t.Run(name+" "+when, func(t *testing.T) {
				f := openSim(t, sim.Config{Lazy: true}, alloc.Config{Limit: 2 * teeth * size})
				s := f.Lease()
				f.Free(f.Alloc(s, earlier))
				test(f, s)
			})
		}
	}
}

// Far from any limit pages are large, but they end where their buffers do.
func TestCombWastesNothingWithNoLimit(t *testing.T) {
	const teeth, size = 50, 20 * MiB
	f := openSim(t, sim.Config{}, alloc.Config{})
	s := f.Lease()
	comb(func(n int64) alloc.Buffer { return f.Alloc(s, n) }, f.Free, teeth, size)
	equal(t, "peak reserved", f.Stats().PeakReserved, 2*teeth*size)
}

func TestCombOverTheMemoryOfAHugeBuffer(t *testing.T) {
	const huge, size = 11104 * MiB, 17 * MiB
	eachCap(t, 16*GiB, alloc.Config{}, func(_ *testing.T, f fixture) {
		s := f.Lease()
		f.Free(f.Alloc(s, huge))
		kept := f.scatter(s, 200, size)
		f.Free(f.Alloc(s, huge))
		f.checkAndFree(s, kept...)
	})
}

// A query engine keeps a device 98% full of columns with random lives.
func TestChurnOnAFullDevice(t *testing.T) {
	if testing.Short() {
		t.Skip("it maps 150,000 pages")
	}
	const device = 80 * GiB
	f := openSim(t, sim.Config{Memory: device}, alloc.Config{})
	streams, random := []alloc.Stream{f.Lease(), f.Lease()}, rand.New(rand.NewPCG(3, 4))
	var live []alloc.Buffer
	var sum int64
	for range 8000 {
		size := 1 + random.Int64N(260*MiB)>>(random.IntN(3)*random.IntN(8))
		for sum+size > device/100*98 {
			i := random.IntN(len(live))
			sum -= live[i].Size()
			f.Free(live[i])
			live = slices.Delete(live, i, i+1)
		}
		live, sum = append(live, f.Alloc(streams[random.IntN(2)], size)), sum+size
	}
	f.Free(live...)
}

// Weights are converted in place, layer by layer, with 10,067 MiB live at the peak.
func TestWeightsAreConvertedInASleepablePool(t *testing.T) {
	const limit = 10300 * MiB
	for name, limits := range map[string][2]int64{"the allocator's limit": {limit, 0}, "the pool's limit": {0, limit}} {
		t.Run(name, func(t *testing.T) {
			f := openSim(t, sim.Config{}, alloc.Config{Limit: limits[0]})
			s, pool := f.Lease(), f.pool("weights", alloc.Sleepable(), alloc.PoolLimit(limits[1]))
			var old, kept []alloc.Buffer
			for range 46 {
				old = append(old, f.allocIn(pool, s, 152*MiB+12345))
				kept = append(kept, f.allocIn(pool, s, 19*MiB), f.allocIn(pool, s, 30*MiB+512), f.allocIn(pool, s, 5376))
			}
			for _, b := range old {
				temporary := f.allocIn(pool, s, 163*MiB)
				kept = append(kept, f.allocIn(pool, s, 163*MiB+999))
				f.Free(temporary, b)
			}
			f.Free(kept...)
		})
	}
}

func TestAvailableCanBeHadInEveryKindOfPool(t *testing.T) {
	inPool := func(options ...alloc.PoolOption) func(fixture, alloc.Stream, int64) {
		return func(f fixture, s alloc.Stream, size int64) { f.Free(f.allocIn(f.pool("p", options...), s, size)) }
	}
	inGraph := func(output bool, options ...alloc.PoolOption) func(fixture, alloc.Stream, int64) {
		return func(f fixture, s alloc.Stream, size int64) {
			pool, err := capture.NewPool(f.Allocator, "graphs", options...)
			f.Must(err)
			var b alloc.Buffer
			f.capture(s, pool, func() {
				b = f.touch(s, f.Alloc(s, size))
				if !output {
					f.Free(b)
				}
			})
			if output {
				f.Free(b)
			}
		}
	}
	for name, take := range map[string]func(fixture, alloc.Stream, int64){
		"ordinary": inPool(), "sleepable": inPool(alloc.Sleepable()), "plain": inPool(alloc.PlainSegments()),
		"scratch": inGraph(false), "output": inGraph(true), "plain graph": inGraph(false, alloc.PlainSegments()),
	} {
		for _, limit := range []int64{0, 3*GiB + 12345} {
			t.Run(fmt.Sprint(name, " ", limit), func(t *testing.T) {
				f := openSim(t, sim.Config{Memory: 12 * GiB}, alloc.Config{Limit: limit})
				s, sleeper := f.Lease(), f.pool("weights", alloc.Sleepable())
				f.churn(s, GiB)
				kept := append(f.scatter(s, 20, 7*MiB+4096), f.allocIn(sleeper, s, 33*MiB))
				f.Free(f.allocIn(sleeper, s, 99*MiB), f.allocIn(f.pool("shared", alloc.PlainSegments()), s, 50*MiB))
				f.Sync(s)
				size, err := f.Available()
				f.Must(err)
				take(f, s, size)
				f.Free(kept...)
			})
		}
	}
}

func TestGraphsThatStitchTakeFewAddresses(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	s, pool := f.Lease(), f.graphPool()
	for range 200 {
		f.capture(s, pool, func() {
			comb(func(n int64) alloc.Buffer { return f.touch(s, f.Alloc(s, n)) }, f.Free, 2, 32*MiB)
		})
	}
	equal(t, "peak reserved", f.Stats().PeakReserved, 128*MiB)
	atMost(t, "reserved addresses", f.sim.Usage().AddressBytes, 5*f.Snapshot().Device.Total)
}

// A job leaves its memory in pieces, and must fit again under the limit that it fitted.
func TestJobFitsASecondTime(t *testing.T) {
	eachCap(t, 320*MiB, alloc.Config{}, func(_ *testing.T, f fixture) {
		s := f.Lease()
		for range 3 {
			kept := append(f.allocMany(s, 7, 4*MiB), f.Alloc(s, 4*KiB), f.Alloc(s, 160*KiB), f.Alloc(s, 16*MiB))
			kept = append(kept, f.scatter(s, 1, 16*MiB)...)
			f.Free(append(kept, f.Alloc(s, 256*MiB))...)
		}
	})
}

func TestPagesAreFitForRDMAWhereTheDeviceAllows(t *testing.T) {
	for _, allowed := range []bool{true, false} {
		driver := &optionsDriver{Driver: sim.New(sim.Config{NoRDMA: !allowed})}
		a, err := alloc.Open(alloc.Config{Driver: driver})
		if err == nil {
			err = errors.Join(a.Reserve(2*MiB), a.Close())
		}
		if err != nil || len(driver.seen) != 1 || driver.seen[0].RDMA != allowed {
			t.Errorf("where RDMA is %t, pages were made with %+v: %v", allowed, driver.seen, err)
		}
	}
}

type optionsDriver struct {
	cuda.Driver
	seen []cuda.MemOptions
}

func (d *optionsDriver) MemCreateWithOptions(size int64, dev cuda.Device, options cuda.MemOptions) (cuda.MemHandle, error) {
	d.seen = append(d.seen, options)
	return d.Driver.MemCreateWithOptions(size, dev, options)
}

// WSL2 says "not ready" when it cannot make memory resident, at any of three calls.
func TestNotReadyIsAShortage(t *testing.T) {
	for _, method := range []string{"MemCreate", "MemMap", "MemSetAccess"} {
		f := openSim(t, sim.Config{}, alloc.Config{})
		s := f.Lease()
		f.sim.Fail(sim.Failure{Method: method, Persist: true, Result: cuda.ErrNotReady})
		f.wantOutOfMemory(s.Alloc(64 * MiB))
		f.sim.Heal()
		f.churn(s, 64*MiB)
	}
}
