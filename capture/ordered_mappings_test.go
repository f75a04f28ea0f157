package capture_test

import (
	"math/rand/v2"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
)

// Sizes that never repeat need ever new stitched mappings. Only a pool whose freed addresses
// nothing can name may drop the old ones.
func TestOrderedPoolKeepsOldMappingsOnlyForGraphsAndCheckpoints(t *testing.T) {
	for _, had := range []string{"nothing", "a capture", "a checkpoint"} {
		t.Run(had, func(t *testing.T) {
			t.Parallel()
			f := testalloc.OpenParts(t, sim.Config{Memory: 80 * testalloc.GiB}, alloc.Config{})
			s, random := f.Lease(), rand.New(rand.NewPCG(1, 2))
			pool, err := capture.NewPool(f.Allocator, "ordered", capture.CallerOrdered())
			f.Must(err)
			live := make([]alloc.Buffer, 64)
			run := func(requests int) (mapped int) {
				for range requests {
					b := &live[random.IntN(len(live))]
					f.Free(*b)
					*b, err = pool.Alloc(s, 1+random.Int64N(256*MiB))
					f.Must(err)
				}
				return f.Sim.Usage().Mappings
			}
			early := run(3000)
			switch had {
			case "a capture":
				foreign, err := capture.Announce(s, pool)
				f.Must(err)
				f.Must(foreign.Close())
			case "a checkpoint":
				f.Must(errorOf(pool.PlaceOf(live[0])))
			}
			unmapped := f.Sim.Calls("MemUnmap")
			var old []cuda.DevicePtr
			for _, b := range live {
				old = append(old, f.On(s, b))
			}
			if had == "nothing" {
				if before, after := run(15000), run(3000); after-before > early/4 {
					t.Errorf("the first 3,000 requests added %d mappings, and the last still %d", early, after-before)
				}
				f.Free(live...)
				return
			}
			run(6000)
			f.Free(live...)
			testalloc.Equal(t, "calls that unmap", f.Sim.Calls("MemUnmap"), unmapped)
			for _, p := range old { // the simulator reports an address that is not mapped
				f.Must(f.Sim.Enqueue(f.Raw(s), sim.Read(p, 1)))
			}
		})
	}
}
