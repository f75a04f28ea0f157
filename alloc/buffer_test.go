package alloc_test

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

func TestViews(t *testing.T) {
	each(t, alloc.Config{}, func(t *testing.T, f fixture) {
		s := f.Lease()
		b := f.Alloc(s, 4*KiB)
		base := f.On(s, b)
		view, err := b.Slice(KiB, 2*KiB)
		f.Must(err)
		inner, err := view.Slice(KiB, KiB)
		f.Must(err)
		equal(t, "a view's size", view.Size(), 2*KiB)
		equal(t, "the address of a view's view", f.On(s, inner), base.Add(2*KiB))

		f.Fill(s, b, 1)
		f.Fill(s, view, 2)
		want := testdevice.Pattern(4*KiB, 1)
		copy(want[KiB:], testdevice.Pattern(2*KiB, 2))
		equal(t, "a write to a view changes just its bytes", bytes.Equal(f.read(s, base, 4*KiB), want), true)

		f.Must(errOf(view.Slice(2*KiB, 0)))
		for _, bad := range [][2]int64{{-1, 1}, {0, -1}, {0, 2*KiB + 1}, {2*KiB + 1, 0}, {1, math.MaxInt64}, {math.MaxInt64, math.MaxInt64}} {
			wantError(t, fmt.Sprint("slicing at ", bad), errOf(view.Slice(bad[0], bad[1])), alloc.ErrBounds)
		}
		found, err := f.Lookup(base.Add(3 * KiB))
		f.Must(err)
		equal(t, "the buffer around an address", found, b)

		whole, err := b.Slice(0, b.Size())
		f.Must(err)
		wantError(t, "freeing a view", view.Free(), alloc.ErrView)
		wantError(t, "freeing a view of everything", whole.Free(), alloc.ErrView)

		f.Free(b)
		next := f.Alloc(s, 4*KiB)
		equal(t, "the next buffer's address", f.On(s, next), base)
		wantError(t, "using a stale view", errOf(view.On(s)), alloc.ErrFreed)
		wantError(t, "using it on another stream", errOf(view.On(f.Lease())), alloc.ErrFreed)
		wantError(t, "freeing a stale view", view.Free(), alloc.ErrFreed)
		f.Free(next)
	})
}

func TestBadFrees(t *testing.T) {
	each(t, alloc.Config{}, func(t *testing.T, f fixture) {
		s := f.Lease()
		stale := f.Alloc(s, MiB)
		address := f.On(s, stale)
		f.Free(stale)
		wantError(t, "a second free", stale.Free(), alloc.ErrFreed)

		victim := f.Alloc(s, MiB)
		equal(t, "the reused address", f.On(s, victim), address)
		f.Fill(s, victim, 0)
		wantError(t, "freeing a stale copy", stale.Free(), alloc.ErrFreed)
		wantError(t, "labelling a stale copy", stale.SetLabel("x"), alloc.ErrFreed)

		empty := f.Alloc(s, 0)
		equal(t, "a buffer of size 0", empty, alloc.Buffer{})
		equal(t, "its address", f.On(s, empty), 0)
		f.Free(empty, empty)

		for _, size := range []int64{-1, 1 << 62, math.MaxInt64, math.MinInt64} {
			wantError(t, fmt.Sprint("allocating ", size), errOf(s.Alloc(size)), alloc.ErrInvalid)
			wantError(t, fmt.Sprint("pinning ", size), errOf(f.AllocPinned(size)), alloc.ErrInvalid)
		}
		f.wantOutOfMemory(s.Alloc(1 << 40))

		foreign := open(t, f.Device, alloc.Config{}).Lease()
		wantError(t, "using it on another allocator's stream", errOf(victim.On(foreign)), alloc.ErrOtherAllocator)
		wantError(t, "a pool on another allocator's stream", errOf(f.pool("p").Alloc(foreign, 1)), alloc.ErrOtherAllocator)
		wantError(t, "freeing it in another allocator", foreign.Allocator().FreeAddress(address), alloc.ErrUnknownAddress)

		f.churn(s, MiB)
		stats := f.Stats()
		equal(t, "live bytes", stats.Live, MiB)
		equal(t, "buffers counted as live", stats.Allocs-stats.Frees, 1)
		f.checkAndFree(s, victim)
	})
}

