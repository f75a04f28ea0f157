package place

import (
	"cmp"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
)

// An extension is a way to serve a job in one piece, by adding pages.
type extension struct {
	// fit is where the job will lie, and growth is the units that get new pages. If fit is empty, the job
	// uses no free memory and can go to any vacant units, so only the length of growth matters.
	fit    stretch
	growth pages.Run
}

// unitsToAdd returns how many units to grow by when the job is short of lack bytes.
func (j *Job) unitsToAdd(lack int64) int {
	return pages.UnitsFor(pages.RoundUp(max(lack, 0), j.Step))
}

// extension returns the extension that needs the least growth. Its new pages lengthen a free
// stretch, or join two free stretches.
func (r *Region) extension(j *Job) (best extension) {
	best.growth.End = j.unitsToAdd(j.Size())
	consider := func(at int) {
		vacant := r.Range.VacantFrom(at)
		if vacant == 0 {
			return
		}
		start := j.aligned(position(at) - r.free.below(at))
		fit := stretch{start, start + j.Size()}
		n := j.unitsToAdd(fit.end - position(at))
		if next := at + vacant; n > vacant && r.Range.Backed().Has(next) && fit.end <= position(next)+r.free.above(next) {
			n = vacant
		}
		if least := best.growth.Len(); n <= vacant && (n < least || n == least && best.fit.size() == 0) {
			best = extension{fit, pages.Run{Start: at, End: at + n}}
		}
	}
	for _, run := range r.free.runs {
		consider(run.End)
	}
	for _, place := range r.free.places {
		if place.end%unit == 0 {
			consider(place.inner().End)
		}
	}
	return best
}

func (r *Region) growInPlace(j *Job, e extension) (arena.Ref, error) {
	if j.Source == nil {
		return 0, ErrMustGrow
	}
	if e.fit.size() > 0 {
		return r.contiguous(j, e.fit, e.growth)
	}
	growth, err := r.Range.Vacancy(e.growth.Len(), j.firstUnit(r.Range))
	if err != nil {
		return 0, err
	}
	return r.fromUnit(j, growth.Start, growth)
}

// back maps new pages under a run. The last page ends where the run does, so freeing the buffer for
// which the range grew frees whole pages.
func (r *Region) back(j *Job, run pages.Run) ([]pages.Binding, error) {
	if run.Len() == 0 {
		return nil, nil
	}
	if j.OnHost {
		return r.Range.Back([]pages.Run{run}, unit, j.Source)
	}
	if !j.intact {
		return r.Range.Back([]pages.Run{run}, r.sizer.grow(j, r.Range.Backed()), j.Source)
	}
	added, err := r.Range.Back([]pages.Run{run}, RegrownPageSize, cmp.Or(j.IntactSource, j.Source))
	if err == nil {
		r.Range.KeepIntact(run)
	}
	return added, err
}
