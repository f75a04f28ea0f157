package heap

import (
	"time"

	"github.com/gpumem/gpumem/internal/blame"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/snapshot"
)

// Spilled buffers are slow, so the user must be warned of them, and idle host pages tie up
// host memory. A program that fits again may never have another miss at which to check for
// either, so a timer checks for as long as there are host pages.

// reviewPeriod is longer than a training step, and than most pauses between long batches.
const reviewPeriod = 30 * time.Second

// spills is what the heap remembers of spilling.
type spills struct {
	caches []*Cache // those that may have host memory
	count  int64
	// recentPeak is the most host memory that was in use at a spill since the last review.
	recentPeak int64
	// reviews counts, for each spilled buffer, the reviews at which it has been live.
	reviews map[arena.Life]int
	timer   *time.Timer // nil unless a review is due
}

func (s *spills) stop() {
	if s.timer != nil {
		s.timer.Stop()
	}
	s.caches, s.reviews, s.timer = nil, nil, nil
}

// A spilledBuffer has the facts about a spilled buffer that a warning gives.
type spilledBuffer struct {
	size, onHost int64
	site         snapshot.SiteID
}

// noteSpill counts a spill, starts the timer and warns of the first spill. b may turn out to
// be wholly on the device, if room appeared at the last moment. It drops the heap's lock.
func (st *State) noteSpill(b Buffer, request arena.Request) {
	h, c, spilled := st.heap, b.cache, spilledBuffer{size: b.size, site: request.SpillSite}
	if spilled.site == 0 && !request.External { // a caller from C has no Go stack worth showing
		spilled.site = h.Sites.Here(false)
	}
	c.Exclusive(func() {
		if !c.IsLive(b.ref) { // another goroutine has freed it by its address
			return
		}
		if spilled.onHost = c.SpilledOf(b.Record()); spilled.onHost > 0 && spilled.site != 0 {
			c.SetSite(b.Record(), spilled.site)
		}
	})
	st.scheduleReview()
	if spilled.onHost == 0 {
		return
	}
	var inUse int64
	st.eachOnHost(func(c *Cache) { inUse += c.Spilled() })
	st.spills.count, st.spills.recentPeak = st.spills.count+1, max(st.spills.recentPeak, inUse)
	if !h.everSpilled.Swap(true) {
		st.warn(spilled, "gpumem: a buffer has spilled to the host, which is slow. Run code that relies on the "+
			"out-of-memory error, such as a batch-size finder, under gpumem.no_spill() or with spill off")
	}
}

func (st *State) warn(b spilledBuffer, message string, more ...any) {
	h, site := st.heap, "unknown"
	if b.site != 0 {
		site = h.Sites.Pick([]snapshot.SiteID{b.site})[0].String()
	}
	figures := []any{"device", int(h.Device.Ordinal), "size", blame.Mebibytes(b.size), "on_host", blame.Mebibytes(b.onHost), "site", site}
	st.inUserCode(func() { h.Device.Log.Warn(message, append(figures, more...)...) })
}

func (st *State) scheduleReview() {
	if st.spills.timer == nil && (len(st.spills.caches) > 0 || st.store.HostBytes().Current > 0) {
		st.spills.timer = time.AfterFunc(reviewPeriod, st.heap.ReviewSpills)
	}
}

// ReviewSpills is what the timer calls. It releases the idle host pages, unless a spill since
// the last review needed at least half of all the host pages. It warns of the buffers that are
// still on the host at their second review.
func (h *Heap) ReviewSpills() {
	_ = h.Exclusive(func(st *State) error { // a heap that has closed or failed needs no more reviews
		s := &st.spills
		if s.timer != nil {
			s.timer.Stop()
		}
		if st.store.HostBytes().Current > 2*s.recentPeak {
			st.sweepHost(nil)
			st.releaseIdleHost()
			// Do not wait for the whole device: that would block the program's launches, which a
			// collective may be waiting for. Record a context event, which blocks nothing, and let a
			// later review see it pass. If a capture prevents the event, that review tries again.
			for _, f := range st.workOnHost() {
				_ = f.Insist()
			}
		}
		s.timer, s.recentPeak = nil, 0
		largest, count := st.stayers()
		if st.scheduleReview(); count > 0 {
			st.warn(largest, "gpumem: a spilled buffer is still on the host, and slows every step that uses it. "+
				"Allocate it again, or sleep and wake, once the device has room", "such_buffers", count)
		}
		return nil
	})
}

// stayers counts the spilled buffers for which this is the second review, and returns the one
// with the most bytes on the host.
func (st *State) stayers() (largest spilledBuffer, count int) {
	reviews := map[arena.Life]int{}
	st.eachOnHost(func(c *Cache) {
		for i := range c.LiveBlocks() {
			life, onHost := c.LifeOf(i), c.SpilledOf(i)
			if onHost == 0 || c.Account.Suspended() {
				continue
			}
			if reviews[life] = st.spills.reviews[life] + 1; reviews[life] != 2 {
				continue
			}
			if count++; onHost > largest.onHost {
				largest = spilledBuffer{c.Buffer(i).size, onHost, snapshot.SiteID(c.At(i).Site)}
			}
		}
	})
	st.spills.reviews = reviews
	return largest, count
}
