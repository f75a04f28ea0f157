package capture_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
)

const GiB = 1024 * MiB

func (r *rig) lend(s alloc.Stream, work func(*capture.Lent)) {
	r.tb.Helper()
	r.Must(r.pool.Lend(s, func(l *capture.Lent) error { work(l); return nil }))
}

// prefill is eager work on s whose live bytes peak at size, in buffers of varied sizes.
func (r *rig) prefill(s alloc.Stream, size int64, random *rand.Rand) {
	var live []alloc.Buffer
	left := size
	for range 40 {
		want := min(size/64+random.Int64N(size/4), size) &^ 255
		for want > left {
			i := random.IntN(len(live))
			left += live[i].Size()
			r.Free(live[i])
			live = append(live[:i], live[i+1:]...)
		}
		live, left = append(live, r.Alloc(s, want)), left-want
		r.Fill(s, live[len(live)-1], junk)
	}
	r.Fill(s, r.Alloc(s, left), junk)
}

func (r *rig) memoryCalls() int {
	if r.gpu {
		return 0
	}
	return r.Device.Sim.Calls("MemCreate", "MemRelease", "MemMap", "MemUnmap", "MemSetAccess", "MemAlloc", "MemFree", "MemAddressReserve")
}

func TestLentWorkAndGraphsCostTheLargerOfTheTwo(t *testing.T) {
	each(t, simAndGPU, func(r *rig) {
		g := r.hungry(r.s, r.pool, 2*GiB)
		serve := func() {
			random := rand.New(rand.NewPCG(1, 2))
			for range 5 {
				r.lend(r.s, func(*capture.Lent) { r.prefill(r.s, 2*GiB, random) })
				r.launch(r.s, g)
			}
		}
		serve()
		within(r, "the peak", r.Stats().PeakReserved, 2*GiB, 2*GiB*105/100)
		equal(r, "live bytes", r.Stats().Live, 0)
		r.CheckBooks()
		serve()
		before := r.memoryCalls()
		serve()
		equal(r, "driver memory calls once warm", r.memoryCalls(), before)
		r.settle()
		r.wantCost(r.pool, 2*GiB, 2*GiB)
	})
}

func TestWarmLendCallsNoDriver(t *testing.T) {
	each(t, onSim, func(r *rig) {
		g := r.hungry(r.s, r.pool, 64*MiB)
		work := func(*capture.Lent) { r.Alloc(r.s, 48*MiB) }
		r.lend(r.s, work)
		r.launch(r.s, g)
		before := r.Device.Sim.Calls()
		r.lend(r.s, work)
		equal(r, "driver calls", r.Device.Sim.Calls(), before)

		r.settle() // a trim has nothing to gain from the pages that the graph needs
		before = r.memoryCalls()
		r.lend(r.s, work)
		equal(r, "driver memory calls after a trim", r.memoryCalls(), before)
	})
}

func TestLentWorkTakesItsTurnOnEveryStream(t *testing.T) {
	each(t, anywhere, func(r *rig) {
		launcher, side := r.stream(), r.stream()
		g := r.hungry(r.s, r.pool, 32*MiB)
		for i, s := range []alloc.Stream{r.s, r.stream(), r.s, launcher} {
			resume := r.stall(launcher)
			r.launch(launcher, g)
			r.lend(s, func(*capture.Lent) {
				own, shared := r.Alloc(s, 10*MiB), r.Alloc(s, 10*MiB)
				r.Fill(side, shared, uint32(i)) // with no event: On orders it after the launch
				r.Check(side, shared, uint32(i))
				r.Fill(s, own, 7)
				r.Check(s, own, 7)
			})
			r.launch(launcher, g)
			resume()
		}
	})
}

func TestOutputsOfLentWork(t *testing.T) {
	each(t, anywhere, func(r *rig) {
		reader := r.stream()
		var ofGraph, scratch, transient, lasting alloc.Buffer
		g := r.capture(func(c *capture.Scope) {
			r.scratch(r.s, 32*MiB, junk)
			ofGraph = r.Alloc(r.s, MiB)
			r.Must(c.Transient(ofGraph))
		})
		r.launch(r.s, g)
		var ended *capture.Lent
		r.lend(r.s, func(l *capture.Lent) {
			r.wantError("a graph's transient output", errorOf(ofGraph.On(r.s)), alloc.ErrTransient)
			var err error
			ended, scratch, transient = l, r.Alloc(r.s, MiB), r.Alloc(r.s, 4*MiB)
			lasting, err = l.AllocLasting(4 * MiB)
			r.Must(errors.Join(err, l.Transient(transient)))
			r.wantError("a lasting buffer as transient", l.Transient(lasting), alloc.ErrInvalid)
			r.Fill(r.s, transient, 1)
			r.Fill(r.s, lasting, 2)
		})
		r.wantError("scratch", errorOf(scratch.On(r.s)), alloc.ErrFreed)
		r.wantError("a late Transient", ended.Transient(transient), alloc.ErrClosed)
		r.wantError("a late AllocLasting", errorOf(ended.AllocLasting(1)), alloc.ErrClosed)
		_, err := r.try(r.s, r.newPool("other"), func(*capture.Scope) error { return errorOf(transient.On(r.s)) })
		r.wantError("a transient output in a capture", err, alloc.ErrTransient)

		resume := r.stall(reader)
		r.follow(reader, r.s)
		r.Check(reader, transient, 1)
		r.launch(r.s, g)
		resume()
		r.wantError("a transient output after a launch", errorOf(transient.On(r.s)), alloc.ErrTransient)
		r.lend(r.s, func(l *capture.Lent) { r.wantError("an earlier output", l.Transient(transient), alloc.ErrInvalid) })
		r.Check(r.s, lasting, 2)
		r.CheckBooks()
	})
}

