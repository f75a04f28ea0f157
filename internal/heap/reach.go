package heap

import (
	"slices"

	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// withinReach returns an upper bound on the memory that a demand could get without the user
// freeing anything. It counts one pool or, if only is nil, the whole heap. busy is the part of
// that memory that unfinished work may still use.
func withinReach(st *State, d Demand, only *Pool) (all, busy int64) {
	if only != nil {
		kept, busy := beyondReach(st, d, only)
		return only.account.Limit() - kept, busy
	}
	underLimit, onDevice, err := st.store.Room(&d.Pool.account)
	if err != nil {
		onDevice = st.heap.Device.Total
	}
	all = st.store.Reserved() + min(underLimit, onDevice)
	onSide := d.Pool.account.SharedLimit()
	for _, p := range st.pools {
		kept, poolBusy := beyondReach(st, d, p)
		if p.account.SharesLimit(&d.Pool.account) {
			onSide -= kept
		}
		if p != d.Pool {
			kept += p.account.Owed()
		}
		all, busy = all-kept, busy+poolBusy
	}
	if all = min(all, onSide); d.Elastic {
		all -= st.keptForWork()
	}
	if limit := d.Pool.account.Limit(); limit > 0 && (d.Cache != nil || d.Elastic) {
		kept, _ := beyondReach(st, d, d.Pool)
		all = min(all, limit-kept)
	}
	return all, busy
}

// beyondReach returns how much of a pool's memory a demand cannot get, and how much of
// the rest is busy.
func beyondReach(st *State, d Demand, p *Pool) (kept, busy int64) {
	if p.account.Suspended() {
		return 0, 0
	}
	// Graphs' windows share pages, so their caches' sizes do not add up.
	windows, closing := p.account.Bytes(), false
	var outputs, hungriest int64
	p.EachCache(func(c *Cache) {
		own := c == d.Cache || d.Cache != nil && c.Role.HasTenant() && c.Graph == d.Cache.Graph
		if !c.KeepsIdle() {
			st.eachBusy(c, func(bytes int64, _ timeline.Fences) { busy += bytes })
		}
		switch {
		case c.Role == Elastic:
			_, held := c.Parked()
			windows, kept = windows-c.Memory(), kept+c.Counts().Live+held
		case c.SharesPages:
			closing = closing || !c.InGraph()
			if own || !c.Capturing() && c.Role != Lent {
				outputs += privateBytes(c)
			}
			if c.InGraph() && p != d.Pool {
				hungriest = max(hungriest, c.Size())
			}
		case c.InGraph() && !own || anchored(c):
			windows, kept = windows-c.Size(), kept+c.Size()
		default:
			windows, kept = windows-c.Size(), kept+c.Size()-obtainable(st, c, d)
		}
	})
	if p != d.Pool && !closing {
		return kept + windows, busy
	}
	return kept + max(outputs, hungriest), busy
}

// privateBytes returns the live bytes of a window's cache, not counting its transient outputs.
func privateBytes(c *Cache) (bytes int64) {
	for i := range c.LiveBlocks() {
		if c.Guard(i) == nil {
			bytes += c.At(i).Size
		}
	}
	return bytes
}

// obtainable returns the most of a cache's memory that could come to serve a demand.
// The caller holds the cache's lock.
func obtainable(st *State, c *Cache, d Demand) (bytes int64) {
	sameStream := d.Cache != nil && c.Line() == d.Cache.Line()
	offLimits := func(f timeline.Fence) bool { return (!sameStream || f.Line != c.Line()) && f.Collective() }
	var pending, blocked int64
	c.EachPending(func(size int64, others timeline.Fences, own timeline.Fence) {
		if offLimits(own) || slices.ContainsFunc(others, offLimits) {
			blocked += size
		} else {
			pending += size
		}
	})
	for hole := range st.holesByAge(c) {
		if offLimits(c.After(hole)) {
			blocked += hole.Size
		} else {
			bytes += hole.Size
		}
	}
	_, held := c.Parked()
	free := c.Size() - max(0, c.Counts().Live+held+blocked-c.Spilled())
	switch {
	case pending > 0: // a pending block may merge with the free bytes beside it into a hole
		return free
	case c != d.Cache || c.Whole:
		return bytes
	case c.OwnsPagesOf != nil: // a stitched buffer can also start in one small free block of its own cache, and end in another
		return min(free, bytes+2*pages.MaxPageSize)
	}
	return min(free, bytes+2*pages.UnitSize)
}
