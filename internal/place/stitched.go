package place

import (
	"cmp"
	"slices"

	"github.com/gpumem/gpumem/internal/arena"
	"github.com/gpumem/gpumem/internal/blocks"
	"github.com/gpumem/gpumem/internal/pages"
)

const perPage = pages.UnitsPerPage

// A fragment is the usable units at one end of a slot that is partly in use.
type fragment struct{ slot, units int }

// A plan lays a buffer over the end of one page, whole pages, and the start of
// another. Without the two fragments, each hole would strand most of a page.
type plan struct {
	head, tail fragment
	whole      int // slots between them, usable or new
	growth     int // units of new pages
	left       int // units that the buffer leaves of its last slot
}

func (p plan) slots() int { return min(p.head.units, 1) + p.whole + min(p.tail.units, 1) }

// plan returns the layout that needs the least growth, then the fewest whole pages.
func (r *Region) plan(j Job) (best plan) {
	heads, tails := r.sortSlots()
	n, found := j.units(), false
	for h, head := range heads {
		for t, tail := range tails {
			if head.units != h || tail.units != t || h >= n || h > 0 && t > 0 && head.slot == tail.slot {
				continue
			}
			p := plan{head: head, tail: tail, whole: (max(0, n-h-t) + perPage - 1) / perPage}
			if p.left = h + p.whole*perPage + t - n; t > 0 && p.left >= t {
				continue
			}
			if p.growth = max(0, p.whole-len(r.whole)) * perPage; t == 0 && p.growth > 0 {
				p.growth = j.rounded(p.growth - p.left)
			}
			if !found || cmp.Or(cmp.Compare(p.growth, best.growth), cmp.Compare(p.whole, best.whole), cmp.Compare(p.left, best.left), cmp.Compare(p.slots(), best.slots())) < 0 {
				best, found = p, true
			}
		}
	}
	return best
}

// sortSlots lists the wholly usable slots in r.whole, and returns a fragment of
// each length. The shortest holes come first, which leaves the long ones for
// requests that can use them as they are.
func (r *Region) sortSlots() (heads, tails [perPage]fragment) {
	r.runs, r.whole = slices.AppendSeq(r.runs[:0], r.usable.Runs()), r.whole[:0]
	slices.SortStableFunc(r.runs, func(a, b pages.Run) int { return cmp.Compare(a.Len(), b.Len()) })
	for _, run := range r.runs {
		first, end := (run.Start+perPage-1)/perPage, run.End/perPage
		if first > end {
			continue // it touches neither end of its slot
		}
		if n := first*perPage - run.Start; heads[n].units == 0 {
			heads[n] = fragment{first - 1, n}
		}
		if n := run.End - end*perPage; tails[n].units == 0 {
			tails[n] = fragment{end, n}
		}
		for slot := first; slot < end; slot++ {
			r.whole = append(r.whole, slot)
		}
	}
	return heads, tails
}

// cover sets runs to the units that hold a job's bytes when slots are side by
// side, and it starts in the last head units of the first.
func (r *Region) cover(j Job, slots []int, head int) {
	r.runs = r.runs[:0]
	for i, left := 0, j.units(); left > 0; i++ {
		run := pages.SlotRun(slots[i])
		if i == 0 {
			run.Start = run.End - head
		}
		run.End = min(run.End, run.Start+left)
		left -= run.Len()
		if n := len(r.runs); n > 0 && r.runs[n-1].End == run.Start {
			r.runs[n-1].End = run.End
		} else {
			r.runs = append(r.runs, run)
		}
	}
}

func (r *Region) stitchAnew(j Job, p plan) (arena.Ref, error) {
	usable := r.whole[:min(p.whole, len(r.whole))]
	empty, err := r.Range.EmptySlots(p.whole - len(usable))
	if err != nil {
		return 0, err
	}
	slots, head := make([]int, 0, p.slots()), perPage
	if p.head.units > 0 {
		slots, head = append(slots, p.head.slot), p.head.units
	}
	if slots = append(append(slots, usable...), empty...); p.tail.units > 0 {
		slots = append(slots, p.tail.slot)
	}
	r.cover(j, slots, head)
	if err := r.admit(j); err != nil {
		return 0, err
	}
	added, err := r.Range.Back(r.runs, j.Tight, j.Source)
	if err != nil {
		return 0, err
	}
	m, err := r.Make(slots)
	if err != nil {
		if len(added) > 0 {
			r.Range.Unbind(added)
			j.Source.Put(pages.Pages(added)...)
		}
		return 0, err
	}
	return r.stitched(j, m, head)
}

func (r *Region) stitched(j Job, m *Mapping, head int) (arena.Ref, error) {
	r.cover(j, m.Slots, head)
	if err := r.admit(j); err != nil {
		return 0, err
	}
	if r.acquire(j, blocks.Large) {
		r.holes = j.Arena.Holes(r.holes[:0], j.Grain)
	}
	arena.SortHoles(r.holes)
	r.pieces = r.pieces[:0]
	left := j.Size()
	for _, run := range r.runs {
		span := r.Range.Span(run)
		span.Size = min(span.Size, left)
		r.pieces, left = append(r.pieces, span), left-span.Size
	}
	return j.Arena.Stitch(j.Request, &m.Alias, int64(perPage-head)*pages.UnitSize, r.pieces, r.holes), nil
}
