package alloc_test

import (
	"context"
	"errors"
	"sync"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/pools"
)

func (f fixture) sleepAll(discard ...pools.ID) alloc.Slept {
	slept, err := f.Sleep(context.Background(), discard...)
	f.Must(err)
	f.CheckBooks()
	return slept
}

func (f fixture) wakeAll(leave ...pools.ID) {
	f.Must(f.Wake(context.Background(), leave...))
	f.CheckBooks()
}

func (f fixture) filled(s alloc.Stream, b alloc.Buffer, seed uint32) alloc.Buffer {
	f.Fill(s, b, seed)
	return b
}

func TestWholeSleepKeepsEveryKindOfMemory(t *testing.T) {
	each(t, alloc.Config{}, func(t *testing.T, f fixture) {
		s, ctx := f.Lease(), context.Background()
		kept := f.scatter(s, 4, 6*MiB)
		stitched, small := f.filled(s, f.Alloc(s, 20*MiB), 1), f.filled(s, f.Alloc(s, KiB), 2)
		closed := f.pool("closed")
		orphan := f.filled(s, f.allocIn(closed, s, 3*MiB), 3)
		plain := f.filled(s, f.allocIn(f.pool("plain", alloc.PlainSegments()), s, MiB), 4)
		e, err := s.AllocElastic(GiB)
		f.Must(errors.Join(err, e.Grow(s, 4*MiB), closed.Close()))
		rows, err := e.Buffer().Slice(0, 4*MiB)
		f.Must(err)
		f.Fill(s, rows, 5)
		var output alloc.Buffer
		g := f.capture(s, f.graphPool(), func() { output = f.filled(s, f.Alloc(s, 2*MiB), 6) })
		f.Must(g.Launch(s))
		before := f.Stats()
		equal(t, "stitched buffers", before.Stitches, 1)

		slept := f.sleepAll()
		equal(t, "what stayed", [3]int64{slept.Plain, slept.Shared, slept.Registered}, [3]int64{2 * MiB})
		equal(t, "reserved in sleep", f.Stats().Reserved, slept.Plain)
		equal(t, "released", slept.Released, before.Reserved-slept.Plain)
		equal(t, "saved", slept.Saved, before.Live-plain.Size())
		f.Check(s, plain, 4)
		for doing, err := range map[string]error{
			"allocating": errOf(s.Alloc(1)), "allocating in a new pool": errOf(f.pool("new", alloc.PlainSegments()).Alloc(s, 1)),
			"launching": g.Launch(s), "using": errOf(small.On(s)), "backing": e.Grow(s, 8*MiB), "reserving": f.Reserve(GiB),
			"sleeping again": errOf(f.Sleep(ctx)), "a budget": errOf(f.Budget(ctx, func() error { return nil })),
			"waking one pool": f.pool("one", alloc.Sleepable()).Wake(), "sharing": errOf(small.ExportPages()),
		} {
			testalloc.WantError(t, doing, err, alloc.ErrAsleep)
		}
		f.Free(kept...)

		f.wakeAll()
		f.wakeAll()
		for i, b := range []alloc.Buffer{stitched, small, orphan, plain, rows, output} {
			f.Check(s, b, uint32(i+1))
		}
		f.Fill(s, output, 9)
		f.Must(g.Launch(s))
		f.Check(s, output, 6)
		equal(t, "saved after the wake", f.Stats().Saved, 0)
		f.Free(stitched, small, orphan, plain, e.Buffer(), output)
	})
}

func TestTheCacheComesBackOnlyIfThereIsRoom(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	s := f.Lease()
	weights := f.filled(s, f.Alloc(s, 16*MiB), 1)
	f.step(s)
	for range 3 {
		f.sleepAll()
		equal(t, "the device's bytes in sleep", f.sim.Usage().PhysicalBytes, 0)
		f.wakeAll()
		equal(t, "pages made by the step after a wake", f.step(s), 0)
	}
	f.sleepAll()
	f.Must(f.SetLimit(8 * MiB))
	testalloc.WantError(t, "waking with no room for the weights", f.Wake(context.Background()), alloc.ErrOutOfMemory)
	equal(t, "reserved after that", f.Stats().Reserved, 0)
	f.Must(f.SetLimit(64 * MiB))
	f.wakeAll()
	equal(t, "reserved with no room for the cache", f.Stats().Reserved, weights.Size())
	f.Check(s, weights, 1)
	f.Free(weights)
}

