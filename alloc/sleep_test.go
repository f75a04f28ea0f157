package alloc_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

func (f fixture) wantNoPages() {
	f.tb.Helper()
	equal(f.tb, "reserved in sleep", f.Stats().Reserved, 0)
	if f.sim != nil {
		equal(f.tb, "the device's bytes in use", f.sim.Usage().PhysicalBytes, 0)
	}
	f.CheckBooks()
}

func TestSleep(t *testing.T) {
	each(t, alloc.Config{}, func(t *testing.T, f fixture) {
		ctx, s := t.Context(), f.Lease()
		weights, kv, graphs := f.pool("weights", alloc.Sleepable()), f.pool("kv", alloc.Sleepable()), f.graphPool()
		spare, w, bias, cache := f.allocIn(weights, s, 3*MiB), f.allocIn(weights, s, 3*MiB), f.allocIn(weights, s, KiB), f.allocIn(kv, s, 256*MiB)
		var out alloc.Buffer
		g := f.capture(s, graphs, func() {
			scratch := f.Alloc(s, w.Size())
			out = f.Alloc(s, w.Size())
			from, via, to := f.On(s, w), f.On(s, scratch), f.On(s, out)
			f.Must(s.Do(func(raw cuda.Stream) error {
				return errors.Join(f.Device.Add(raw, via, from, w.Size(), 1), f.Device.Add(raw, to, via, w.Size(), 1))
			}))
			f.Fill(s, cache, 3)
			f.Free(scratch)
		})
		f.Fill(s, w, 0)
		f.Fill(s, bias, 1)
		f.Fill(s, spare, 9)
		f.Must(g.Launch(s))
		addresses := func() [3]cuda.DevicePtr { return [...]cuda.DevicePtr{f.On(s, w), f.On(s, cache), f.On(s, out)} }
		before := addresses()

		f.Must(errors.Join(weights.Sleep(ctx, alloc.KeepContents), kv.Sleep(ctx, alloc.DiscardContents), graphs.Sleep(ctx, alloc.KeepContents)))
		f.wantNoPages()
		f.Free(spare)
		wantError(t, "launching", g.Launch(s), alloc.ErrAsleep)
		wantError(t, "using a buffer", errOf(w.On(s)), alloc.ErrAsleep)
		wantError(t, "allocating", errOf(kv.Alloc(s, 1)), alloc.ErrAsleep)
		wantError(t, "sleeping twice", kv.Sleep(ctx, alloc.KeepContents), alloc.ErrAsleep)

		f.Must(f.SetLimit(128 * MiB))
		wantError(t, "waking with too little room", kv.Wake(), alloc.ErrOutOfMemory)
		f.wantNoPages()
		f.Must(f.SetLimit(0))

		f.churn(s, 512*MiB) // others use the device meanwhile
		f.Must(errors.Join(graphs.Wake(), weights.Wake()))
		wantError(t, "launching while one pool sleeps", g.Launch(s), alloc.ErrAsleep)
		f.Must(errors.Join(kv.Wake(), kv.Wake()))
		equal(t, "addresses", addresses(), before)
		f.Check(s, out, 2)
		f.Fill(s, out, 9)
		f.Must(g.Launch(s))
		f.checkAndFree(s, w, bias, out, cache)
		equal(t, "saved bytes after the wake", f.Stats().Saved, 0)
		f.Must(errOf(f.TrimPinned(0)))
		if f.sim != nil {
			equal(t, "pinned bytes after the wake and a trim", f.sim.Usage().HostBytes, 0)
		}
	})
}

// stitchedSize is the least that a sleeper stitches.
const stitchedSize = 16*MiB + KiB

// sleeper makes a pool with a small buffer and one of a size, which have the
// patterns of their indices.
func (f fixture) sleeper(s alloc.Stream, size int64) (*alloc.Pool, []alloc.Buffer) {
	pool := f.pool("sleeper", alloc.Sleepable())
	small, first := f.allocIn(pool, s, KiB), f.allocIn(pool, s, 16*MiB)
	between, last := f.allocIn(pool, s, 2*MiB), f.allocIn(pool, s, 16*MiB)
	defer f.Free(between)
	f.Free(first, last)
	buffers := []alloc.Buffer{small, f.allocIn(pool, s, size)}
	equal(f.tb, "stitched", f.Stats().Stitches > 0, size >= stitchedSize)
	for i, b := range buffers {
		f.Fill(s, b, uint32(i))
	}
	return pool, buffers
}

