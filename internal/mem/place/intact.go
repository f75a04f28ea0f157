package place

import (
	"cmp"
	"errors"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
)

// A program that trims after each step has to map all of the next step's memory again. It needs
// large pages to do that quickly, even when there is no room for the memory that large pages would
// strand. So it gets intact pages. An intact page is either wholly free or wholly under one buffer,
// and so strands nothing.
//
// No cache hit finds the free blocks on intact pages, so each use of them is a miss. When memory is
// short, the heap waits for their work and releases them, like any idle page. If it may not wait,
// it turns them into ordinary pages.

// RegrownPageSize is the size of the pages with which a range grows back after a trim.
const RegrownPageSize = pages.MaxPageSize

// mayUseIntact reports whether intact pages exist or can be made, and suit the job. They do not suit:
//
//   - a job of one unit, for which they save no driver call;
//   - an annex, whose buffers may have to be allocated again at given addresses;
//   - an arena that owns whole pages, whose pool would pay for all of each page;
//   - a stream that runs or waits for a collective, because nobody may wait for that stream in
//     order to release the pages.
func (r *Region) mayUseIntact(j *Job) bool {
	if j.IntactSource == nil && len(r.Range.Intact()) == 0 {
		return false
	}
	return j.Size() > unit && !r.isAnnex && j.Arena.OwnsPagesOf == nil && !j.Arena.Line().Now().Collective()
}

// retireIntact releases the free intact pages whose work has finished. It is called once the
// program has stopped trimming, when cache hits matter more than quick growth.
func (r *Region) retireIntact(ordinary *Job) {
	j := *ordinary
	if j.intact = true; r.mayExchange(&j) && len(r.freeIntact(&j)) > 0 {
		done := r.finished(&j, slices.Clone(r.free.units), false)
		j.Exchanger.Evict(done)
		r.cutOut(&j, pages.Covered(done))
	}
}

// placeIntact serves a job from intact pages, unless ordinary memory serves with fewer driver calls.
func (r *Region) placeIntact(ordinary *Job) (arena.Ref, error) {
	j, need := *ordinary, pages.UnitsFor(ordinary.Size())
	j.intact = true
	if !r.mayRoundUp(&j) {
		return r.placeOrdinary(ordinary)
	}
	free := r.freeIntact(&j)
	for _, page := range free {
		run := pages.Run{Start: page.Unit, End: page.Unit + need}
		if r.free.units.Count(run) == need && r.Range.Outer(run) == run {
			return r.fromUnit(&j, run.Start, pages.Run{})
		}
	}
	if m := r.findWhole(r.free, need); m != nil {
		return r.stitched(&j, m, 0)
	}

	p := planIntact(free, need)
	if p.growth > 0 {
		if len(p.whole) == 0 && j.IntactSource == nil {
			return r.placeOrdinary(ordinary)
		}
		cached := *ordinary
		cached.Source = nil
		if ref, err := r.placeOrdinary(&cached); j.Source == nil || !errors.Is(err, ErrMustGrow) {
			return ref, err
		}
		r.freeIntact(&j)
	}
	if len(p.whole) > 0 && !r.makeRoom(need) {
		return r.placeOrdinary(ordinary)
	}
	return r.stitchAnew(&j, p)
}

// mayRoundUp reports whether there is room to waste the job's tail, which is the rest of its last
// unit. On an intact page no other buffer can use the tail, so a buffer of just over one unit takes
// twice its size.
func (r *Region) mayRoundUp(j *Job) bool {
	tail := pages.RoundUp(j.Size(), unit) - j.Size()
	return tail == 0 || j.Arena.Account.Limit() == 0 && r.Range.Tails()+tail <= j.MaxTails
}

// freeIntact fills the free map with the free intact memory, and returns its pages in address order.
func (r *Region) freeIntact(j *Job) []pages.Binding {
	r.free.reset(r.Range, j)
	r.free.addHoles(r.Range, j, blocks.Intact)
	r.free.pages = r.free.pages[:0]
	for run := range r.free.units.Runs() {
		r.free.pages = r.Range.AppendBindings(r.free.pages, run)
	}
	return r.free.pages
}

// planIntact plans a buffer of the given number of units. It uses the largest free pages that fit,
// and grows by the rest.
func planIntact(free []pages.Binding, units int) plan {
	slices.SortStableFunc(free, func(a, b pages.Binding) int { return cmp.Compare(b.Page.Size, a.Page.Size) })
	p := plan{growth: units}
	for _, page := range free {
		if run := page.Run(); run.Len() <= p.growth {
			p.whole, p.growth = append(p.whole, run), p.growth-run.Len()
		}
	}
	return p
}