func TestAllocAligned(t *testing.T) {
	test := func(t *testing.T, f fixture) {
		s, random := f.Lease(), rand.New(rand.NewPCG(1, 2))
		var buffers []alloc.Buffer
		for i := range 200 {
			align, size := int64(1)<<random.IntN(22), 4*(1+random.Int64N(1<<random.IntN(22)))
			b, err := s.AllocAligned(size, align)
			f.Must(err)
			if p := f.On(s, b); int64(p)%max(align, 256) != 0 || b.Size() != size {
				t.Fatalf("asked for %d bytes at a multiple of %d, got %d at %#x", size, align, b.Size(), p)
			}
			if f.Fill(s, b, uint32(len(buffers))); i%3 == 0 {
				f.Free(b)
			} else {
				buffers = append(buffers, b)
			}
		}
		f.checkAndFree(s, buffers...)
		for _, align := range []int64{0, -256, 3, 768, 4 * MiB} {
			wantError(t, fmt.Sprint("alignment ", align), errOf(s.AllocAligned(1, align)), alloc.ErrInvalid)
		}
	}
	each(t, alloc.Config{}, test)
	t.Run("plain", func(t *testing.T) { test(t, openSim(t, sim.Config{NoVirtualMemory: true}, alloc.Config{})) })
}

func TestAllocAlignedInAPool(t *testing.T) {
	each(t, alloc.Config{}, func(t *testing.T, f fixture) {
		s := f.Lease()
		pool, err := f.NewPool("aligned")
		f.Must(err)
		for align := int64(1); align <= 2*MiB; align *= 2 {
			b, err := pool.AllocAligned(s, 300, align)
			f.Must(err)
			defer f.Free(b)
			equal(t, fmt.Sprint("the address modulo ", align), int64(f.On(s, b))%align, 0)
		}
		equal(t, "the pool's live bytes", pool.Stats().Live, 22*300)
		wantError(t, "alignment 3", errOf(pool.AllocAligned(s, 1, 3)), alloc.ErrInvalid)
		wantError(t, "no stream", errOf(pool.AllocAligned(alloc.Stream{}, 1, 4)), alloc.ErrReleased)
		wantError(t, "no pool", errOf((*alloc.Pool)(nil).AllocAligned(s, 1, 4)), alloc.ErrInvalid)
		f.Must(pool.Close())
		wantError(t, "a closed pool", errOf(pool.AllocAligned(s, 1, 4)), alloc.ErrClosed)
	})
}

func TestAlignedBufferCanFillTheCap(t *testing.T) {
	eachCap(t, 64*MiB, alloc.Config{}, func(_ *testing.T, f fixture) {
		b, err := f.Lease().AllocAligned(64*MiB, 4*KiB)
		f.Must(err)
		f.Free(b)
	})
}

func TestLookupAndFreeAddress(t *testing.T) {
	each(t, alloc.Config{}, func(t *testing.T, f fixture) {
		s, other := f.Lease(), f.Lease()
		kept := f.scatter(s, 2, 32*MiB)
		buffers := map[string]alloc.Buffer{"stitched": f.Alloc(s, 64*MiB-100)}
		equal(t, "stitches", f.Stats().Stitches, 1)
		buffers["small"] = f.Alloc(s, 100)
		buffers["large"] = f.Alloc(other, 3*MiB+100)
		buffers["plain"] = f.allocIn(f.pool("plain", alloc.PlainSegments()), s, 100)
		for kind, b := range buffers {
			p := f.On(s, b)
			for _, offset := range []int64{0, b.Size() - 1, b.Size() / 2} {
				found, err := f.Lookup(p.Add(offset))
				f.Must(err)
				equal(t, fmt.Sprintf("%s at offset %d", kind, offset), found, b)
			}
			wantError(t, kind+", just past the end", errOf(f.Lookup(p.Add(b.Size()))), alloc.ErrUnknownAddress)
			wantError(t, kind+", freed from the middle", f.FreeAddress(p.Add(1)), alloc.ErrUnknownAddress)
			f.Must(f.FreeAddress(p))
			wantError(t, kind+", freed by address twice", f.FreeAddress(p), alloc.ErrUnknownAddress)
			wantError(t, kind+", freed both ways", b.Free(), alloc.ErrFreed)
			wantError(t, kind+", looked up when free", errOf(f.Lookup(p)), alloc.ErrUnknownAddress)
		}
		f.Must(f.FreeAddress(0))
		for _, p := range []cuda.DevicePtr{0, 1, math.MaxUint64} {
			wantError(t, fmt.Sprint("looking up ", p), errOf(f.Lookup(p)), alloc.ErrUnknownAddress)
		}
		f.checkAndFree(s, kept...)
	})
}

