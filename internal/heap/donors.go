package heap

import (
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// This file says how caches give memory to each other. A cache becomes a donor when a buffer
// is freed in it. Work queued before the free may still be using the memory, so the memory can
// reach another cache's request in four ways, cheapest first:
//
//	sweep.go        its work has finished, so it goes back to the backing for anyone
//	neighbours.go   the requester's stream runs after that work anyway
//	borrow.go       the requester's stream is made to wait for that work, on the device
//	await.go        the host waits for that work, and then a sweep takes it
//
// Every miss tries the first two. The last two are for when memory is short. They wait for as
// few streams as possible, since any stream may be stuck.
//
// If the donor's stream has undeclared uses, "that work" is all the work that the device had
// at the free. If the requester's stream has undeclared uses, any stream may touch the new
// buffer, so all streams must run after that work. A cache's fences and
// [timeline.Timeline.ForMemory] express both rules, so the four ways need no special case.

// donors is the part of State that lists the donors.
type donors struct {
	// listed are the caches that may have something to give. families has the same caches,
	// grouped by who could take their memory with no wait. A miss looks only at these, so its
	// cost does not grow with the number of pools.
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

// A family is the key for a group of caches that have the same backing and serve the same
// stream or capture.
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

// donorNotes are what sweeps remember about one cache.
type donorNotes struct {
	slackPolicy
	// family is the key under which the cache was listed. It is stored because a
	// caller-ordered pool's cache changes its timeline during a capture.
	family family
	// nextLook, if set, is the oldest unfinished work on the cache's holes. Ordinary sweeps
	// skip the cache until it has finished. It is set when too many holes are busy to list at
	// every miss, or when they wait for the whole device, which can take long.
	nextLook timeline.Fence
}
