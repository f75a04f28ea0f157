package capture_test

import (
	"os"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// sizedPool makes a pool with one graph, and sizes it by a snapshot.
func (r *rig) sizedPool() (*capture.Pool, *capture.Graph) {
	pool := r.newPool("sized")
	g := r.hungry(r.s, pool, 4*MiB)
	before := pool.Stats()
	r.wantCost(pool, 4*MiB, 4*MiB)
	equal(r, "the pool after a snapshot", pool.Stats(), before)
	equal(r, "the use count", before.UseCount(), 2)
	return pool, g
}

// nextWindow returns where a new graph's addresses begin.
func (r *rig) nextWindow() uint64 {
	g := r.hungry(r.s, r.pool, MiB)
	defer r.close(g)
	graphs := r.Snapshot().Graphs
	return graphs[len(graphs)-1].Window
}

func TestManyPools(t *testing.T) {
	// Each snapshot lists every pool, so few rounds fit beside 400 of them.
	for name, c := range map[string]struct{ kept, rounds int }{"alone": {0, 2000}, "beside 400": {400, 20}} {
		t.Run(name, func(t *testing.T) {
			each(t, simAndGPU, func(r *rig) {
				for range c.kept {
					r.hungry(r.s, r.newPool("kept"), 2*MiB)
				}
				var last pools.ID
				window := r.nextWindow()
				for range r.repeats(c.rounds) {
					pool, g := r.sizedPool()
					within(r, "a new pool's ID", pool.ID(), last+1, ^pools.ID(0))
					last = pool.ID()
					r.close(g, pool)
				}
				equal(r, "the next window's address", r.nextWindow(), window)
				r.settle()
				equal(r, "pools left", len(r.Stats().Pools), 2+c.kept)
				equal(r, "reserved bytes", r.Stats().Reserved, int64(c.kept)*2*MiB)
				if d := r.Device.Sim; d != nil {
					equal(r, "executable graphs", d.Usage().Execs, c.kept)
					within(r, "address reservations", d.Usage().Reservations, 0, 1)
				}
			})
		})
	}
}

func TestEngineRebuild(t *testing.T) {
	each(t, anywhere, func(r *rig) {
		in := r.filled(r.s, MiB, 1)
		var first int64
		for build := range 3 {
			g, out := r.stepGraph(r.pool, in, 64*MiB)
			r.launch(r.s, g)
			r.expect(r.s, out, 2)
			r.Free(out)
			r.close(g)
			equal(r, "the use count with no graph", r.pool.Stats().UseCount(), 1)
			if build == 0 {
				first = r.Stats().PeakReserved
			}
		}
		equal(r, "the peak after rebuilding", r.Stats().PeakReserved, first)
		r.close(r.pool)
		_, err := r.try(r.s, r.pool, nothing)
		r.wantError("capturing into a closed pool", err, alloc.ErrClosed)
	})
}

func TestTwoEngines(t *testing.T) {
	each(t, anywhere, func(r *rig) {
		draft := r.pool
		target, err := draft.Share()
		r.Must(err)
		in := r.filled(r.s, MiB, 1)
		drafting := r.hungry(r.s, draft, 32*MiB)
		first, middle := r.stepGraph(target, in, 32*MiB)
		r.launch(r.s, drafting)
		r.close(drafting, draft)
		r.wantError("closing a handle twice", draft.Close(), alloc.ErrClosed)
		r.wantError("closing a graph twice", drafting.Close(), alloc.ErrClosed)
		equal(r, "the use count", target.Stats().UseCount(), 2)

		second, out := r.stepGraph(target, middle, 32*MiB)
		r.launch(r.s, first, second)
		r.expect(r.s, out, 3)
		if r.shares() {
			r.wantCost(target, 32*MiB, 36*MiB)
		}
		r.close(target)
	})
}

func TestSurvivor(t *testing.T) {
	each(t, anywhere, func(r *rig) {
		var kept alloc.Buffer
		g := r.capture(func(*capture.Scope) {
			big := r.filled(r.s, 512*MiB, junk)
			kept = r.filled(r.s, 8*MiB, 7)
			r.Must(kept.SetLabel("survivor"))
			r.Free(big)
		})
		r.launch(r.s, g)
		r.close(g, r.pool)
		r.settle()
		r.expect(r.s, kept, 7)
		within(r, "reserved bytes", r.Stats().Reserved, 8*MiB, 10*MiB)

		s := r.Snapshot()
		pool, _ := s.FindPool(r.pool.ID())
		equal(r, "the pool is closed", pool.Closed(), true)
		reasons := s.Pool(pool.ID).Obstacles()
		if len(reasons) != 1 || s.Site(reasons[0].Site).Label != "survivor" {
			r.tb.Errorf("the pool is kept by %+v, want the survivor alone", reasons)
		}
	})
}

func TestPoolLimit(t *testing.T) {
	each(t, anywhere, func(r *rig) {
		r.Must(r.pool.SetLimit(64 * MiB))
		greedy := func(*capture.Scope) error { return errorOf(r.s.Alloc(66 * MiB)) }
		_, err := r.try(r.s, r.pool, greedy)
		r.wantError("a capture over the pool's limit", err, alloc.ErrOutOfMemory)
		r.launch(r.s, r.hungry(r.s, r.pool, 64*MiB))
		r.Must(r.pool.SetLimit(0))
		_, err = r.try(r.s, r.pool, greedy)
		r.Must(err)
	})
}

func TestSnapshotDescribesGraphs(t *testing.T) {
	each(t, simAndGPU, func(r *rig) {
		in := r.filled(r.s, 2*MiB, 1)
		g := r.capture(func(c *capture.Scope) {
			r.Must(c.SetName("decode-8"))
			equal(r, "open captures", r.pool.Stats().Captures, 1)
			r.step(r.s, in, 32*MiB)
		})
		r.launch(r.s, g, g)
		got := r.Snapshot().Graphs[0]
		equal(r, "the graph", got, snapshot.Graph{
			ID: g.ID(), Pool: r.pool.ID(), Name: "decode-8", Shared: 32 * MiB, Private: 2 * MiB, Holds: 1, Launches: 2,
			Began: got.Began, Origin: got.Origin, Window: got.Window,
		})
	})
}

func TestFewAddresses(t *testing.T) {
	each(t, []setting{{name: "sim", sim: sim.Config{Lazy: true, MaxReservation: 4096 * MiB}}}, func(r *rig) {
		in := r.filled(r.s, MiB, 1)
		small, middle := r.stepGraph(r.pool, in, 512*MiB)
		huge, out := r.stepGraph(r.pool, middle, 6000*MiB) // more than any window can be
		r.launch(r.s, small, huge, small)
		r.expect(r.s, out, 3)
	})
}

func TestPoolsArePlainIfNCCLRegistersBuffers(t *testing.T) {
	for value, want := range map[string]snapshot.SegmentKind{"": snapshot.Window, "0": snapshot.Window, "1": snapshot.Plain} {
		t.Run("set to "+value, func(t *testing.T) {
			t.Setenv("NCCL_GRAPH_REGISTER", value)
			each(t, onSim, func(r *rig) {
				r.hungry(r.s, r.pool, 2*MiB)
				equal(r, "the kind of segment", r.Snapshot().Segments[0].Kind, want)
				equal(r, "NCCL_GRAPH_REGISTER", os.Getenv("NCCL_GRAPH_REGISTER"), value)
			})
		})
	}
}
