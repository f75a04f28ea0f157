package heap

import (
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// Who gives memory to whom. A cache that has had a free is a donor, and its idle memory can
// reach a request in four ways, cheapest first:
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

// donors is the part of State that lists them.
type donors struct {
	// listed are the caches that may have something to give, and families the same by
	// who could take it with no wait. A miss looks at these only, so its cost does not
	// grow with the number of pools.
	listed   []*Cache
	families map[family][]*Cache
	// retiring are the listed caches that can give nothing until a closed graph's launches have finished.
	retiring arena.Waitlist[*Cache]
	claims   []*claim
	poller   timeline.Poller // of the latest sweep

	// These are reused from sweep to sweep.
	fresh        []*arena.Arena
	near         []*Cache
	holes, parts []arena.Hole
	spans        []segments.Span
}

func newDonors() donors { return donors{families: map[family][]*Cache{}, poller: timeline.Poller{}} }

// A family is caches with one backing that serve one stream, or one capture.
type family struct {
	backing Backing
	line    *timeline.Timeline
	graph   snapshot.GraphID
}

func familyOf(c *Cache) family {
	if c.Role.HasTenant() {
		return family{backing: c.backing, graph: c.Graph}
	}
	return family{backing: c.backing, line: c.Line()}
}

// donorNotes are what the list remembers of one cache.
type donorNotes struct {
	slackPolicy
	// family is the one that the cache was listed in. A caller-ordered pool's cache may have changed its line since.
	family family
	// nextLook is the first work to end under its holes, if too many are busy to list at every
	// miss, or if they wait for the whole device, which can take long.
	nextLook timeline.Fence
}
