package alloc_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
)

// A trainer offloads its weights and keeps its adapters.
func TestSmallBuffersPinNoLargePages(t *testing.T) {
	const weights = 5 * GiB
	for name, earlier := range map[string]func(fixture, alloc.Stream){
		"with no cache":        func(fixture, alloc.Stream) {},
		"in a finished cache":  func(f fixture, s alloc.Stream) { f.churn(s, weights); f.Sync(s) },
		"in a busy cache":      func(f fixture, s alloc.Stream) { f.churn(s, weights) },
		"in a reservation":     func(f fixture, _ alloc.Stream) { f.Must(f.Reserve(weights)) },
		"in another's cache":   func(f fixture, s alloc.Stream) { other := f.Lease(); f.churn(other, weights); f.follow(s, other) },
		"with the device full": func(f fixture, _ alloc.Stream) { f.Must(f.Reserve(80 * GiB)) },
	} {
		for _, size := range []int64{8 * KiB, 256 * KiB, MiB} {
			t.Run(fmt.Sprint(name, " ", size), func(t *testing.T) {
				f := openSim(t, sim.Config{Memory: 80 * GiB, Lazy: true}, alloc.Config{})
				s := f.Lease()
				earlier(f, s)
				var large, small []alloc.Buffer
				for range 64 {
					large, small = append(large, f.Alloc(s, 31*MiB), f.Alloc(s, 47*MiB)), append(small, f.Alloc(s, size))
				}
				f.Free(large...)
				f.Must(f.Synchronize())
				f.trim(0)
				atMost(t, "reserved", f.Stats().Reserved, 64*size+2*MiB)
				f.Free(small...)
			})
		}
	}
}

// Only two buffers of 0.7 MiB fit in a unit, so they must lie across units, also while large buffers grow between them.
func TestSmallBuffersPackDensely(t *testing.T) {
	for _, size := range []int64{300 * KiB, 410 * KiB, 513 * KiB, 683 * KiB, 810 * KiB, 1000 * KiB} {
		const count = 2000
		live := count * (size + 4*MiB)
		for _, limit := range []int64{0, live + 4*MiB} {
			f := openSim(t, sim.Config{Memory: 80 * GiB}, alloc.Config{Limit: limit})
			s := f.Lease()
			var all []alloc.Buffer
			for range count {
				all = append(all, f.Alloc(s, size), f.Alloc(s, 4*MiB))
			}
			atMost(t, fmt.Sprint("the waste of buffers of ", size), f.Stats().Reserved-live, 32*MiB)
			f.Free(all...)
		}
	}
}

// Keeping the two kinds apart must not make a program hold the peak of each.
func TestSmallAndLargeBuffersTakeOverEachOthersMemory(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	s := f.Lease()
	for range 2 {
		f.churn(s, GiB)
		f.Sync(s)
		f.Free(f.allocMany(s, 1024, MiB)...)
	}
	atMost(t, "peak reserved", f.Stats().PeakReserved, GiB+GiB/32)
}

func TestSmallBuffersTakeManyFreeUnitsInAMiss(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	s := f.Lease()
	f.Free(f.allocMany(s, 512, MiB)...)
	f.churn(s, 480*MiB)
	before := f.Stats()
	f.Free(f.allocMany(s, 512, MiB)...)
	atMost(t, "misses for 240 units", f.Stats().Misses-before.Misses, 16)
	equal(t, "reserved", f.Stats().Reserved, before.Reserved)
}

// A snapshot tells stranded from idle by the bounds of its pages, whatever their sizes.
func TestTrimReleasesWhatASnapshotCallsIdle(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	s, random := f.Lease(), rand.New(rand.NewPCG(1, 2))
	var live []alloc.Buffer
	for range 10 {
		for range 30 {
			live = append(live, f.Alloc(s, 1+random.Int64N(KiB<<random.IntN(20))))
		}
		random.Shuffle(len(live), func(i, j int) { live[i], live[j] = live[j], live[i] })
		f.Free(live[len(live)/2:]...)
		live = live[:len(live)/2]
		f.Sync(s)
		before := f.Snapshot().All().Usage()
		released, err := f.Trim(0)
		f.Must(err)
		if after := f.Snapshot().All().Usage(); released != before.Idle || after.Idle != 0 || after.Stranded != before.Stranded {
			t.Errorf("a trim released %d bytes, from %+v to %+v", released, before, after)
		}
	}
	f.Free(live...)
}
