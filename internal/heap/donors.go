// Package donors decides who gives memory to whom. A cache that has had a free is a
// donor, and its idle memory can reach a request in four ways, cheapest first:
//
//	sweep.go        its work has finished, so it goes back to the backing for anyone
//	neighbours.go   the requester's stream runs after that work anyway
//	borrow.go       the requester's stream is made to wait for that work, on the device
//	await.go        the host waits for that work, and then a sweep takes it
//
// Every miss uses the first two. The last two are for when memory is short, and wait
// for as few streams as will do, since any stream may be stuck.
//
// If the donor's stream has undeclared uses, "that work" is all that the device had at the
// free. If the requester's has, all streams stand in for it. A cache's fences and
// [timeline.Timeline.ForMemory] say so, and the four ways need nothing else.
package donors

import (
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// List is one heap's donors. The heap's lock guards it.
type List struct {
	heap *heap.State
	// listed are the caches that may have something to give, and families the same by
	// who could take it with no wait. A miss looks at these only, so its cost does not
	// grow with the number of pools.
	listed   []*heap.Cache
	families map[family][]*heap.Cache
	claims   []*claim
	poller   timeline.Poller // of the latest sweep

	// These are reused from sweep to sweep.
	fresh        []*arena.Arena
	near         []*heap.Cache
	holes, parts []arena.Hole
	spans        []segments.Span
}

// New returns the list for a heap.
func New(st *heap.State) heap.Donors {
	return &List{heap: st, families: map[family][]*heap.Cache{}, poller: timeline.Poller{}}
}

// Of returns a heap's list.
func Of(st *heap.State) *List { return st.Donors.(*List) }

// A family is caches with one backing that serve one stream, or one capture.
type family struct {
	backing heap.Backing
	line    *timeline.Timeline
	graph   snapshot.GraphID
}

func familyOf(c *heap.Cache) family {
	if c.Graph != 0 {
		return family{backing: c.Source(), graph: c.Graph}
	}
	return family{backing: c.Source(), line: c.Line}
}

// notes are what the list remembers of one cache.
type notes struct {
	slackPolicy
	// nextLook is the first work to end under its holes, if too many are busy to list at every
	// miss, or if they wait for the whole device, which can take long.
	nextLook timeline.Fence
}

func notesOn(c *heap.Cache) *notes {
	if c.AsDonor == nil {
		c.AsDonor = &notes{}
	}
	return c.AsDonor.(*notes)
}
