package graph_test

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/graph"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/stream/lease"
)

// A checkpoint of any moment can be restored at any later one, however the pool's blocks
// have been split, stitched and reclassified since. So can its buffers by their bare addresses.
func TestCheckpointsRestore(t *testing.T) {
	for seed := range uint64(12) {
		d := sim.New(sim.Config{})
		a := must(core.Open(core.Config{Driver: d, Log: slog.New(slog.DiscardHandler)}))
		h, random := a.Heap(), rand.New(rand.NewPCG(seed, 0))
		s := must(h.Lease(t.Context(), lease.Options{}))
		pool := must(graph.NewPool(a.Graphs(), "ordered", []heap.PoolOption{func(o *heap.PoolOptions) { o.Ordered, o.Sleepable = true, seed%2 == 0 }}))
		handle := pool.Handle()

		type saved struct {
			was   heap.Buffer
			place graph.Place
		}
		var live []heap.Buffer
		var checkpoints [][]saved
		freeAll := func() {
			for _, b := range live {
				must(0, b.Free())
			}
			live = nil
		}
		for range 40 {
			for range 20 {
				if i := random.IntN(16); i < len(live) {
					must(0, live[i].Free())
					live = slices.Delete(live, i, i+1)
				} else {
					live = append(live, must(handle.Alloc(s, 1+random.Int64N(1<<(12+random.IntN(16))))))
				}
			}
			var now []saved
			for _, b := range live {
				now = append(now, saved{b, must(pool.PlaceOf(b))})
			}
			checkpoints = append(checkpoints, now)
			freeAll()
			must(h.Trim(0))
			for _, old := range checkpoints[random.IntN(len(checkpoints))] {
				restore := func() (heap.Buffer, error) { return pool.AllocAt(old.place) }
				if seed%3 == 0 {
					restore = func() (heap.Buffer, error) {
						return pool.Alloc(s, nil, arena.Request{N: old.was.Size(), At: old.was.Addr()})
					}
				}
				b, err := restore()
				if err != nil || b.Addr() != old.was.Addr() || b.Size() != old.was.Size() {
					t.Fatalf("seed %d: got %d bytes at %#x and error %v, want %d at %#x", seed, b.Size(), b.Addr(), err, old.was.Size(), old.was.Addr())
				}
				live = append(live, b)
			}
			must(0, a.Check())
		}

		if d.Usage().Mappings <= d.Usage().Handles { // a stitched page is mapped twice
			t.Errorf("seed %d stitched nothing", seed)
		}
		freeAll()
		must(0, core.ClosePool(handle))
		must(h.Trim(0))
		if left := d.Usage(); left.PhysicalBytes != 0 || left.Mappings != 0 {
			t.Errorf("seed %d: the closed pool leaves %d bytes and %d mappings", seed, left.PhysicalBytes, left.Mappings)
		}
		must(a.Close(context.Background()))
		must(0, errors.Join(d.Err(), d.Leaks()))
	}
}
