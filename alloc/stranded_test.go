package alloc_test

import (
	"math/rand/v2"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
)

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