func TestFreeAddressFollowsMemoryToAnotherStream(t *testing.T) {
	each(t, alloc.Config{Limit: 32 * MiB}, func(t *testing.T, f fixture) {
		streams := []alloc.Stream{f.Lease(), f.Lease()}
		for i := range 8 {
			s := streams[i/2%2]
			b := f.Alloc(s, 32*MiB)
			f.Fill(s, b, 1)
			f.Must(f.FreeAddress(f.On(s, b)))
			wantError(t, "freeing it again", b.Free(), alloc.ErrFreed)
		}
	})
}

func TestCacheHitMakesNoAllocationAndNoDriverCall(t *testing.T) {
	each(t, alloc.Config{}, func(t *testing.T, f fixture) {
		s, pool := f.Lease(), f.pool("p")
		raw, destroy := f.foreignStream()
		defer destroy()
		adopted := f.adopt(raw, alloc.NeverCaptured())
		defer func() { f.Must(adopted.Release()) }()
		use := func(b alloc.Buffer, err error) {
			f.Must(err)
			f.On(s, b)
			f.Free(b)
		}
		for name, hit := range map[string]func(){
			"small":      func() { use(s.Alloc(100)) },
			"large":      func() { use(s.Alloc(50 * MiB)) },
			"aligned":    func() { use(s.AllocAligned(100, 4*KiB)) },
			"in a pool":  func() { use(pool.Alloc(s, 100)) },
			"adopted":    func() { f.Free(f.Alloc(adopted, 100)) },
			"by address": func() { f.Must(f.FreeAddress(f.On(s, f.Alloc(s, 100)))) },
			"pinned":     func() { f.Must(f.pin(100).Free()) },
		} {
			hit()
			hit()
			calls := f.driverCalls()
			equal(t, name+": Go allocations", testing.AllocsPerRun(100, hit), 0)
			equal(t, name+": driver calls", f.driverCalls()-calls, 0)
		}
	})
}

// driverCalls is always 0 on a GPU, where nothing counts them.
func (f fixture) driverCalls(methods ...string) int {
	if f.sim == nil {
		return 0
	}
	return f.sim.Calls(methods...)
}

func TestDoneChecksItsBufferAndStream(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	s, other, released := f.Lease(), f.Lease(), f.Lease()
	b := f.Alloc(s, KiB)
	f.On(other, b)
	f.Must(errors.Join(b.Done(other), alloc.Buffer{}.Done(s), released.Release()))
	wantError(t, "a released stream", b.Done(released), alloc.ErrReleased)
	wantError(t, "another allocator's stream", b.Done(open(t, f.Device, alloc.Config{}).Lease()), alloc.ErrOtherAllocator)
	f.Free(b)
	wantError(t, "a freed buffer", b.Done(other), alloc.ErrFreed)
}

func TestTryAllocServesOnlyPlainHits(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	s := f.Lease()
	refused := func(when string, size int64) {
		calls := f.sim.Calls()
		b, p, ok := s.TryAlloc(size)
		if ok || p != 0 || b != (alloc.Buffer{}) || f.sim.Calls() != calls {
			t.Errorf("%s: got %d bytes at %#x, after %d driver calls", when, b.Size(), p, f.sim.Calls()-calls)
		}
	}
	refused("with an empty cache", MiB)
	f.churn(s, MiB)
	refused("no bytes", 0)
	refused("a negative size", -1)
	f.capture(s, f.graphPool(), func() { refused("in a capture", MiB) })
	f.Must(s.Scope(func(*alloc.Scope) error {
		refused("in a scope", MiB)
		return nil
	}))
	f.churn(s, MiB)
	b, p, ok := s.TryAlloc(MiB)
	equal(t, "served", ok, true)
	equal(t, "the address", p, f.On(s, b))
	f.Free(b)
	f.Must(s.Release())
	refused("after the release", MiB)
}
