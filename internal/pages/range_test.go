package pages_test

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/segments"
)

// newRange returns a range whose first extent has so many slots, and addresses
// for an alias of two.
func (b *bench) newRange(slots int64) (*pages.Range, cuda.DevicePtr) {
	space := pages.NewSpace(b.store.Device, 1000*page)
	alias, err := space.Take(2*page, 2*page)
	b.must(err)
	r := pages.NewRange(space, (slots+1)*page, []cuda.Device{0})
	_, err = r.EmptySlots(1)
	b.must(err)
	b.Cleanup(func() {
		bindings := r.Bindings(r.Backed)
		r.Unbind(bindings)
		b.Put(pages.Pages(bindings)...)
		r.Close()
		space.Give(alias)
	})
	return r, alias.Addr
}

func run(start, end int) pages.Run { return pages.Run{Start: start, End: end} }

func (b *bench) back(r *pages.Range, exact bool, runs ...pages.Run) (batch []pages.Run) {
	b.Helper()
	bindings, err := r.Back(runs, exact, b)
	b.must(err)
	for _, binding := range bindings {
		batch = append(batch, binding.Run())
	}
	return batch
}

// sameMemory checks that what is written at p can be read at q.
func (b *bench) sameMemory(p, q cuda.DevicePtr) {
	b.Helper()
	const size = 64
	b.must(b.device.Fill(cuda.StreamLegacy, p, size, uint32(q>>20)))
	got, err := b.device.Read(cuda.StreamLegacy, q, size)
	b.must(err)
	if !bytes.Equal(got, testdevice.Pattern(size, uint32(q>>20))) {
		b.Errorf("%#x and %#x are not the same memory", p, q)
	}
}

func TestBackUsesFullPagesWhereItMay(t *testing.T) {
	b := newBench(t, sim.Config{})
	r, _ := b.newRange(10)
	for _, c := range []struct {
		run   pages.Run
		exact bool
		want  []pages.Run
	}{
		{run(1, 2), false, []pages.Run{run(0, 8)}},
		{run(7, 18), true, []pages.Run{run(8, 16), run(16, 17), run(17, 18)}},
		{run(17, 19), false, []pages.Run{run(18, 19)}},
		{run(0, 19), false, nil},
	} {
		if got := b.back(r, c.exact, c.run); !slices.Equal(got, c.want) {
			t.Errorf("backing %v, exact %t: got pages %v, want %v", c.run, c.exact, got, c.want)
		}
	}
	b.want(19*unit, 0)
	r.Owned.Add(run(7, 17))
	if idle := r.Bindings(r.Idle(nil)); len(idle) != 2 || idle[0].Unit != 17 {
		t.Errorf("the wholly idle pages are %v, want those at 17 and 18", idle)
	}
}

func TestAliasFollowsItsSlots(t *testing.T) {
	b := newBench(t, sim.Config{})
	r, alias := b.newRange(10)
	b.back(r, true, run(0, 1), run(16, 24))
	b.must(r.Alias(alias, []int{2, 0}))
	b.sameMemory(r.Base().Add(2*page), alias)
	b.sameMemory(alias.Add(page), r.Base())
	b.back(r, true, run(1, 2))
	b.sameMemory(r.Base().Add(unit), alias.Add(page+unit))

	bindings := r.Bindings(r.Backed)
	r.Unmap(bindings)
	for _, p := range pages.Pages(bindings) {
		b.store.Suspend(p)
	}
	b.want(0, 0)
	b.must(b.store.Resume(pages.Pages(bindings), nil))
	b.must(r.Bind(bindings))
	b.sameMemory(r.Base().Add(2*page), alias)

	r.Unalias(alias.Add(page), []int{0})
	b.sameMemory(alias, r.Base().Add(2*page))
	r.Unalias(alias, []int{2})
	if got := b.device.Sim.Usage().Mappings; got != len(bindings) {
		t.Errorf("%d mappings are left for %d pages", got, len(bindings))
	}
}

func TestFailedMappingRollsBack(t *testing.T) {
	b := newBench(t, sim.Config{})
	r, alias := b.newRange(10)
	b.back(r, true, run(64, 80))
	for _, failure := range []sim.Failure{{Method: "MemMap"}, {Method: "MemMap", Nth: 2}, {Method: "MemSetAccess"}} {
		b.device.Sim.Fail(failure)
		_, err := r.Back([]pages.Run{run(0, 8), run(16, 24)}, false, b)
		wantError(t, "backing", err, cuda.ErrUnknown)
		b.device.Sim.Fail(failure)
		wantError(t, "aliasing", r.Alias(alias, []int{9, 8}), cuda.ErrUnknown)
		if mappings := b.device.Sim.Usage().Mappings; mappings != 2 || r.Backed.Len() != 16 {
			t.Errorf("after %+v there are %d mappings and %d backed units", failure, mappings, r.Backed.Len())
		}
		b.want(4*page, 2*page)
	}
}

func TestCheapestAgreesWithTryingEveryStart(t *testing.T) {
	for seed := range uint64(300) {
		b, random := newBench(t, sim.Config{}), rand.New(rand.NewPCG(seed, 0))
		r, _ := b.newRange(100)
		var usable pages.Units
		for range 12 {
			switch some := randomRun(random); random.IntN(3) {
			case 0:
				r.Backed.Add(some)
				r.Owned.Add(some)
				usable.Remove(some)
			default:
				r.Backed.Add(some)
				usable.Add(some)
			}
		}
		n := 1 + random.IntN(100)
		cost := func(c pages.Run) (units int, possible bool) {
			return n - usable.Count(c), r.Backed.Count(c) == usable.Count(c)
		}
		least := n
		for start := range modelUnits {
			if units, possible := cost(run(start, start+n)); possible {
				least = min(least, units)
			}
		}
		got, err := r.Cheapest(usable, n, 1)
		b.must(err)
		if units, possible := cost(got); !possible || units != least || got.Len() != n {
			t.Errorf("seed %d: %v needs %d new units of %d (possible: %t), and the least is %d", seed, got, units, n, possible, least)
		}
		got, err = r.Cheapest(usable, n, pages.UnitsPerPage)
		b.must(err)
		if _, possible := cost(got); !possible || got.Start%pages.UnitsPerPage != 0 {
			t.Errorf("seed %d: the aligned run is %v (possible: %t)", seed, got, possible)
		}
	}
}

func TestRangeGrowsByExtentsThatNoRunCrosses(t *testing.T) {
	b := newBench(t, sim.Config{})
	r, _ := b.newRange(2)
	b.back(r, false, run(0, 8))
	long, err := r.Cheapest(nil, 24, 1)
	b.must(err)
	if long != run(24, 48) {
		t.Fatalf("a run too long for the first extent is %v", long)
	}
	b.back(r, false, long)
	span := r.Span(long)
	if span.Size != long.Size() || r.Run(span) != long || r.Run(segments.Span{Addr: span.Addr.Add(unit - 1), Size: 2}) != run(24, 26) {
		t.Errorf("run %v is at %v, which is run %v", long, span, r.Run(span))
	}
	b.must(b.device.Fill(cuda.StreamLegacy, span.Addr, span.Size, 1))
	b.must(b.device.Driver.StreamSynchronize(cuda.StreamLegacy))

	slots, err := r.EmptySlots(3)
	b.must(err)
	if !slices.Equal(slots, []int{1, 7, 8}) {
		t.Errorf("the empty slots are %v, with none after each extent", slots)
	}
}
