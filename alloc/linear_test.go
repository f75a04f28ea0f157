package alloc_test

import (
	"runtime"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

// Ten times the rounds must not take more driver calls for each, though no work ever finishes.
func TestCallsStayLinear(t *testing.T) {
	for name, prepare := range map[string]func(f fixture) (round func()){
		"adopting one stream again and again": func(f fixture) func() {
			raw, destroy := f.foreignStream()
			f.tb.Cleanup(destroy)
			return func() {
				s := f.adopt(raw)
				f.Free(f.touch(s, f.Alloc(s, MiB)))
				f.Must(s.Release())
				atMost(f.tb, "reserved", f.Stats().Reserved, 16*MiB)
			}
		},
		"adopting 32 streams in turn": func(f fixture) func() {
			var raws []cuda.Stream
			for range 32 {
				raw, destroy := f.foreignStream()
				f.tb.Cleanup(destroy)
				raws = append(raws, raw)
			}
			return func() {
				s := f.adopt(raws[0])
				raws = append(raws[1:], raws[0])
				f.Free(f.touch(s, f.Alloc(s, MiB)))
				f.Must(s.Release())
				atMost(f.tb, "reserved", f.Stats().Reserved, 2*32*2*MiB)
			}
		},
		"adopting a new stream each time": func(f fixture) func() {
			return func() {
				raw, destroy := f.foreignStream()
				s := f.adopt(raw)
				f.Free(f.touch(s, f.Alloc(s, MiB)))
				f.Must(s.Release())
				destroy()
			}
		},
		"a miss beside busy streams": func(f fixture) func() {
			return func() {
				s := f.Lease()
				f.Free(f.touch(s, f.Alloc(s, 12*MiB)))
			}
		},
		"frees pending on one stream": func(f fixture) func() {
			s, user := f.Lease(), f.Lease()
			return func() { f.Free(f.touch(user, f.Alloc(s, 2*MiB))) }
		},
		"frees pending on a stream each": func(f fixture) func() {
			s := f.Lease()
			return func() { f.Free(f.touch(f.Lease(), f.Alloc(s, 2*MiB))) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := openSim(t, sim.Config{Lazy: true}, alloc.Config{})
			round := prepare(f)
			callsEach := func(rounds int) int {
				before := f.sim.Calls()
				for range rounds {
					round()
				}
				return (f.sim.Calls() - before) / rounds
			}
			callsEach(50)
			few := callsEach(100)
			atMost(t, "driver calls a round", callsEach(1000), few*3/2)
		})
	}
}

// Each call takes an idle page from the home range, and maps it near the end of the buffer's.
func TestBackingAPageMakesNoMoreGarbageInALargerRange(t *testing.T) {
	const calls = 256
	bytesEach := func(size int64) int64 {
		f := openSim(t, sim.Config{}, alloc.Config{Limit: size})
		s := f.Lease()
		buffer, err := s.AllocElastic(size)
		f.Must(err)
		f.Must(f.Reserve(size))
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		for at := size - calls*2*MiB; at < size; at += 2 * MiB {
			f.Must(buffer.Back(s, at, 2*MiB))
		}
		runtime.ReadMemStats(&after)
		f.Must(buffer.Free())
		return int64(after.TotalAlloc-before.TotalAlloc) / calls
	}
	small, large := bytesEach(GiB), bytesEach(30*GiB)
	atMost(t, "bytes allocated for each call", large, 2*small)
}

func TestBorrowingFromPendingFreesStaysLinear(t *testing.T) {
	const pending = 1600
	f := openSim(t, sim.Config{Lazy: true}, alloc.Config{Limit: pending * 128 * KiB})
	s, user := f.Lease(), f.Lease()
	for range 2 * pending {
		f.Free(f.touch(user, f.Alloc(s, 128*KiB)))
	}
	// Each of these misses looks at every pending block.
	atMost(t, "misses", f.Stats().Misses, pending/8)
}

func TestManyBusyHolesComeBackWhenTheirWorkEnds(t *testing.T) {
	f := openSim(t, sim.Config{Lazy: true}, alloc.Config{})
	s, other := f.Lease(), f.Lease()
	kept := f.scatter(other, 200, 4*MiB)
	kept = append(kept, f.Alloc(s, 64*MiB), f.Alloc(s, 64*MiB))
	f.Sync(other)
	reserved := f.Stats().Reserved
	kept = append(kept, f.allocMany(s, 100, 4*MiB)...)
	equal(t, "reserved", f.Stats().Reserved, reserved)
	f.Free(kept...)
}
