package capture_test

import (
	"context"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
)

func TestMisuseInsideCaptureLeavesItValid(t *testing.T) {
	each(t, anywhere, func(r *rig) {
		in, other := r.filled(r.s, MiB, 1), r.stream()
		earlier := r.hungry(r.s, r.pool, MiB)
		freed, closed := r.Alloc(r.s, MiB), r.eagerPool("closed")
		r.Free(freed)
		r.close(closed)
		var out alloc.Buffer
		g := r.capture(func(c *capture.Scope) {
			out = r.step(r.s, in, 0)
			inside, err := r.s.Record()
			r.Must(err)
			ctx := context.Background()
			r.wantError("Sync", r.s.Sync(ctx), alloc.ErrCapturing)
			r.wantError("Release", r.s.Release(), alloc.ErrCapturing)
			r.wantError("Launch", earlier.Launch(r.s), alloc.ErrCapturing)
			r.wantError("Run", errorOf(r.try(r.s, r.pool, nothing)), alloc.ErrCapturing)
			r.wantError("Announce", errorOf(capture.Announce(r.s, r.pool)), alloc.ErrCapturing)
			r.wantError("closing the allocator", r.Close(), alloc.ErrBusy)
			r.wantError("using an output early", errorOf(out.On(other)), alloc.ErrOutsideCapture)
			r.wantError("polling a captured event", errorOf(inside.Done()), alloc.ErrOutsideCapture)
			r.wantError("waiting for a captured event", inside.Wait(ctx), alloc.ErrOutsideCapture)
			r.wantError("Transient of an input", c.Transient(in), alloc.ErrInvalid)
			r.wantError("Keep of a freed buffer", c.Keep(in, freed), alloc.ErrFreed)
			r.wantError("KeepPool of a closed pool", c.KeepPool(closed), alloc.ErrClosed)
			r.wantError("KeepPool of no pool", c.KeepPool(nil), alloc.ErrInvalid)
			r.wantError("AllocLasting of a negative size", errorOf(c.AllocLasting(-1)), alloc.ErrInvalid)
			r.Must(c.Keep(alloc.Buffer{}))
			r.launch(other, earlier)
		})
		r.launch(r.s, g)
		r.expect(r.s, out, 2)
	})
}

func TestScopeAfterCapture(t *testing.T) {
	each(t, simAndGPU, func(r *rig) {
		var c *capture.Scope
		var out alloc.Buffer
		var inside alloc.Event
		g := r.capture(func(scope *capture.Scope) {
			c, out = scope, r.filled(r.s, MiB, 1)
			var err error
			inside, err = r.s.Record()
			r.Must(err)
		})
		for name, err := range map[string]error{
			"SetName":      c.SetName("late"),
			"Keep":         c.Keep(out),
			"KeepPool":     c.KeepPool(r.eagerPool("late")),
			"Transient":    c.Transient(out),
			"AllocLasting": errorOf(c.AllocLasting(MiB)),
			"Eager":        c.Eager(nil),
			"Wait":         r.stream().Wait(inside),
		} {
			r.wantError(name, err, alloc.ErrOutsideCapture)
		}
		r.launch(r.s, g)
		r.expect(r.s, out, 1)
	})
}

func TestWrongArguments(t *testing.T) {
	each(t, simAndGPU, func(r *rig) {
		g, released := r.hungry(r.s, r.pool, MiB), r.Lease()
		r.Must(released.Release())
		r.wantError("Run with no pool", errorOf(r.try(r.s, nil, nothing)), alloc.ErrInvalid)
		r.wantError("Run with no stream", errorOf(r.try(alloc.Stream{}, r.pool, nothing)), alloc.ErrReleased)
		r.wantError("Announce on a released stream", errorOf(capture.Announce(released, r.pool)), alloc.ErrReleased)
		r.wantError("Launch on a released stream", g.Launch(released), alloc.ErrReleased)
		r.wantError("a negative reservation", r.pool.Reserve(-1), alloc.ErrInvalid)
		r.wantError("a negative limit", errorOf(capture.NewPool(r.Allocator, "", alloc.PoolLimit(-1))), alloc.ErrInvalid)

		second := testalloc.Open(goroutineTB{r.tb}, r.Device, alloc.Config{})
		s := second.Lease()
		b := second.Alloc(s, MiB)
		pool, err := second.NewPool("second")
		r.Must(err)
		r.wantError("Run on another allocator", errorOf(r.try(s, r.pool, nothing)), alloc.ErrOtherAllocator)
		r.wantError("Launch on another allocator", g.Launch(s), alloc.ErrOtherAllocator)
		r.capture(func(c *capture.Scope) {
			r.wantError("Keep", c.Keep(b), alloc.ErrOtherAllocator)
			r.wantError("KeepPool", c.KeepPool(pool), alloc.ErrOtherAllocator)
			r.wantError("forking", order(s, r.s), alloc.ErrOtherAllocator)
		})
		r.Free(b)
	})
}

func TestClosingAllocatorEndsItsGraphs(t *testing.T) {
	each(t, anywhere, func(r *rig) {
		f := testalloc.Open(goroutineTB{r.tb}, r.Device, alloc.Config{})
		s := f.Lease()
		pool, err := capture.NewPool(f.Allocator, "left open", r.poolOptions()...)
		r.Must(err)
		g := r.hungry(s, pool, 32*MiB)
		r.launch(s, g)
		r.close(f) // the simulated device reports whatever this leaks
		r.wantError("Launch", g.Launch(s), alloc.ErrClosed)
		r.wantError("closing the graph", g.Close(), alloc.ErrClosed)
		r.wantError("Share", errorOf(pool.Share()), alloc.ErrClosed)
		r.wantError("Measure", errorOf(capture.Measure(f.Allocator, func(*capture.Pool) error { return nil })), alloc.ErrClosed)
	})
}

func TestEmptyCapture(t *testing.T) {
	each(t, anywhere, func(r *rig) {
		r.launch(r.s, r.capture(func(*capture.Scope) {}))
		r.wantCost(r.pool, 0, 0)
	})
}
