package place

import (
	"cmp"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
)

// A fragment is the free bytes at one end of a page that is partly in use.
type fragment struct {
	page pages.Run
	size int64
}

// A plan lays a stitched buffer over, in order: the free end of one page (head), whole free pages,
// new pages, and the free start of another page (tail). Any of these may be missing. The head and
// the tail use up memory that earlier buffers stranded.
type plan struct {
	head, tail fragment
	whole      []pages.Run
	growth     int   // units of new pages
	left       int64 // bytes of whole free pages that the plan leaves unused
}

// units returns the length of the plan's mapping.
func (p plan) units() int {
	return p.head.page.Len() + pages.UnitsFor(sizeOf(p.whole)) + p.growth + p.tail.page.Len()
}

// plan returns the layout that needs the least growth.
func (r *Region) plan(j *Job) (p plan) {
	heads, tails, whole := r.classify(j)
	for _, head := range heads {
		if head.size > p.head.size && head.size < j.Size() {
			p.head = head
		}
	}
	tails = slices.DeleteFunc(tails, func(tail fragment) bool { return tail.page == p.head.page })
	var longestTail int64
	for _, tail := range tails {
		longestTail = max(longestTail, tail.size)
	}

	// Use the longest runs first, since they have the largest pages. While buffers creep (see
	// pageSizer), use them last, since only a long run may hold the next buffer without stitching.
	slices.SortStableFunc(whole, func(a, b pages.Run) int { return cmp.Compare(b.Len(), a.Len()) })
	if r.sizer.creeps > freeCreeps {
		slices.Reverse(whole)
	}
	lack := j.Size() - p.head.size
	for _, run := range whole {
		p.left += run.Size()
		if lack > longestTail {
			run.End = min(run.End, run.Start+pages.UnitsFor(lack-longestTail))
			run = r.Range.Outer(run)
			p.whole, lack, p.left = append(p.whole, run), lack-run.Size(), p.left-run.Size()
		}
	}
	p.growth = j.unitsToAdd(lack - longestTail)
	lack -= int64(p.growth) * unit
	for _, tail := range tails {
		if lack > 0 && tail.size >= lack && (p.tail.size == 0 || tail.size < p.tail.size) {
			p.tail = tail
		}
	}
	return p
}

// classify divides the free memory into the ends of pages, the starts of pages, and runs
// of whole pages. A fragment may be listed twice.
func (r *Region) classify(j *Job) (heads, tails []fragment, whole []pages.Run) {
	addEnds := func(free pages.Run) {
		first, last := r.Range.PageAt(free.Start), r.Range.PageAt(free.End-1)
		if size, end := r.free.below(first.End), position(first.End); size > 0 && size < first.Size() {
			heads = append(heads, fragment{first, end - j.aligned(end-size)})
		}
		if size := r.free.above(last.Start); size > 0 && size < last.Size() {
			tails = append(tails, fragment{last, size})
		}
	}
	for _, run := range r.free.runs {
		addEnds(run)
		if inner := r.Range.Inner(run); inner.Len() > 0 {
			whole = append(whole, inner)
		}
	}
	for _, place := range r.free.places {
		addEnds(place.outer())
	}
	return heads, tails, whole
}

// cover sets r.pieces to the stretches that the job would occupy if runs were mapped side by side,
// and the job started at an offset in the first run.
func (r *Region) cover(j *Job, runs []pages.Run, offset int64) {
	r.pieces = r.pieces[:0]
	for i, left := 0, j.Size(); left > 0; i++ {
		piece := stretchOf(runs[i])
		if i == 0 {
			piece.start += offset
		}
		piece.end = min(piece.end, piece.start+left)
		r.pieces, left = append(r.pieces, piece), left-piece.size()
	}
}

func (r *Region) stitchAnew(j *Job, p plan) (_ arena.Ref, err error) {
	var growth pages.Run
	if p.growth > 0 {
		if growth, err = r.Range.Vacancy(p.growth, j.firstUnit(r.Range)); err != nil {
			return 0, err
		}
	}
	var runs []pages.Run
	for _, run := range slices.Concat([]pages.Run{p.head.page}, p.whole, []pages.Run{growth, p.tail.page}) {
		switch last := len(runs) - 1; {
		case run.Len() == 0:
		case last >= 0 && runs[last].End == run.Start && r.onHost(runs[last]) == (j.OnHost || r.onHost(run)):
			runs[last].End = run.End
		default:
			runs = append(runs, run)
		}
	}
	offset := p.head.page.Size() - p.head.size
	r.cover(j, runs, offset)
	if len(r.pieces) == 1 {
		return r.contiguous(j, r.pieces[0], growth)
	}
	if err := r.admit(j); err != nil {
		return 0, err
	}
	added, err := r.back(j, growth)
	if err != nil {
		return 0, err
	}
	m, err := r.add(runs)
	if err != nil {
		if len(added) > 0 {
			r.Range.Unbind(added)
			j.Source.Put(pages.Pages(added)...)
		}
		return 0, err
	}
	return r.stitched(j, m, offset)
}

// stitched serves the job at an offset in a mapping.
func (r *Region) stitched(j *Job, m *mapping, offset int64) (arena.Ref, error) {
	r.clock++
	m.lastUsed = r.clock
	r.cover(j, m.runs, offset)
	if err := r.admit(j); err != nil {
		return 0, err
	}
	var holes []arena.Hole
	if changed := r.acquire(j); !changed {
		holes = r.free.holesUnder(r.pieces)
	}
	return j.Arena.Stitch(j.Request, &m.Alias, offset, r.covered(), holes), nil
}

// covered returns the addresses of r.pieces. The result is valid until the next call.
func (r *Region) covered() []segments.Span {
	r.spans = r.spans[:0]
	for _, piece := range r.pieces {
		span := r.Range.Span(piece.outer())
		span.Addr, span.Size = span.Addr.Add(piece.start%unit), piece.size()
		r.spans = append(r.spans, span)
	}
	return r.spans
}

// PlaceAt serves a job that asks for a given address, from memory that its arena already owns. Its
// results are those of [arena.Arena.ServeAddress].
func (r *Region) PlaceAt(j Job) (arena.Ref, timeline.Fences, error) {
	for _, m := range r.mappings {
		if offset := int64(j.At - m.Addr); m.Contains(j.At) && m.holds(offset, j.Size()) {
			r.cover(&j, m.runs, offset)
			return j.Arena.ServeAddress(j.Request, &m.Alias, r.covered())
		}
	}
	return j.Arena.ServeAddress(j.Request, nil, []segments.Span{{Addr: j.At, Size: j.Size()}})
}
