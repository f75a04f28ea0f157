// Package ordered is the memory of the graph pools whose caller orders the launches.
//
// Such a pool has one cache for each stream, as an eager pool does, and all captures on
// that stream share it. We never see the launches, so any block may be in use, free or
// not. While the pool is in use the heap therefore takes no memory from its caches, and
// its [Backing] drops no stitched mapping.
package ordered

import (
	"slices"

	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/mem/place"
	"github.com/gpumem/gpumem/segments"
)

// Backing is the usual backing, with stitched mappings of its own that stay until
// the pool's memory goes. The heap's lock guards it.
type Backing struct {
	heap.Backing
	region  *place.Region
	annexed bool                     // the heap knows of region
	caches  map[*heap.Cache]struct{} // those that may have memory from it
}

// NewBacking returns the backing for one pool.
func NewBacking(st *heap.State) *Backing {
	b := &Backing{Backing: heap.Mapped(), region: st.Home.Annex(), caches: map[*heap.Cache]struct{}{}}
	b.region.Permanent = true
	return b
}

// Place implements [heap.Backing].
func (b *Backing) Place(st *heap.State, c *heap.Cache, request arena.Request, effort heap.Effort) (arena.Ref, error) {
	// Programs make thousands of small pools, and each would keep a full page from going.
	const small = 2 * pages.UnitSize
	effort.Tight = effort.Tight || c.Size+request.Size() <= small
	b.caches[c] = struct{}{}
	ref, err := st.PlaceAtHome(b.region, c, request, effort)
	if !b.annexed && b.region.Len() > 0 {
		b.annexed, st.Annexes = true, append(st.Annexes, b.region)
	}
	return ref, err
}

// Release implements [heap.Backing]. It is called only once the pool is out of use.
func (b *Backing) Release(st *heap.State, c *heap.Cache, spans []segments.Span) {
	b.Backing.Release(st, c, spans)
	if c.Size == 0 {
		delete(b.caches, c)
	}
	if b.annexed && len(b.caches) == 0 {
		b.region.Close()
		b.annexed, st.Annexes = false, slices.DeleteFunc(st.Annexes, func(r *place.Region) bool { return r == b.region })
	}
}
