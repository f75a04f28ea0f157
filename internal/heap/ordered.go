package heap

import (
	"slices"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/mem/place"
	"github.com/gpumem/gpumem/segments"
)

// In a caller-ordered pool, other code launches the graphs. The pool has one cache for each
// stream, as an eager pool does, and all captures on that stream share it. We never see the
// launches, so a graph may be using any block, even a free one. The heap therefore takes no
// memory from the pool's caches while the pool is in use.

// orderedBacking is the usual backing, with stitched mappings of its own.
// See [Pool.KeepMappings] for how long they stay. The heap's lock guards it.
type orderedBacking struct {
	mapped
	region  *place.Region
	annexed bool                // the heap knows of region
	caches  map[*Cache]struct{} // those that may have memory from it
}

func newOrderedBacking(st *State) *orderedBacking {
	return &orderedBacking{region: st.home.Annex(), caches: map[*Cache]struct{}{}}
}

// KeepMappings makes a caller-ordered pool keep its stitched mappings until the pool's memory
// is released, since a graph or a checkpoint may still have the address of a freed buffer. It
// needs no lock.
func (p *Pool) KeepMappings() {
	if b, ok := p.special.(*orderedBacking); ok {
		b.region.Permanent.Store(true)
	}
}

// SetRecycling says whether a caller-ordered pool must be able to reuse its freed memory at once, as a
// checkpoint or a capture that the allocator does not see requires. It needs no lock.
func (p *Pool) SetRecycling(on bool) { p.recycling.Store(on) }

// Recycles reports whether the cache must reuse its freed blocks at once, so that a capture on
// a peer device must not hold them. Otherwise the cache's own graph would cost the sum of its
// temporaries. The caller holds the cache's lock.
func (c *Cache) Recycles() bool {
	return c.Role == CallerOrdered && (c.Line().IsLane() || c.Pool.recycling.Load())
}

// Place implements [Backing].
func (b *orderedBacking) Place(st *State, c *Cache, request arena.Request, effort Effort) (arena.Ref, error) {
	// Programs make thousands of small pools. Place them tightly, or each would keep a large
	// page from being released.
	const small = 2 * pages.UnitSize
	effort.Tight = effort.Tight || c.Size()+request.Size() <= small
	b.caches[c] = struct{}{}
	ref, err := st.placeAtHome(b.region, c, request, effort)
	if !b.annexed && b.region.Len() > 0 {
		b.annexed, st.annexes = true, append(st.annexes, b.region)
	}
	return ref, err
}

// Release implements [Backing]. It is called only once the pool is out of use.
func (b *orderedBacking) Release(st *State, c *Cache, spans []segments.Span) {
	b.mapped.Release(st, c, spans)
	if c.Size() == 0 {
		delete(b.caches, c)
	}
	if b.annexed && len(b.caches) == 0 {
		b.region.Close()
		b.annexed, st.annexes = false, slices.DeleteFunc(st.annexes, func(r *place.Region) bool { return r == b.region })
	}
}
