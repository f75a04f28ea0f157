package heap

import (
	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/internal/pages"
)

// A pace is what sweeps have learnt of how a cache is used. Streams that take turns
// should share their idle memory. Streams that run together should not, or each
// one's miss would cause the next, and they would never settle.
type pace struct {
	waiting atomic.Int32 // its misses that wait for the heap's lock, which guards the rest

	seenCalls   int64 // Allocs plus Frees at the last sweep
	quietSweeps int   // sweeps since that last changed
	// robbed means that it gave memory up and has not been quiet since. Each miss
	// then earns it more slack.
	robbed bool
	earned int64
}

func (p *pace) missed() {
	if p.robbed {
		p.earned += pages.UnitSize
	}
}

// observe updates the cache's pace, and reports whether it is in use and idle by
// no more than its live bytes are likely to swing.
func (c *cache) observe() (busy bool) {
	const patience, leastSlack = 8, 4 * pages.UnitSize
	c.quietSweeps++
	if calls := c.Allocs + c.Frees; calls != c.seenCalls || c.waiting.Load() > 0 {
		c.seenCalls, c.quietSweeps = calls, 0
	}
	if c.quietSweeps >= patience {
		c.robbed, c.earned = false, 0
		return false
	}
	return c.Size-c.Live <= max(c.Live/4, leastSlack)+c.earned
}
