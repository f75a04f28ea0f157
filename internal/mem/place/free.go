package place

import (
	"cmp"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
)

const unit = pages.UnitSize

// position returns how many bytes into its range a unit starts.
func position(at int) int64 { return int64(at) * unit }

// A stretch is a span of bytes, given as offsets from the start of a range.
type stretch struct{ start, end int64 }

func stretchOf(run pages.Run) stretch { return stretch{position(run.Start), position(run.End)} }

func (s stretch) size() int64 { return s.end - s.start }

// inner returns the units that lie wholly within s, with a length of 0 or less if none.
func (s stretch) inner() pages.Run {
	return pages.Run{Start: pages.UnitsFor(s.start), End: int(s.end / unit)}
}

// outer returns the units that s touches.
func (s stretch) outer() pages.Run {
	return pages.Run{Start: int(s.start / unit), End: pages.UnitsFor(s.end)}
}

// A miss must not slow down as holes pile up. So it ignores holes smaller than leastHole bytes and,
// unless the job is tight, may stop once it has seen enough holes.
const (
	leastHole = 256 << 10
	enough    = 128
)

// A search counts the free runs that a miss has looked at, to decide when to stop.
type search struct {
	seen, pageless int
	inPages        int64 // bytes of whole pages
}

func (s *search) count(r *pages.Range, free pages.Run) {
	s.seen++
	if whole := r.Inner(free); whole.Len() > 0 {
		s.inPages += whole.Size()
	} else {
		s.pageless++
	}
}

// done reports whether the search can stop: it has found enough whole pages for the job, or is
// unlikely to.
func (s *search) done(j *Job) bool {
	return !j.Tight && s.seen >= enough && (s.inPages >= j.Size() || s.pageless >= enough)
}

// freeMap is the memory that a job can have with no driver call: units that nobody
// owns, and the holes of its own arena.
type freeMap struct {
	units pages.Units     // the units that are wholly free
	fine  pages.Units     // the free units whose page is one unit long, as of the last placeSmall
	pages []pages.Binding // the pages that are wholly free, as of the last freeIntact
	edges []edge          // one for the start of each unit
	// holes are the arena's holes that addHoles has added, and places[i] is where holes[i] lies in
	// the range.
	holes  []arena.Hole
	places []stretch
	runs   []pages.Run // the runs of free units that listRuns has found
}

// An edge is the free bytes just below and just above the boundary between two units,
// where those units are partly in use.
type edge struct{ below, above int32 }

// reset empties the map, and then adds the unowned units that the job may use.
func (f *freeMap) reset(r *pages.Range, j *Job) {
	for _, place := range f.places {
		inner := place.inner()
		f.edges[inner.Start], f.edges[inner.End] = edge{}, edge{}
	}
	f.edges = append(f.edges, make([]edge, max(0, r.Used()+1-len(f.edges)))...)
	f.holes, f.places = f.holes[:0], f.places[:0]
	switch {
	case j.OnHost:
		f.units = r.IdleHost(f.units)
	case j.intact:
		f.units = r.Idle().Within(r.Intact(), f.units)
	default:
		f.units = r.Idle().Without(r.Intact(), f.units)
	}
	f.spareSmallZone(r, j)
	switch {
	case j.OwnOnly:
		clear(f.units)
	case j.Arena.OwnsPagesOf != nil:
		for run := range f.units.Runs() {
			f.units.Remove(run)
			f.units.Add(r.Inner(run))
		}
	}
}

// addHoles adds the arena's holes of a class, largest first.
func (f *freeMap) addHoles(r *pages.Range, j *Job, class blocks.Class) {
	// A unit holds blocks of only one class, so a job of another class can use only a hole's whole units.
	withEdges, least := class == blocks.Large && j.Class() == blocks.Large || class == blocks.Host, int64(unit)
	if withEdges {
		least = leastHole
	}
	var found search
	var spared int64
	for hole := range j.Arena.LargestHoles(class, least) {
		if class == blocks.Small && j.Class() == blocks.Large && !j.Tight && spared+hole.Size <= j.smallSlack() {
			spared += hole.Size
			continue
		}
		if found.done(j) {
			return
		}
		start := r.Position(hole.Addr)
		place := stretch{start, start + hole.Size}
		inner := place.inner()
		found.count(r, inner)
		if inner.Len() < 0 {
			continue // it touches neither end of its unit
		}
		if class != j.Class() && j.Arena.OwnsPagesOf != nil { // take whole pages: a page with two classes could never leave the arena
			inner = r.Inner(inner)
			if inner.Len() <= 0 {
				continue
			}
			place = stretchOf(inner)
		}
		f.holes, f.places = append(f.holes, hole), append(f.places, place)
		f.units.Add(inner)
		if withEdges {
			f.edges[inner.Start].below = int32(position(inner.Start) - place.start)
			f.edges[inner.End].above = int32(place.end - position(inner.End))
		}
	}
}

// listRuns fills in runs. It lists runs of any length until the search is done, and then searches
// the rest of the range for long runs only.
func (f *freeMap) listRuns(r *pages.Range, j *Job) {
	f.runs = f.runs[:0]
	listed := 0 // the unit up to which runs have been listed
	for _, least := range [...]int{1, pages.UsualPageSize / unit} {
		var found search
		for run := range f.units.LongRuns(least) {
			if found.done(j) {
				break
			}
			if run.Start >= listed {
				found.count(r, run)
				f.runs, listed = append(f.runs, run), run.End
			}
		}
	}
}

// below returns how many bytes in a row are free just below the start of a unit.
func (f *freeMap) below(at int) int64 {
	start := f.units.RunStart(at)
	return position(at) - position(start) + int64(f.edges[start].below)
}

// above returns how many bytes in a row are free from the start of a unit on.
func (f *freeMap) above(at int) int64 {
	end := f.units.RunEnd(at)
	return position(end) - position(at) + int64(f.edges[end].above)
}

// holesUnder returns the holes in which pieces start, in address order. It overwrites the map,
// which must be reset before its next use.
func (f *freeMap) holesUnder(pieces []stretch) []arena.Hole {
	starts, under := f.units[:0], f.holes[:0]
	for _, piece := range pieces {
		first := piece.outer().Start
		starts.Add(pages.Run{Start: first, End: first + 1})
	}
	for i, place := range f.places {
		if starts.Count(place.outer()) > 0 {
			under = append(under, f.holes[i])
		}
	}
	slices.SortFunc(under, func(x, y arena.Hole) int { return cmp.Compare(x.Addr, y.Addr) })
	return under
}

// bestFit finds the shortest free stretch that can hold the job, and returns where the job would
// lie at its start.
func (f *freeMap) bestFit(j *Job) (best stretch, found bool) {
	shortest, seen := int64(0), 0
	for run := range f.units.LongRuns(max(1, pages.UnitsFor(j.Size())-2)) { // each edge is less than a unit
		free := stretch{position(run.Start) - int64(f.edges[run.Start].below), position(run.End) + int64(f.edges[run.End].above)}
		start := j.aligned(free.start)
		if start+j.Size() > free.end {
			continue
		}
		if !found || free.size() < shortest {
			best, shortest, found = stretch{start, start + j.Size()}, free.size(), true
		}
		seen++
		if seen == enough {
			break
		}
	}
	return best, found
}
