package alloc_test

import (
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
