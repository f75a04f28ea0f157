// Package place decides where a request goes in a range of addresses, when its arena has no free
// block that fits. In order of preference, the request gets:
//
//   - free memory that is in one piece;
//   - scattered free pages, which are stitched: mapped side by side at a second address;
//   - new pages.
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

// Region places requests in one range. It keeps the stitched mappings over that range, and chooses
// the sizes of new pages.
type Region struct {
	Mappings
	sizer   pageSizer
	isAnnex bool

	// These are reused from miss to miss.
	free   *freeMap
	pieces []stretch // where the job's bytes are to lie
	spans  []segments.Span
}

// Init prepares a zero Region to place requests in the range over. Its stitched mappings take their
// addresses from addresses, and are entered in index.
func (r *Region) Init(over *pages.Range, addresses pages.Addresses, index *segments.Index[arena.Owner]) {
	r.Range, r.Addresses, r.index, r.free = over, addresses, index, new(freeMap)
}

// Annex returns a second region over the same range, with separate mappings. It is for a pool that
// must keep its mappings longer than other pools do. The two regions share one freeMap, since that
// takes memory in proportion to the range.
func (r *Region) Annex() *Region {
	return &Region{Mappings: Mappings{Range: r.Range, Addresses: r.Addresses, index: r.index}, free: r.free, isAnnex: true}
}

// ForgetGrowth resets the history from which page sizes are chosen, so that new pages start small again.
func (r *Region) ForgetGrowth() { r.sizer = pageSizer{} }

// Job is a request, with the arena that it is for and the ways in which it may be served.
type Job struct {
	arena.Request
	Arena *arena.Arena
	// Source gives new pages. If it is nil there is no growth.
	Source pages.Source
	// Step, if set, is a power of two to which growth is rounded up, unless the job is tight.
	Step int64
	// Tight means that memory is short: use as little as possible, even if that takes more driver calls.
	Tight bool
	// OwnOnly keeps the job from using idle memory that the arena does not own.
	OwnOnly bool
	// Exchanger, if set, lets free pages be exchanged for small ones from Source.
	Exchanger Exchanger
	// Regrowing says that the range is growing back after a trim, and will soon be trimmed again.
	Regrowing bool
	// IntactSource, if set, gives large intact pages when there is too little room for Source to
	// give large pages: see intact.go.
	IntactSource pages.Source
	// MaxTails bounds the total bytes that buffers on intact pages may waste by being rounded up to
	// whole units.
	MaxTails int64

	intact     bool  // whether this attempt is on intact pages
	mostOnHost int64 // if not 0, the job may span device and host pages, with at most this many bytes on the host
}

// Class returns the class of the memory that the job is to lie on.
func (j *Job) Class() blocks.Class {
	if j.intact {
		return blocks.Intact
	}
	return j.Request.Class()
}

const (
	// Each allocation of a stitched buffer is a cache miss. That is too slow for a request of up to
	// this size, unless the job is tight.
	maxUnstitched = 8 << 20
	// Making a mapping takes time in proportion to its size. So unless the job is tight, a new
	// mapping must save at least 1/leastSaving of the request.
	leastSaving = 64
)

// aligned rounds a position up to the job's alignment.
func (j *Job) aligned(position int64) int64 { return pages.RoundUp(position, max(j.Align, 1)) }

// Place serves a job. If it fails, the arena's buffers are as they were.
func (r *Region) Place(job Job) (arena.Ref, error) {
	if r.mayUseIntact(&job) {
		if !job.Regrowing {
			r.retireIntact(&job)
		}
		// Once the trims stop, jobs avoid the remaining intact pages: a page that keeps being
		// reused is never seen to finish its work, and so could never be released. A stream with
		// undeclared uses goes on using them. Its work is seen to finish only when the program next
		// waits for the device, which may never happen.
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

// wouldHoard reports whether a job should stitch its arena's own holes rather than take idle
// memory, even idle memory that is in one piece. A stream with undeclared uses keeps whatever it
// takes until the program next waits for the device, so other streams would have to grow meanwhile.
// The extra mapping pays off only if the job is large compared with its arena.
func (r *Region) wouldHoard(j *Job) bool {
	const parts = 4
	return j.Arena.Line().Undeclared && j.Size() > max(maxUnstitched, j.Arena.Size()/parts) && j.Size() <= j.Arena.Size() &&
		r.Range.IdleBytes() > 0 && !j.OwnOnly && !j.Tight && !r.isAnnex && !j.Arena.SharesPages
}

// placeOrdinary serves a job from ordinary pages, which several buffers can share, unlike intact pages.
func (r *Region) placeOrdinary(j *Job) (arena.Ref, error) {
	r.free.reset(r.Range, j)
	if !j.OnHost && NeedsFinePage(j.Arena, j.Padded()) {
		return r.placeSmall(j)
	}
	// Try the job's own class first, since the other class may soon want its units back.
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

// prefers reports whether stitching by plan p is better than growing in one piece by extension e.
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

// contiguous serves the job from one stretch, without stitching. It first maps new pages under
// growth, which may be empty.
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

// claim returns the units that the job's arena must own in order to use a piece.
func (r *Region) claim(j *Job, piece stretch) pages.Run {
	if j.Arena.OwnsPagesOf != nil {
		return r.Range.Outer(piece.outer())
	}
	return piece.outer()
}

// admit checks that the pool's limits allow it to own the units under r.pieces.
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

// acquire turns r.pieces into free memory of the job's arena and class. It reports whether any of
// that memory had to change owner or class.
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
