// Package place decides where in a range a request goes when its arena has no
// block for it. In order of preference: free memory that is in one piece; scattered
// free pages, stitched together at a second address; and only then new pages.
//
// The caller holds the heap's lock and the arena's.
package place

import (
	"errors"
	"math"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/segments"
)

// ErrMustGrow means that the request needs new pages and was allowed none.
var ErrMustGrow = errors.New("no room without growth")

// Region is a range and the mappings over it.
type Region struct {
	Mappings
	sizer   pageSizer
	isAnnex bool

	// These are reused from miss to miss.
	free   *freeMap
	pieces []stretch // where the job's bytes are to lie
	spans  []segments.Span
}

// Init makes the zero Region ready. Its mappings take their addresses from addresses, and go in index.
func (r *Region) Init(over *pages.Range, addresses pages.Addresses, index *segments.Index[arena.Owner]) {
	r.Range, r.Addresses, r.index, r.free = over, addresses, index, new(freeMap)
}

// Annex returns a region over the same range, with mappings of its own. The two share their
// map of free memory, which is as long as the range.
func (r *Region) Annex() *Region {
	return &Region{Mappings: Mappings{Range: r.Range, Addresses: r.Addresses, index: r.index}, free: r.free, isAnnex: true}
}

// ForgetGrowth makes new pages start small again.
func (r *Region) ForgetGrowth() { r.sizer = pageSizer{} }

// Job is a request and the means that it may use.
type Job struct {
	arena.Request
	Arena *arena.Arena
	// Source gives new pages. If it is nil there is no growth.
	Source pages.Source
	// Step, if set, is a power of two to which growth is rounded up, unless the job is tight.
	Step int64
	// Tight asks for as little memory as possible, even if that takes more driver calls.
	Tight bool
	// OwnOnly leaves unowned memory alone.
	OwnOnly bool
	// Exchanger, if set, lets free pages be exchanged for small ones from Source.
	Exchanger Exchanger
	// Regrowing says that the range is growing back after a trim, and will soon be trimmed again.
	Regrowing bool
	// IntactSource, if set, gives large pages where Source has no room for them.
	IntactSource pages.Source
	// MaxTails bounds what all buffers on intact pages may lose by being rounded up to whole units.
	MaxTails int64

	intact     bool  // it is being tried on intact pages
	mostOnHost int64 // if not 0, it may lie on both device and host pages, with at most so many bytes on the latter
}

// Class returns the class of the memory that the job is to lie on.
func (j *Job) Class() blocks.Class {
	if j.intact {
		return blocks.Intact
	}
	return j.Request.Class()
}

const (
	// Each use of a stitched buffer is a miss. That is not worth it up to this size,
	// unless the job is tight.
	maxUnstitched = 8 << 20
	// A new mapping takes time in proportion to its size, so it must save at least one
	// part in this many of the request, unless the job is tight.
	leastSaving = 64
)

// aligned returns the first position, from one on, at which the job may start.
func (j *Job) aligned(position int64) int64 { return pages.RoundUp(position, max(j.Align, 1)) }

// Place serves a job, or leaves the arena's buffers as they were.
func (r *Region) Place(job Job) (arena.Ref, error) {
	if r.mayUseIntact(&job) {
		if !job.Regrowing {
			r.retireIntact(&job)
		}
		// Pages that stay in use are never seen to finish, so after the trims nothing uses the rest. But with
		// undeclared uses they finish only at the program's next wait for the device, which may never come.
		if job.Regrowing || job.Arena.Line().Undeclared {
			return r.placeIntact(&job)
		}
	}
	if r.wouldHoard(&job) {
		own := job
		own.OwnOnly, own.Source = true, nil
		if ref, err := r.placeOrdinary(&own); err == nil {
			return ref, nil
		}
	}
	return r.placeOrdinary(&job)
}

// wouldHoard reports whether a job should stitch its arena's holes before it takes unowned memory, even in one piece.
// What a stream with undeclared uses takes, it keeps until the program next waits for the device, and other
// streams must grow meanwhile. Only a job that is large for its arena is worth the mapping.
func (r *Region) wouldHoard(j *Job) bool {
	const parts = 4
	return j.Arena.Line().Undeclared && j.Size() > max(maxUnstitched, j.Arena.Size()/parts) && j.Size() <= j.Arena.Size() &&
		r.Range.IdleBytes() > 0 && !j.OwnOnly && !j.Tight && !r.isAnnex && !j.Arena.SharesPages
}

