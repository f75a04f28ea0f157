package pages_test

import (
	"bytes"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/segments"
)

// newRange returns a range whose first extent has so many units, and addresses for an
// alias of 16.
func (b *bench) newRange(units int64) (*pages.Range, cuda.DevicePtr) {
	space := pages.NewSpace(b.store.Device, 1000*page)
	alias, err := space.Take(16*unit, 16*unit)
	b.must(err)
	r := pages.NewRange(b.store.Device, space, (units+1)*unit)
	b.must(r.Extend(1))
	b.Cleanup(func() {
		bindings := r.Bindings(r.Backed())
		r.Unbind(bindings)
		b.Put(pages.Pages(bindings)...)
		r.Close()
		space.Give(alias)
	})
	return r, alias.Addr
}

func run(start, end int) pages.Run { return pages.Run{Start: start, End: end} }

func (b *bench) back(r *pages.Range, largest int64, runs ...pages.Run) (batch []pages.Run) {
	b.Helper()
	bindings, err := r.Back(runs, largest, b)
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

func wantRuns(t *testing.T, what string, got []pages.Run, want ...pages.Run) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func TestPagesEndWhereTheirRunEnds(t *testing.T) {
	b := newBench(t, sim.Config{})
	r, _ := b.newRange(80)
	wantRuns(t, "one short run", b.back(r, page, run(1, 4)), run(1, 4))
	wantRuns(t, "two runs", b.back(r, page, run(4, 14), run(14, 15)), run(4, 9), run(9, 14), run(14, 15))
	b.want(14*unit, 0)

	wantRuns(t, "the whole pages in a run", []pages.Run{r.Inner(run(2, 13)), r.Inner(run(4, 15))}, run(4, 9), run(4, 15))
	wantRuns(t, "the pages that a run touches", []pages.Run{r.Outer(run(3, 5)), r.Outer(run(10, 20))}, run(1, 9), run(9, 20))
	if r.Inner(run(5, 8)).Len() > 0 || r.InnerSpan(r.Span(run(5, 10))).Size != 0 || r.InnerSpan(r.Span(run(2, 10))) != r.Span(run(4, 9)) {
		t.Error("part of a page counts as whole")
	}
	r.Own(run(3, 10))
	if idle := r.Bindings(r.Idle()); len(idle) != 1 || idle[0].Unit != 14 {
		t.Errorf("the wholly idle pages are %v, want the one at 14", idle)
	}
	r.Disown(run(3, 4))
	if last, all := r.LastIdle(1), r.LastIdle(80*unit); len(last) != 1 || last[0].Unit != 14 || len(all) != 2 || all[0].Unit != 1 || r.IdleBytes() != 8*unit {
		t.Errorf("the last idle page is %v, all are %v, and the idle units have %d bytes", last, all, r.IdleBytes())
	}
}

func TestAliasFollowsItsUnits(t *testing.T) {
	b := newBench(t, sim.Config{})
	r, alias := b.newRange(80)
	b.back(r, page, run(0, 2), run(16, 24))
	b.must(r.Alias(alias, []pages.Run{run(16, 24), run(0, 2)}))
	b.sameMemory(r.Base().Add(16*unit), alias)
	b.sameMemory(alias.Add(page), r.Base())

	first := r.Bindings(r.Backed())[:1]
	r.Unbind(first)
	b.Put(pages.Pages(first)...)
	wantRuns(t, "the pages in its place", b.back(r, unit, run(0, 2)), run(0, 1), run(1, 2))
	b.sameMemory(r.Base().Add(unit), alias.Add(page+unit))

	bindings := r.Bindings(r.Backed())
	r.Unmap(bindings)
	for _, p := range pages.Pages(bindings) {
		b.store.Suspend(p)
	}
	b.want(0, 0)
	b.must(b.store.Resume(pages.Pages(bindings), nil))
	b.must(r.Bind(bindings))
	b.sameMemory(r.Base().Add(16*unit), alias)

	r.Unalias(alias.Add(page), []pages.Run{run(0, 2)})
	b.sameMemory(alias, r.Base().Add(16*unit))
	r.Unalias(alias, []pages.Run{run(16, 24)})
	if got := b.device.Sim.Usage().Mappings; got != len(bindings) {
		t.Errorf("%d mappings are left for %d pages", got, len(bindings))
	}
}

func TestFailedMappingRollsBack(t *testing.T) {
	b := newBench(t, sim.Config{})
	r, alias := b.newRange(80)
	b.back(r, page, run(64, 80))
	for _, failure := range []sim.Failure{{Method: "MemMap"}, {Method: "MemMap", Nth: 2}, {Method: "MemSetAccess"}} {
		b.device.Sim.Fail(failure)
		_, err := r.Back([]pages.Run{run(0, 8), run(16, 24)}, page, b)
		wantError(t, "backing", err, cuda.ErrUnknown)
		b.device.Sim.Fail(failure)
		wantError(t, "aliasing", r.Alias(alias, []pages.Run{run(72, 80), run(64, 72)}), cuda.ErrUnknown)
		if mappings := b.device.Sim.Usage().Mappings; mappings != 2 || r.Backed().Len() != 16 || r.VacantFrom(0) != 64 {
			t.Errorf("after %+v there are %d mappings and %d backed units", failure, mappings, r.Backed().Len())
		}
		b.want(4*page, 2*page)
	}
}

func TestRangeGrowsByExtentsThatNoRunCrosses(t *testing.T) {
	b := newBench(t, sim.Config{})
	r, _ := b.newRange(16)
	b.back(r, page, run(2, 8))
	short, err := r.Vacancy(3, 0)
	b.must(err)
	long, err := r.Vacancy(24, 0)
	b.must(err)
	wantRuns(t, "a run that fits the first extent, and one that does not", []pages.Run{short, long}, run(8, 11), run(17, 41))
	b.back(r, page, long)
	span := r.Span(long)
	if span.Size != long.Size() || r.Run(span) != long || r.Run(segments.Span{Addr: span.Addr.Add(unit - 1), Size: 2}) != run(17, 19) {
		t.Errorf("run %v is at %v, which is run %v", long, span, r.Run(span))
	}
	b.must(b.device.Fill(cuda.StreamLegacy, span.Addr, span.Size, 1))
	b.must(b.device.Driver.StreamSynchronize(cuda.StreamLegacy))

	scattered, err := r.Vacancies(12)
	b.must(err)
	wantRuns(t, "vacant units, with none after each extent", scattered, run(0, 2), run(8, 16), run(42, 44))
}
