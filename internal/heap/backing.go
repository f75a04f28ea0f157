package heap

import (
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/segments"
)

// A Backing is where a cache's memory comes from, and where it goes back to. A new
// kind of memory is a new Backing.
//
// Caches with equal backings can hand free memory straight to each other. The
// methods run under the heap's lock and the cache's.
type Backing interface {
	// Traits describes the segments that the backing gives to a cache of a pool.
	Traits(*Pool) arena.Traits
	// Place serves a request that the cache has no block for. If it fails, the cache
	// is as it was. Unless effort allows growth, it may fail with [place.ErrMustGrow].
	Place(*State, *Cache, arena.Request, Effort) (arena.Ref, error)
	// Release takes back memory that has been cut out of the cache, and that no
	// unfinished work touches.
	Release(*State, *Cache, []segments.Span)
}

// Effort says how far a backing may go to place a request.
type Effort struct {
	// Grow allows new memory from the driver.
	Grow bool
	// Tight asks for as little memory as possible, even if that takes more driver calls.
	Tight bool
}