// placeOrdinary serves a job from pages that buffers can share.
func (r *Region) placeOrdinary(j *Job) (arena.Ref, error) {
	r.free.reset(r.Range, j)
	if !j.OnHost && NeedsFinePage(j.Arena, j.Padded()) {
		return r.placeSmall(j)
	}
	// Taking units from the other class comes second, since it may soon want them back.
	for _, class := range [...]blocks.Class{j.Class(), j.Class().Other()} {
		r.free.addHoles(r.Range, j, class)
		if fit, ok := r.free.bestFit(j); ok {
			return r.contiguous(j, fit, pages.Run{})
		}
		if j.OnHost {
			break
		}
	}
	j.Step = r.sizer.step(j)
	mayStitch := blocks.ClassOf(j.Padded()) == blocks.Large && (j.Size() > max(maxUnstitched, j.Step/2) || j.Tight)
	if mayStitch {
		if m, offset := r.find(r.free, j); m != nil {
			return r.stitched(j, m, offset)
		}
	}
	r.free.listRuns(r.Range, j)
	e := r.extension(j)
	if !mayStitch {
		return r.growInPlace(j, e)
	}
	p := r.plan(j)
	if !j.prefers(p, e) {
		return r.growInPlace(j, e)
	}
	if large := r.exchangeable(j, p); len(large) > 0 {
		if err := r.exchange(j, large); err != nil {
			return 0, err
		}
		p = r.plan(j)
	}
	if !r.makeRoom(p.units()) && !j.Tight {
		return r.growInPlace(j, e)
	}
	return r.stitchAnew(j, p)
}

// prefers reports whether to stitch, or else to grow in one piece.
func (j *Job) prefers(p plan, e extension) bool {
	saved := int64(e.growth.Len()-p.growth) * unit
	switch {
	case j.Source == nil:
		return p.growth == 0
	case j.Tight:
		return saved > 0
	}
	return saved >= j.Size()/leastSaving
}

// contiguous serves the job from one stretch, after giving pages to the units of growth.
func (r *Region) contiguous(j *Job, fit stretch, growth pages.Run) (arena.Ref, error) {
	r.pieces = append(r.pieces[:0], fit)
	if err := r.admit(j); err != nil {
		return 0, err
	}
	if _, err := r.back(j, growth); err != nil {
		return 0, err
	}
	r.acquire(j)
	if j.intact {
		return j.Arena.ServeFrom(j.Request, r.Range.Span(fit.outer()).Addr), nil
	}
	request := j.Request
	request.Thorough = true
	return j.Arena.Serve(request), nil
}

// fromUnit is contiguous for a job that starts where a unit does.
func (r *Region) fromUnit(j *Job, at int, growth pages.Run) (arena.Ref, error) {
	return r.contiguous(j, stretch{position(at), position(at) + j.Size()}, growth)
}

// claim returns the units that the job's arena must own if a piece is to be its own.
func (r *Region) claim(j *Job, piece stretch) pages.Run {
	if j.Arena.OwnsPagesOf != nil {
		return r.Range.Outer(piece.outer())
	}
	return piece.outer()
}

// admit checks that the job's pool may own the pieces.
func (r *Region) admit(j *Job) error {
	if j.Arena.Account.Room() == math.MaxInt64 || j.Arena.SharesPages {
		return nil
	}
	units := 0
	for _, piece := range r.pieces {
		if run := r.claim(j, piece); !j.OnHost && !r.onHost(run) {
			units += run.Len() - r.Range.Owned().Count(run)
		}
	}
	if units == 0 {
		return nil
	}
	return j.Arena.Account.Admit(int64(units) * unit)
}

// acquire makes the pieces free memory of the job's arena and class, and reports
// whether that took any change.
func (r *Region) acquire(j *Job) (changed bool) {
	type gain struct {
		run   pages.Run
		stamp uint64
	}
	gains, class := make([]gain, 0, 8), j.Class()
	for _, piece := range r.pieces {
		for _, run := range r.Range.Owned().Gaps(r.claim(j, piece)) {
			gains = append(gains, gain{run: run})
		}
		if j.intact {
			r.Range.NoteTail(piece.outer(), piece.outer().Size()-piece.size())
		}
	}
	for i, h := range r.free.holes {
		if h.Class == class || h.Class == blocks.Host {
			continue
		}
		for _, piece := range r.pieces {
			if part := r.free.places[i].inner().Overlap(r.claim(j, piece)); part.Len() > 0 {
				h.Span = r.Range.Span(part)
				j.Arena.Cut(h)
				gains = append(gains, gain{part, h.Stamp})
			}
		}
	}
	for _, g := range gains {
		r.Range.Own(g.run)
		if r.onHost(g.run) {
			j.Arena.Adopt(r.Range.Span(g.run), blocks.Host, g.stamp)
		} else {
			j.Arena.Adopt(r.Range.Span(g.run), class, g.stamp)
		}
	}
	return len(gains) > 0
}
