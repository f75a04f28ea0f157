package capture_test

import (
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

func TestGraphWithALibrarysAllocationLaunchesAgain(t *testing.T) {
	each(t, simAndGPU, func(r *rig) {
		count := r.filled(r.s, KiB, 0)
		g := r.capture(func(*capture.Scope) {
			p, err := count.On(r.s)
			r.Must(err)
			r.do(r.s, func(raw cuda.Stream) error { return r.Device.CaptureNode(raw, cuda.NodeMemAlloc) })
			r.do(r.s, func(raw cuda.Stream) error { return r.Device.Add(raw, p, p, KiB, 1) })
		})
		r.launch(r.s, g, g, g)
		r.expect(r.s, count, 3)
	})
}

func TestPriorities(t *testing.T) {
	each(t, onSim, func(r *rig) {
		var ranAt [2]int
		r.Device.Sim.Register("note", []int{4}, func(k *sim.Kernel) { ranAt[k.Arg(0)] = k.Priority() })
		urgent := r.Lease(alloc.Priority(-3))
		forking := func(fork alloc.Stream) *capture.Graph {
			return r.capture(func(*capture.Scope) {
				r.rawFollow(fork, r.s)
				for i, s := range []alloc.Stream{r.s, fork} {
					r.do(s, func(raw cuda.Stream) error { return r.Device.Sim.Launch(raw, "note", uint64(i)) })
				}
				r.rawFollow(r.s, fork)
			})
		}
		r.launch(r.s, forking(urgent))
		equal(r, "with an urgent fork", ranAt, [2]int{0, -3})
		r.launch(urgent, forking(r.stream()))
		equal(r, "of one priority, launched on an urgent stream", ranAt, [2]int{-3, -3})
		r.Sync(urgent)
	})
}
