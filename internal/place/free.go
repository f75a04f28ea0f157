package place

import (
	"github.com/gpumem/gpumem/internal/arena"
	"github.com/gpumem/gpumem/internal/blocks"
	"github.com/gpumem/gpumem/internal/pages"
)

const unit = pages.UnitSize

// position returns how many bytes into its range a unit starts.
func position(at int) int64 { return int64(at) * unit }

// A stretch is bytes of a range, by their positions in it.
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

// A miss must not slow down as holes pile up. Unless it is tight, it looks only at
// holes of leastHole bytes or more, and at about enough of them.
const (
	leastHole = 256 << 10
	enough    = 128
)

// smallSlack is the idle memory that large blocks leave to small ones, unless the job is
// tight. Otherwise the two classes could pass one unit back and forth for ever.
const smallSlack = 4 << 20

// freeMap is the memory that a job can have with no driver call: units that nobody
// owns, and the holes of its own arena.
type freeMap struct {
	units pages.Units // those that are wholly free
	edges []edge      // one for the start of each unit
	// holes are those of the arena that have been looked at, and places says where each is.
	holes  []arena.Hole
	places []stretch
}

// An edge is the free bytes just below and just above the boundary between two units,
// where those units are partly in use.
type edge struct{ below, above int32 }

// reset starts again with the unowned units alone.
func (f *freeMap) reset(r *pages.Range, j *Job) {
	for _, place := range f.places {
		inner := place.inner()
		f.edges[inner.Start], f.edges[inner.End] = edge{}, edge{}
	}
	f.edges = append(f.edges, make([]edge, max(0, r.Used()+1-len(f.edges)))...)
	f.holes, f.places, f.units = f.holes[:0], f.places[:0], r.Idle(f.units)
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
	// A unit holds blocks of one class, so the other class can use only whole ones.
	withEdges, least := class == blocks.Large && j.Class() == blocks.Large, int64(unit)
	if withEdges {
		least = leastHole
	}
	seen, pageless, inPages, spared := 0, 0, int64(0), int64(0)
	for hole := range j.Arena.LargestHoles(class, least) {
		if class == blocks.Small && j.Class() == blocks.Large && !j.Tight && spared+hole.Size <= smallSlack {
			spared += hole.Size
			continue
		}
		if !j.Tight && seen >= enough && (inPages >= j.Size() || pageless >= enough) {
			return
		}
		seen++
		start := r.Position(hole.Addr)
		place := stretch{start, start + hole.Size}
		inner := place.inner()
		if whole := r.Inner(inner); whole.Len() > 0 {
			inPages += whole.Size()
		} else {
			pageless++
		}
		if inner.Len() < 0 {
			continue // it touches neither end of its unit
		}
		if class != j.Class() && j.Arena.OwnsPagesOf != nil { // a page of two classes could never leave
			inner = r.Inner(inner)
			if inner.Len() <= 0 {
				continue
			}
			place = stretch{position(inner.Start), position(inner.End)}
		}
		f.holes, f.places = append(f.holes, hole), append(f.places, place)
		f.units.Add(inner)
		if withEdges {
			f.edges[inner.Start].below = int32(position(inner.Start) - place.start)
			f.edges[inner.End].above = int32(place.end - position(inner.End))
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

// bestFit returns where the job lies at the start of the shortest free stretch that holds it.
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
