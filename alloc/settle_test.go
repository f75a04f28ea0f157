package alloc_test

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
)

// Streams that run together must stop taking each other's idle memory.
func TestConcurrentStreamsSettle(t *testing.T) {
	const streams, pairs = 8, 40_000
	for _, live := range []int{1, 30, 1000} {
		f := openSim(t, sim.Config{}, alloc.Config{})
		random := rand.New(rand.NewPCG(1, 2))
		var leases [streams]alloc.Stream
		for i := range leases {
			leases[i] = f.Lease()
		}
		buffers := make([]alloc.Buffer, streams*live)
		churn := func() (misses int64) {
			before := f.Stats().Misses
			for range pairs {
				i := random.IntN(len(buffers))
				f.Must(buffers[i].Free())
				buffers[i] = f.Alloc(leases[i%streams], int64(math.Exp2(8+14*random.Float64())))
			}
			return f.Stats().Misses - before
		}
		churn()
		churn()
		if misses := churn(); misses > pairs/200 {
			t.Errorf("with %d live buffers a stream, %d of %d allocations still miss", live, misses, pairs)
		}
		f.Free(buffers...)
	}
}

// A Sync that finds nothing live is no reason to give the stream's memory away.
func TestStreamsThatSyncAfterEachRequestKeepTheirCaches(t *testing.T) {
	const rounds = 1000
	f := openSim(t, sim.Config{}, alloc.Config{})
	first, second := f.Lease(), f.Lease()
	x, y, z := f.Alloc(first, 32*MiB), f.Alloc(first, 32*MiB), f.Alloc(first, 32*MiB)
	f.Free(x, z)
	f.Free(f.Alloc(first, 64*MiB), y) // leaves a stitched mapping, as most programs have
	for range rounds {
		x, y := f.Alloc(first, MiB), f.Alloc(second, MiB)
		f.Free(x, y)
		f.Sync(first, second)
	}
	if misses := f.Stats().Misses; misses > 10 {
		t.Errorf("%d of %d allocations missed", misses, 2*rounds)
	}
}
