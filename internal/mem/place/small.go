package place

import (
	"cmp"
	"math"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
)

// Small buffers often outlive the large ones around them, as adapters do when a model's weights are
// offloaded. A small buffer on a large page would keep that whole page from being released. So
// small buffers go on fine pages, which are pages of one unit.

// smallZone returns the number of units at the start of a range that only small buffers grow into. Their
// pages lie side by side there. Among the large buffers, those pages would cut long holes in two.
func smallZone(r *pages.Range) int {
	const least, most, parts = 128, 1024, 8
	return min(max(pages.UnitsFor(r.UsualExtent()/parts), least), most)
}

// The small buffers' share of an arena is 1/smallShareParts of it, and at least leastSmallShare.
const smallShareParts, leastSmallShare = 64, 32 << 20

// NeedsFinePage reports whether a buffer of the given size should lie on a page of one unit. That
// is unnecessary in a graph's window, because the buffers that outlive the capture get new pages
// when it ends.
func NeedsFinePage(a *arena.Arena, size int64) bool {
	return blocks.ClassOf(size) == blocks.Small && !a.SharesPages && !a.Whole
}

// firstUnit returns the lowest unit at which new pages may be mapped for the job.
func (j *Job) firstUnit(r *pages.Range) int {
	if j.OnHost {
		return hostZone(r)
	}
	if j.Arena.SharesPages || j.Class() == blocks.Small {
		return 0
	}
	return smallZone(r)
}

// smallShare returns how much memory small buffers may take before they must reuse the memory of
// large pages. Below this share a small job grows even if a large page is free, because exchanging
// that page would be slow. A tight job ignores the share.
func (j *Job) smallShare() int64 { return max(leastSmallShare, j.Arena.Size()/smallShareParts) }

// smallSlack returns how much of the small buffers' free memory a large job leaves alone, unless
// the job is tight. With no slack, the two classes could pass memory back and forth for ever. The
// slack is kept low, because all of it is waste at the program's peak.
func (j *Job) smallSlack() int64 {
	// The C interface keeps freed small buffers on shelves, to reuse them without calling Go. The
	// shelves get a few spare units only once, and if large buffers took those, most requests from
	// C would have to call Go.
	if few := j.Arena.SmallBytes(); j.External && few <= 8*unit {
		return few
	}
	return max(unit, j.Arena.Size()/256)
}

// smallBatch returns how many free units a small job takes at once. A forward pass can fill
// hundreds of units that the last backward pass freed, and taking them singly would cost a miss
// each. A pool with a limit takes only one, since the surplus would count against its limit.
func (j *Job) smallBatch() int {
	if j.Tight || j.Arena.Account.Room() != math.MaxInt64 {
		return 1
	}
	return max(1, int(j.Arena.SmallBytes()/4/unit))
}

// spareSmallZone hides the small zone's idle fine pages from a large job, as long as they are
// within the small buffers' share. Streams that take turns leave those pages idle between turns. If
// large buffers took the pages, the next small buffers would land among the large ones, in a
// different place each time, and no kept mapping would fit again.
func (f *freeMap) spareSmallZone(r *pages.Range, j *Job) {
	if j.Class() != blocks.Large || j.Tight {
		return
	}
	zone := pages.Run{End: j.firstUnit(r)}
	if position(f.units.Count(zone)) <= j.smallShare() {
		for run := range r.Fine().RunsIn(zone) {
			f.units.Remove(run)
		}
	}
}

// placeSmall serves a job from a fine page. It tries a free fine page, then exchanging a large free
// page for fine ones, and then growth. Only a tight job settles for part of a large page.
func (r *Region) placeSmall(j *Job) (arena.Ref, error) {
	if r.sizer.hasSurplus(j, r.Range.IdleBytes()) { // leave a pile's surplus whole, for the pile's next buffers
		r.free.units.Remove(pages.Run{Start: smallZone(r.Range), End: r.Range.Used()})
	}
	for _, class := range [...]blocks.Class{blocks.Small, blocks.Large} {
		r.free.addHoles(r.Range, j, class)
		r.free.fine = r.free.units.Within(r.Range.Fine(), r.free.fine)
		for run := range r.free.fine.Runs() {
			run.End = min(run.End, run.Start+j.smallBatch())
			return r.contiguous(j, stretchOf(run), pages.Run{})
		}
	}
	if r.mayExchange(j) && (j.Tight || j.Arena.SmallBytes() >= j.smallShare()) {
		if large := r.finished(j, slices.Clone(r.free.units), false); len(large) > 0 {
			least := slices.MinFunc(large, func(a, b pages.Binding) int { return cmp.Compare(a.Page.Size, b.Page.Size) })
			if err := r.exchange(j, []pages.Binding{least}); err != nil {
				return 0, err
			}
			return r.fromUnit(j, least.Unit, pages.Run{})
		}
	}
	if j.Tight {
		if fit, ok := r.free.bestFit(j); ok {
			return r.contiguous(j, fit, pages.Run{})
		}
	}
	return r.growInPlace(j, extension{growth: pages.Run{End: 1}})
}
