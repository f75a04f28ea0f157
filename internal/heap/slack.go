package heap

import (
	"github.com/gpumem/gpumem/internal/mem/pages"
)

// A slackPolicy decides how much idle memory a sweep leaves a cache. Streams that
// take turns should share their idle memory. Streams that run together should not,
// or each one's miss would cause the next, and they would never settle.
type slackPolicy struct {
	seenCalls   int64 // the cache's Allocs plus Frees at the last sweep
	quietSweeps int   // sweeps since seenCalls last changed
	// gaveWhileBusy means that a sweep took memory from the cache while it was in use, and
	// that it has not been quiet since. Each miss then earns it more slack.
	gaveWhileBusy bool
	earned        int64
	spared        bool // the last sweep left it alone
}

// missed is told of each request that the cache could not serve alone.
func (p *slackPolicy) missed() {
	if p.gaveWhileBusy {
		p.earned += pages.UnitSize
	}
}

// spares is called at each sweep, and reports whether to leave the cache alone. It says yes if
// the cache is in use, and has no more idle memory than its live bytes are likely to vary by.
func (p *slackPolicy) spares(c *Cache) bool {
	const patience, leastSlack = 8, 8 * pages.UnitSize
	p.quietSweeps++
	if calls := c.Counts().Allocs + c.Counts().Frees; calls != p.seenCalls || c.missing.Load() > 0 {
		p.seenCalls, p.quietSweeps = calls, 0
	}
	if p.quietSweeps >= patience {
		p.gaveWhileBusy, p.earned = false, 0
		return false
	}
	return c.Size()-c.Counts().Live <= max(c.Counts().Live/4, leastSlack)+p.earned
}
