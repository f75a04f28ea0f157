package place

import (
	"cmp"
	"errors"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
)

// A program that trims after each step maps all of the step's memory again, so it needs large pages
// even where there is no room for what they would strand. It gets intact pages, each of which is
// wholly free or wholly under one buffer, and so strands nothing. Their free blocks are of a class
// that no hit looks in, so each use is a miss. When memory is short, the heap waits for their work
// and releases them, as it does any idle page. If it may not wait, it makes them ordinary pages.

// RegrownPageSize is the size of page in which a range grows back after a trim.
const RegrownPageSize = pages.MaxPageSize

// mayUseIntact reports whether intact pages exist or can be made, and suit the job. They save a job of
// one unit nothing. An annex's buffers may have to come back at chosen addresses, an arena that owns whole
// pages pays for all of them, and nobody may wait for a stream of collectives to let go of any.
func (r *Region) mayUseIntact(j *Job) bool {
	if j.IntactSource == nil && len(r.Range.Intact()) == 0 {
		return false
	}
	return j.Size() > unit && !r.isAnnex && j.Arena.OwnsPagesOf == nil && !j.Arena.Line().Now().Collective()
}

// retireIntact releases the free intact pages whose work has finished, once the trims have stopped and hits matter again.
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

// mayRoundUp reports whether there is room for the job's tail, which is the rest of its last unit. On an intact
// page no other buffer can use that, so a buffer of just over one unit takes twice its size.
func (r *Region) mayRoundUp(j *Job) bool {
	tail := pages.RoundUp(j.Size(), unit) - j.Size()
	return tail == 0 || j.Arena.Account.Limit() == 0 && r.Range.Tails()+tail <= j.MaxTails
}

// freeIntact maps the free memory for an intact job, and returns its pages in order.
func (r *Region) freeIntact(j *Job) []pages.Binding {
	r.free.reset(r.Range, j)
	r.free.addHoles(r.Range, j, blocks.Intact)
	r.free.pages = r.free.pages[:0]
	for run := range r.free.units.Runs() {
		r.free.pages = r.Range.AppendBindings(r.free.pages, run)
	}
	return r.free.pages
}

// planIntact makes up so many units from the largest free pages that fit, and from growth.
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