func TestSleepKeepsStitchedBuffers(t *testing.T) {
	each(t, alloc.Config{}, func(t *testing.T, f fixture) {
		s := f.Lease()
		pool, buffers := f.sleeper(s, stitchedSize)
		for range 2 {
			f.Must(pool.Sleep(t.Context(), alloc.KeepContents))
			f.churn(s, 64*MiB)
			f.Sync(s)
			f.trim(0)
			f.wantNoPages()
			f.Must(pool.Wake())
		}
		f.checkAndFree(s, buffers...)
	})
}

func TestSleepAndWakeFailHalfway(t *testing.T) {
	const large = MiB + KiB
	for _, c := range []struct {
		method string
		waking bool
		size   int64
	}{
		{"MemHostAlloc", false, large}, {"MemcpyAsync", false, large}, {"StreamCreateWithPriority", false, large},
		{"MemCreate", true, large}, {"MemMap", true, stitchedSize}, {"MemSetAccess", true, large}, {"MemcpyAsync", true, large},
	} {
		t.Run(fmt.Sprintf("%s/waking=%t", c.method, c.waking), func(t *testing.T) {
			f := openSim(t, sim.Config{}, alloc.Config{})
			s := f.Lease()
			pool, buffers := f.sleeper(s, c.size)
			step := func() error { return pool.Sleep(t.Context(), alloc.KeepContents) }
			if c.waking {
				f.Must(step())
				step = pool.Wake
			}
			for nth := 1; ; nth++ {
				f.sim.Fail(sim.Failure{Method: c.method, Nth: nth})
				err := step()
				if f.sim.Heal(); err == nil {
					equal(t, "the call was ever made", nth > 1, true)
					break
				}
				wantError(t, fmt.Sprint("failing call ", nth), err, cuda.ErrUnknown)
				if equal(t, "asleep", pool.Stats().Asleep, c.waking); c.waking {
					f.wantNoPages()
				}
			}
			f.Must(pool.Wake())
			f.checkAndFree(s, buffers...)
		})
	}
}

func TestSleepWaitsForOtherStreams(t *testing.T) {
	each(t, alloc.Config{}, func(t *testing.T, f fixture) {
		s, u, pool := f.Lease(), f.Lease(), f.pool("p", alloc.Sleepable())
		b := f.allocIn(pool, s, MiB)
		resume := f.Hold(u)
		f.Fill(u, b, 0)
		wantError(t, "sleeping under running work", pool.Sleep(soon(t), alloc.KeepContents), context.DeadlineExceeded)
		f.On(s, b) // it is still awake
		resume()
		f.Must(errors.Join(pool.Sleep(t.Context(), alloc.KeepContents), pool.Wake()))
		f.checkAndFree(s, b)
	})
}

func TestSleepingPoolCanBeAbandoned(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	pool, buffers := f.sleeper(f.Lease(), stitchedSize)
	f.Must(pool.Sleep(t.Context(), alloc.KeepContents))
	stats := f.Stats()
	if stats.Saved < stats.Live || stats.PinnedReserved < stats.Saved || stats.PinnedLive != 0 || pool.Stats().Saved != stats.Saved {
		t.Errorf("the host copy is not counted as saved: %+v", stats)
	}
	f.Must(errors.Join(pool.Close(), errOf(f.TrimPinned(0))))
	equal(t, "pinned bytes once nobody can wake it", f.sim.Usage().HostBytes, 0)
	f.Free(buffers...)
	f.trim(0)
	equal(t, "pools", len(f.Stats().Pools), 1)
	f.churn(f.Lease(), 256*MiB)
}

func TestOnlySleepablePoolsSleep(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	for _, pool := range []*alloc.Pool{f.pool("ordinary"), f.pool("plain", alloc.PlainSegments())} {
		wantError(t, pool.Stats().Name, pool.Sleep(t.Context(), alloc.DiscardContents), alloc.ErrUnsupported)
	}
	wantError(t, "a plain pool that should sleep", errOf(f.NewPool("both", alloc.Sleepable(), alloc.PlainSegments())), alloc.ErrUnsupported)
}

func TestWakeSurvivesAPanicInTheHook(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{Limit: 64 * MiB, OnOutOfMemory: func(int64) { panic("hook") }})
	s, pool := f.Lease(), f.pool("p", alloc.Sleepable())
	b := f.allocIn(pool, s, 48*MiB)
	f.Fill(s, b, 1)
	f.Must(pool.Sleep(t.Context(), alloc.KeepContents))
	other := f.Alloc(s, 48*MiB)
	func() {
		defer func() { equal(t, "the panic", recover(), any("hook")) }()
		_ = pool.Wake()
	}()
	f.Free(other)
	f.Must(pool.Wake())
	f.Check(s, b, 1)
	f.Free(b)
}