func TestSleepLeavesSharedPagesToTheImporter(t *testing.T) {
	for _, alone := range []bool{false, true} {
		each(t, alloc.Config{}, func(t *testing.T, f fixture) {
			s, pool := f.Lease(), f.pool("weights", alloc.Sleepable())
			shared, private := f.filled(s, f.allocIn(pool, s, 6*MiB), 1), f.filled(s, f.allocIn(pool, s, 10*MiB), 2)
			pages, err := shared.ExportPages()
			f.Must(err)
			imported, err := f.ImportPages(pages)
			f.Must(errors.Join(err, pages.Close()))
			if alone {
				f.Must(pool.Sleep(context.Background(), alloc.KeepContents))
				f.CheckBooks()
			} else {
				equal(t, "the result", f.sleepAll(), alloc.Slept{Released: 10 * MiB, Saved: 10 * MiB, Shared: 6 * MiB})
			}
			equal(t, "the pool's reserved bytes", pool.Stats().Reserved, 6*MiB)
			f.Must(s.Do(func(raw cuda.Stream) error { return f.Device.Fill(raw, imported.Addr, 6*MiB, 3) }))
			f.Sync(s)
			f.wakeAll()
			f.Check(s, shared, 3)
			f.Check(s, private, 2)
			f.Must(imported.Close())
			f.Free(shared, private)
			equal(t, "shared once the buffer is freed", f.sleepAll().Shared, 0)
		})
	}
}

func TestSleepSavesTheFreedOutputsOfACallerOrderedPool(t *testing.T) {
	each(t, alloc.Config{}, func(_ *testing.T, f fixture) {
		s := f.Lease()
		pool, err := capture.NewPool(f.Allocator, "graphs", capture.CallerOrdered())
		f.Must(err)
		b, err := pool.Alloc(s, 3*MiB)
		f.Must(err)
		place, err := pool.PlaceOf(f.filled(s, b, 1))
		f.Must(err)
		f.Free(b)
		f.sleepAll()
		f.wakeAll()
		b, err = pool.AllocAt(place)
		f.Must(err)
		f.Check(s, b, 1)

		f.sleepAll()
		f.Must(pool.Close()) // its free memory no longer counts, but the buffer does
		f.wakeAll()
		f.Check(s, b, 1)
		f.Free(b)
	})
}

func TestWakeCanLeaveAPoolAsleep(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	s, kv, other := f.Lease(), f.pool("kv", alloc.Sleepable()), f.pool("other")
	cache, b := f.allocIn(kv, s, 512*MiB), f.filled(s, f.Alloc(s, 4*MiB), 1)
	equal(t, "saved", f.sleepAll(kv.ID()).Saved, b.Size())
	testalloc.WantError(t, "leaving a pool that shares pages", f.Wake(context.Background(), other.ID()), alloc.ErrUnsupported)
	f.wakeAll(kv.ID())
	equal(t, "reserved", f.Stats().Reserved, b.Size())
	f.Check(s, b, 1)
	f.sleepAll()
	f.wakeAll()
	f.Free(f.filled(s, cache, 2), b)
}

func TestASleepThatFailsChangesNothing(t *testing.T) {
	const device = GiB
	f := openSim(t, sim.Config{Memory: device, Integrated: true}, alloc.Config{}) // whose host has the device's memory
	s, ctx := f.Lease(), context.Background()
	b := f.filled(s, f.Alloc(s, MiB), 1)
	f.capture(s, f.graphPool(), func() { testalloc.WantError(t, "sleeping in a capture", errOf(f.Sleep(ctx)), alloc.ErrCapturing) })
	f.sim.Fail(sim.Failure{Method: "MemHostAlloc", Result: cuda.ErrOutOfMemory})
	testalloc.WantError(t, "sleeping when nothing can be pinned", errOf(f.Sleep(ctx)), alloc.ErrOutOfMemory)
	large := f.Alloc(s, device*3/4)
	pins := f.sim.Calls("MemHostAlloc")
	testalloc.WantError(t, "sleeping with no room on the host", errOf(f.Sleep(ctx)), alloc.ErrOutOfMemory)
	equal(t, "tries to pin what cannot fit", f.sim.Calls("MemHostAlloc"), pins)
	f.Check(s, b, 1)
	f.Free(b, large, f.Alloc(s, 1))
	f.CheckBooks()
}

func TestRoundsOfSleepDoNotGrow(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	s := f.Lease()
	weights := f.filled(s, f.Alloc(s, MiB), 1)
	var first sim.Usage
	for round := range 200 {
		f.Free(f.Alloc(s, 40*MiB))
		f.sleepAll()
		if f.wakeAll(); round == 1 {
			first = f.sim.Usage()
		}
	}
	equal(t, "the driver's objects", f.sim.Usage(), first)
	f.Check(s, weights, 1)
	f.Free(weights)
}

