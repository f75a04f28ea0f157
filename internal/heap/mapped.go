package heap

import (
	"errors"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/mem/place"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// mapped is the usual backing: units of the home range, with pages mapped on demand.
type mapped struct{}

func (mapped) Traits(p *Pool) arena.Traits {
	traits := arena.Traits{Kind: snapshot.Mapped, Grain: pages.UnitSize}
	if p.Sleepable { // sleep releases whole pages, so they cannot be shared with other pools
		traits.OwnsPagesOf = p.heap.state.home.Range
	}
	return traits
}

func (mapped) Place(st *State, c *Cache, request arena.Request, effort Effort) (arena.Ref, error) {
	if c.Size()+request.Size() >= arena.AgesFrom {
		defer func() { c.TrackAges(st.home.Range.FirstExtent()) }()
	}
	return st.placeAtHome(&st.home, c, request, effort)
}

// placeAtHome is [Backing.Place] in a region of the home range: st.home, or one of st.annexes.
func (st *State) placeAtHome(region *place.Region, c *Cache, request arena.Request, effort Effort) (arena.Ref, error) {
	job := place.Job{Request: request, Arena: &c.Arena, Tight: effort.Tight, MaxTails: st.regrowth.maxTails}
	job.Regrowing = region == &st.home && st.regrowing(c)
	if effort.Grow {
		source := homeSource{st, c.Account}
		job.Source, job.Exchanger = source, source
		if job.Regrowing && st.store.Largest() < place.RegrownPageSize {
			job.IntactSource = intactSource{source}
		}
	}
	ref, err := region.Place(job)
	if errors.Is(err, pages.OverPoolLimit) { // the cache's own holes, and new pages cut to fit, may still serve
		job.OwnOnly = true
		return region.Place(job)
	}
	return ref, err
}

func (mapped) Release(st *State, c *Cache, spans []segments.Span) {
	r := st.home.Range
	for _, span := range spans {
		r.Disown(r.Run(span))
		if c.Account.Suspended() { // these pages have no memory to offer
			st.releaseHome(r.AppendBindings(nil, r.Run(span)))
		}
	}
}

// homeSource gives pages to the home range. It charges no pool, since a pool is charged when
// its cache takes the units.
type homeSource struct {
	st    *State
	payer *pages.Account
}

func (s homeSource) Take(lengths []int64, largest int64) ([]*pages.Page, error) {
	if s.st.workingSet > 0 { // a budget leaves no room for what larger pages would strand
		largest = pages.UnitSize
	}
	return s.st.store.Take(lengths, largest, s.payer)
}

func (s homeSource) Put(batch ...*pages.Page)       { s.st.store.Put(batch...) }
func (s homeSource) NearlyFull(idle int64) bool     { return s.st.store.NearlyFull(idle) }
func (s homeSource) Evict(bindings []pages.Binding) { s.st.releaseHome(bindings) }

// intactSource is homeSource for pages that no two buffers will share.
type intactSource struct{ homeSource }

func (s intactSource) Take(lengths []int64, largest int64) ([]*pages.Page, error) {
	return s.st.store.TakeIntact(lengths, largest, s.payer)
}

// releasable returns the cached bytes that fill whole pages or whole plain segments, and so could go
// back to the driver. The rest are stranded. It counts one pool or, if only is nil, the whole heap.
func (st *State) releasable(only *Pool) (bytes int64) {
	home := st.home.Range
	var free pages.Units
	if only == nil {
		free, bytes = slices.Clone(home.Idle()), st.store.SpareBytes()+st.idleWhole()
	}
	for _, p := range st.pools {
		if only != nil && p != only || p.account.Suspended() {
			continue
		}
		p.EachCache(func(c *Cache) {
			for _, hole := range c.Holes(nil, c.Grain) {
				switch {
				case c.Role.HasTenant() || c.InGraph(): // that is scratch
				case home.Contains(hole.Addr):
					free.Add(home.Run(hole.Span))
				default:
					bytes += hole.Size
				}
			}
		})
	}
	for _, b := range home.Bindings(free) {
		bytes += b.Page.Size
	}
	return bytes
}

// Evict unmaps idle pages of the home range, highest addresses first, until it has unmapped
// the given bytes or none is left. They become the store's spare pages.
func (st *State) Evict(bytes int64) { st.releaseHome(st.home.Range.LastIdle(bytes)) }

func (st *State) releaseHome(bindings []pages.Binding) {
	if len(bindings) == 0 {
		return
	}
	st.home.Forget(bindings)
	for _, annex := range st.annexes {
		annex.Forget(bindings)
	}
	st.home.Range.Unbind(bindings)
	st.store.Put(pages.Pages(bindings)...)
}

// growHome adds size bytes of idle pages to the home range. No page is larger than largest.
func (st *State) growHome(size, largest int64) error {
	r := st.home.Range
	runs, err := r.Vacancies(pages.UnitsFor(size))
	if err == nil {
		_, err = r.Back(runs, largest, homeSource{st: st})
	}
	return err
}
