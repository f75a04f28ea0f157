package alloc_test

import (
	"errors"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda/sim"
)

func TestWhatIsAvailableInAPoolFitsThere(t *testing.T) {
	for name, trait := range map[string]alloc.PoolOption{
		"mapped": alloc.PoolLimit(0), "sleepable": alloc.Sleepable(), "plain": alloc.PlainSegments(), "managed": alloc.Managed(),
	} {
		t.Run(name, func(t *testing.T) {
			for _, c := range []struct{ poolLimit, live, want int64 }{
				{101 * MiB, 0, 100 * MiB}, {100 * MiB, 40 * MiB, 60 * MiB}, {100 * MiB, 98 * MiB, 2 * MiB}, {512 * MiB, 40 * MiB, 216 * MiB},
			} {
				f := openSim(t, sim.Config{}, alloc.Config{Limit: 256 * MiB})
				s, pool := f.Lease(), f.pool("limited", trait, alloc.PoolLimit(c.poolLimit))
				live := f.allocIn(pool, s, c.live)
				f.Churn(s, 128*MiB) // idle memory is available too
				f.Sync(s)
				bytes, err := pool.Available()
				f.Must(err)
				equal(t, "available", bytes, c.want)
				wantError(t, "a unit more", errOf(pool.Alloc(s, bytes+2*MiB)), alloc.ErrOutOfMemory)
				f.Free(f.allocIn(pool, s, bytes), live)
			}
		})
	}
}

func TestAvailableInAGraphPool(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{Limit: 256 * MiB})
	s, pool := f.Lease(), f.graphPool()
	f.Must(errors.Join(pool.SetLimit(100*MiB), pool.Reserve(64*MiB)))
	rest := f.Alloc(s, 192*MiB)
	bytes, err := pool.Available()
	f.Must(err)
	equal(t, "available when all else is taken", bytes, 64*MiB)
	f.Free(rest)
	f.Sync(s)
	bytes, err = pool.Available()
	f.Must(err)
	equal(t, "available under the pool's limit", bytes, 100*MiB)
	f.capture(s, pool, func() { f.Churn(s, bytes) })

	f.Must(pool.Sleep(t.Context(), alloc.DiscardContents))
	wantError(t, "in sleep", errOf(pool.Available()), alloc.ErrAsleep)
	wantError(t, "a nil pool", errOf((*capture.Pool)(nil).Available()), alloc.ErrInvalid)
}