func TestLaunchNeedsNoMemoryWhateverLentWorkTook(t *testing.T) {
	each(t, paged, func(r *rig) {
		g := r.hungry(r.s, r.pool, 64*MiB)
		r.Must(r.SetLimit(128 * MiB))
		r.lend(r.s, func(*capture.Lent) {
			r.Fill(r.s, r.Alloc(r.s, 128*MiB), junk)
			r.wantError("past the limit", errorOf(r.s.Alloc(MiB)), alloc.ErrOutOfMemory)
		})
		r.Fill(r.s, r.Alloc(r.s, 64*MiB), 1) // the pages that only lent work needed
		r.wantError("the graph's pages", errorOf(r.s.Alloc(MiB)), alloc.ErrOutOfMemory)
		r.launch(r.s, g)
		r.lend(r.s, func(*capture.Lent) { r.Fill(r.s, r.Alloc(r.s, 64*MiB), junk) })
		r.close(g)
		r.Fill(r.s, r.Alloc(r.s, 64*MiB), 1)
	})
}

func TestFailedLentWorkLeavesNothing(t *testing.T) {
	each(t, anywhere, func(r *rig) {
		refusal := errors.New("refused")
		work := func(l *capture.Lent) error {
			r.Must(errors.Join(l.Transient(r.Alloc(r.s, MiB)), errorOf(l.AllocLasting(MiB))))
			return refusal
		}
		r.wantError("an error", r.pool.Lend(r.s, work), refusal)
		func() {
			defer func() { equal(r, "the panic", recover(), any(refusal)) }()
			_ = r.pool.Lend(r.s, func(l *capture.Lent) error { panic(work(l)) })
		}()
		equal(r, "live bytes", r.Stats().Live, 0)
		r.Alloc(r.s, MiB)
		equal(r, "the pool's live bytes after an ordinary Alloc", r.pool.Stats().Live, 0)
		r.launch(r.s, r.hungry(r.s, r.pool, MiB))
	})
}

func TestLentWorkSleepsAndOutlivesItsHandle(t *testing.T) {
	each(t, paged, func(r *rig) {
		var out alloc.Buffer
		r.hungry(r.s, r.pool, 20*MiB)
		r.lend(r.s, func(l *capture.Lent) {
			r.Alloc(r.s, 30*MiB)
			out = r.Alloc(r.s, 9*MiB)
			r.Fill(r.s, out, 3)
			r.Must(l.Transient(out))
		})
		r.Must(r.pool.Sleep(context.Background(), alloc.KeepContents))
		equal(r, "reserved in sleep", r.Stats().Reserved, 0)
		r.wantError("lending in sleep", r.pool.Lend(r.s, func(*capture.Lent) error { return nil }), alloc.ErrAsleep)
		r.Must(r.pool.Wake())
		r.Check(r.s, out, 3)

		brief := r.newPool("brief")
		r.Must(brief.Lend(r.s, func(*capture.Lent) error {
			b := r.Alloc(r.s, MiB)
			r.close(brief)
			r.Fill(r.s, b, 1)
			r.wantError("allocating once the pool is gone", errorOf(r.s.Alloc(MiB)), alloc.ErrClosed)
			return nil
		}))
	})
}

func TestLendMisuse(t *testing.T) {
	each(t, onSim, func(r *rig) {
		idle := func(*capture.Lent) error { return nil }
		ordered, err := capture.NewPool(r.Allocator, "ordered", capture.CallerOrdered())
		r.Must(err)
		r.wantError("an ordered pool", ordered.Lend(r.s, idle), alloc.ErrUnsupported)
		r.close(ordered)
		r.wantError("a closed pool", ordered.Lend(r.s, idle), alloc.ErrClosed)
		r.wantError("a nil pool", (*capture.Pool)(nil).Lend(r.s, idle), alloc.ErrInvalid)
		r.wantError("no stream", r.pool.Lend(alloc.Stream{}, idle), alloc.ErrReleased)
		r.wantError("no work", r.pool.Lend(r.s, nil), alloc.ErrInvalid)
		r.wantError("a nil Lent", errorOf((*capture.Lent)(nil).AllocLasting(1)), alloc.ErrInvalid)
		g := r.capture(func(*capture.Scope) { r.wantError("in a capture", r.pool.Lend(r.s, idle), alloc.ErrCapturing) })
		r.lend(r.s, func(*capture.Lent) {
			r.wantError("a launch", g.Launch(r.s), alloc.ErrBusy)
			r.wantError("the same pool again", r.pool.Lend(r.s, idle), alloc.ErrBusy)
			r.wantError("another pool on the stream", r.newPool("other").Lend(r.s, idle), alloc.ErrBusy)
			r.wantError("a release", r.s.Release(), alloc.ErrBusy)
			r.wantError("a sleep", r.pool.Sleep(context.Background(), alloc.DiscardContents), alloc.ErrBusy)
			r.wantError("closing the allocator", r.Close(), alloc.ErrBusy)
		})
	})
}