func TestSleepBesideOtherCalls(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	s, graphs, pool := f.Lease(), f.graphPool(), f.pool("alone", alloc.Sleepable())
	b, ctx := f.filled(s, f.Alloc(s, MiB), 1), context.Background()
	churn := func(s alloc.Stream, size int64) error {
		b, err := s.Alloc(size)
		return errors.Join(err, b.Free())
	}
	small, large, capturing := f.Lease(), f.Lease(alloc.UndeclaredUses()), f.Lease()
	var all sync.WaitGroup
	for _, call := range []func() error{
		func() error { return errOf(f.Sleep(ctx)) },
		func() error { return f.Wake(ctx) },
		func() error { return errors.Join(pool.Sleep(ctx, alloc.KeepContents), pool.Wake()) },
		func() error { return churn(small, KiB) },
		func() error { return churn(large, 3*MiB) },
		func() error { return errors.Join(errOf(f.Trim(0)), f.Snapshot().Validate()) },
		func() error {
			g, err := capture.Run(ctx, capturing, graphs, func(*capture.Scope) error { return churn(capturing, MiB) })
			if err != nil {
				return err
			}
			return errors.Join(g.Launch(capturing), g.Close())
		},
	} {
		all.Go(func() {
			for range 300 {
				if err := call(); err != nil && !errors.Is(err, alloc.ErrAsleep) && !errors.Is(err, alloc.ErrBusy) && !errors.Is(err, alloc.ErrCapturing) {
					t.Error(err)
					return
				}
			}
		})
	}
	all.Wait()
	f.wakeAll()
	f.Check(s, b, 1)
	equal(t, "asleep", heap.Buffer(b).Heap().Asleep(), false)
	f.Free(b)
}

func TestSetHeadroomTrimsAndBoundsGrowth(t *testing.T) {
	f := openSim(t, sim.Config{Memory: GiB}, alloc.Config{})
	s := f.Lease()
	f.churn(s, 900*MiB)
	f.Sync(s)
	f.Must(f.SetHeadroom(512 * MiB))
	atMost(t, "reserved", f.Stats().Reserved, 512*MiB)
	f.wantOutOfMemory(s.Alloc(600 * MiB))
	testalloc.WantError(t, "a negative headroom", f.SetHeadroom(-1), alloc.ErrInvalid)
	f.Must(f.SetHeadroom(0))
	f.churn(s, 900*MiB)
}

func TestAPoolThatNCCLMayHaveRegisteredStays(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	s := f.Lease()
	b := f.filled(s, f.Alloc(s, 4*MiB), 1)
	graphs, err := capture.NewPool(f.Allocator, "graphs", alloc.PlainSegments())
	f.Must(err)
	g := f.capture(s, graphs, func() {
		f.Fill(s, b, 1)
		f.Must(s.Do(func(raw cuda.Stream) error { return f.sim.EnqueueNamed(raw, "ncclDevKernel_Generic") }))
	})
	for range 3 {
		f.churn(s, 256*MiB)
		equal(t, "the result", f.sleepAll(), alloc.Slept{Released: 256 * MiB, Registered: b.Size()})
		f.Check(s, b, 1)
		f.wakeAll()
	}
	f.Must(g.Close())
	equal(t, "registered once the graph has gone", f.sleepAll().Registered, 0)
	f.Free(b)
}

// With undeclared uses, freed memory otherwise waits for the whole device, which nothing has waited for since.
func TestWhatIsGivenUpInSleepMakesRoomForTheWake(t *testing.T) {
	for _, way := range []string{"freed", "freed beside a shared buffer", "given back"} {
		f := openSim(t, sim.Config{}, alloc.Config{})
		s := f.Lease(alloc.UndeclaredUses())
		small := f.Alloc(s, 2*MiB)
		e, err := s.AllocElastic(GiB)
		f.Must(err)
		giveUp := func() error { return e.GiveBack(0, GiB) }
		if way == "given back" {
			f.Must(e.Grow(s, 32*MiB))
		} else {
			giveUp = f.Alloc(s, 32*MiB).Free
		}
		if way == "freed beside a shared buffer" {
			pages, err := small.ExportPages()
			f.Must(errors.Join(err, pages.Close()))
		}
		f.sleepAll()
		f.Must(errors.Join(f.SetLimit(16*MiB), giveUp()))
		if err := f.Wake(context.Background()); err != nil {
			t.Errorf("%s: %v", way, err)
		}
		f.Free(small, e.Buffer())
	}
}

// A wake drops the heap's lock for its copies. Pages that it has yet to map may be in a kept stitched mapping.
func TestATrimInTheMiddleOfAWake(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	s := f.Lease()
	kept := f.scatter(s, 20, 4*MiB)
	f.churn(s, 70*MiB)
	equal(t, "stitched buffers", f.Stats().Stitches, 1)
	f.Sync(s)
	f.Must(errOf(f.Available())) // a sweep, after which the holes are nobody's
	f.sleepAll()
	f.sim.SetHook(func(method string) {
		if method == "MemcpyAsync" {
			var other sync.WaitGroup
			other.Go(func() { f.trim(0) })
			other.Wait()
		}
	})
	f.wakeAll()
	f.sim.SetHook(nil)
	f.checkAndFree(s, kept...)
}
