package capture_test

import (
	"context"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/transfer"
)

func (r *rig) transientGraph(size int64, seed uint32) (g *capture.Graph, out alloc.Buffer) {
	return r.capture(func(c *capture.Scope) {
		out = r.filled(r.s, size, seed)
		r.Must(c.Transient(out))
	}), out
}

func TestTransientOutputs(t *testing.T) {
	each(t, paged, func(r *rig) {
		var graphs [4]*capture.Graph
		var outputs [4]alloc.Buffer
		for i := range graphs {
			graphs[i], outputs[i] = r.transientGraph(int64(400-100*i)*MiB, uint32(i))
		}
		r.wantCost(r.pool, 400*MiB, 420*MiB)
		for _, i := range []int{2, 0, 3, 1, 0} {
			r.launch(r.s, graphs[i])
			r.expect(r.s, outputs[i], uint32(i))
		}

		p := r.On(r.s, outputs[0])
		for how, use := range map[string]func(*capture.Scope) error{
			"noted":    func(*capture.Scope) error { return errorOf(outputs[0].On(r.s)) },
			"declared": func(c *capture.Scope) error { return c.Keep(outputs[0]) },
			"found":    func(*capture.Scope) error { r.addAt(r.s, p, p, KiB, 1); return nil },
		} {
			r.wantError("a transient output "+how+" in another capture", errorOf(r.try(r.s, r.pool, use)), alloc.ErrTransient)
		}
	})
}

func TestLaunchWaitsForReadersOfTransientOutput(t *testing.T) {
	each(t, paged, func(r *rig) {
		first, out := r.transientGraph(32*MiB, 1)
		second, reader := r.hungry(r.s, r.pool, 32*MiB), r.stream()
		for range 2 {
			r.launch(r.s, first)
			r.follow(reader, r.s)
			resume := r.stall(reader)
			r.Check(reader, out, 1)
			r.launch(r.s, second)
			resume()
			r.Sync(r.s, reader)
		}
	})
}

// A graph of another pool may read a transient output, and is a reader like any other.
func TestLaunchWaitsForGraphThatReadsTransientOutput(t *testing.T) {
	each(t, paged, func(r *rig) {
		first, out := r.transientGraph(32*MiB, 1)
		second, reader := r.hungry(r.s, r.pool, 32*MiB), r.stream()
		reading, result := r.stepGraph(r.newPool("other"), out, 0)
		r.launch(r.s, first)
		r.follow(reader, r.s)
		resume := r.stall(reader)
		r.launch(reader, reading)
		r.launch(r.s, second)
		resume()
		r.Sync(r.s)
		r.expect(reader, result, 2)
	})
}

func TestFreeingTransientOutputLeavesScratchAlone(t *testing.T) {
	each(t, anywhere, func(r *rig) {
		first, out := r.transientGraph(32*MiB, 1)
		second, other := r.hungry(r.s, r.pool, 32*MiB), r.stream()
		r.launch(r.s, first)
		r.close(first)
		resume := r.stall(other)
		r.launch(other, second)
		r.Free(out)
		r.trample(r.s, 32*MiB)
		r.Sync(r.s)
		resume()
	})
}

func TestAnnouncedGraphCannotUseTransientOutput(t *testing.T) {
	each(t, simAndGPU, func(r *rig) {
		_, out := r.transientGraph(MiB, 1)
		p := r.On(r.s, out)
		f, err := capture.Announce(r.s, r.newPool("other"))
		r.Must(err)
		g := r.rawCapture(r.s, func() { r.addAt(r.s, p, p, MiB, 1) })
		r.wantError("End", f.End(g.graph), alloc.ErrTransient)
		r.wantError("Close after a failed End", f.Close(), alloc.ErrClosed)
	})
}

func TestStaleTransientOutputIsRefused(t *testing.T) {
	each(t, anywhere, func(r *rig) {
		overwrite := r.hungry(r.s, r.pool, 16*MiB)
		r.launch(r.s, overwrite)
		first, out := r.transientGraph(16*MiB, 1)
		r.On(r.s, out) // its address can be taken before the first launch
		reading, result := r.stepGraph(r.newPool("other"), out, 0)
		interrupted := r.captureIn(r.s, r.newPool("pieces"), func(c *capture.Scope) {
			r.Must(c.Eager(overwrite.Launch))
			r.Check(r.s, out, 1)
		})
		r.launch(r.s, first)
		r.wantError("a piece after the overwrite", interrupted.Launch(r.s), alloc.ErrTransient)
		r.wantError("On", errorOf(out.On(r.s)), alloc.ErrTransient)
		r.wantError("a copy", errorOf(transfer.Copy(r.s, result, out)), alloc.ErrTransient)
		r.wantError("a download", transfer.Download(context.Background(), r.s, make([]byte, out.Size()), out), alloc.ErrTransient)
		r.wantError("another pool's graph", reading.Launch(r.s), alloc.ErrTransient)
		r.launch(r.s, first, reading)
		r.expect(r.s, result, 2)
	})
}
