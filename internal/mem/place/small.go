package place

import (
	"cmp"
	"math"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
)

// Small buffers often outlive the large ones around them, as adapters do when a model's weights
// are offloaded. So they go on fine pages, which are those of one unit, and pin nothing else.

// smallZone returns how many units at the start of a range only small buffers grow into. There they lie
// side by side. Among the large buffers, their pages would cut long holes in two.
func smallZone(r *pages.Range) int {
	const least, most, parts = 128, 1024, 8
	return min(max(pages.UnitsFor(r.UsualExtent()/parts), least), most)
}

// Small buffers may have one part in smallShareParts of their arena, and at least leastSmallShare.
const smallShareParts, leastSmallShare = 64, 32 << 20

// NeedsFinePage reports whether a buffer of a size should lie on a page of one unit. A graph's window
// has no need, since the buffers that outlive its capture get new pages then.
func NeedsFinePage(a *arena.Arena, size int64) bool {
	return blocks.ClassOf(size) == blocks.Small && !a.SharesPages && !a.Whole
}

// firstUnit returns the unit from which the job may grow.
func (j *Job) firstUnit(r *pages.Range) int {
	if j.OnHost {
		return hostZone(r)
	}
	if j.Arena.SharesPages || j.Class() == blocks.Small {
		return 0
	}
	return smallZone(r)
}

// smallShare returns how much memory small buffers may have apart from large ones, unless the job
// is tight. Up to this they grow beside free large pages, which would be slow to exchange.
func (j *Job) smallShare() int64 { return max(leastSmallShare, j.Arena.Size()/smallShareParts) }

// smallSlack returns how much of the small buffers' free memory a large job leaves alone, unless it is tight.
// Otherwise the two classes could pass memory back and forth for ever. All of it is waste at the program's peak.
func (j *Job) smallSlack() int64 {
	// C's shelves take a few spare units only once, and without them most of its requests would enter Go.
	if few := j.Arena.SmallBytes(); j.External && few <= 8*unit {
		return few
	}
	return max(unit, j.Arena.Size()/256)
}

// smallBatch returns how many free units a small job takes at once. A forward pass can fill hundreds that
// the last backward pass has left, and each would cost a miss. A pool with a limit would pay for the surplus.
func (j *Job) smallBatch() int {
	if j.Tight || j.Arena.Account.Room() != math.MaxInt64 {
		return 1
	}
	return max(1, int(j.Arena.SmallBytes()/4/unit))
}

// spareSmallZone hides the idle fine pages of the small zone from a large job, if they are within the small
// buffers' share. Streams that take turns leave them idle between turns. If large buffers took them, the next
// small ones would land among the large, somewhere else each time, and no stitched mapping would fit again.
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

// placeSmall serves a job from a fine page: a free one, one for which a large page is exchanged,
// or a new one. Only a tight job makes do with a part of a large page.
func (r *Region) placeSmall(j *Job) (arena.Ref, error) {
	if r.sizer.hasSurplus(j, r.Range.IdleBytes()) { // small buffers would cut it into pieces that fit neither kind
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
