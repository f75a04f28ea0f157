package timeline

import (
	"slices"
)

// A clock is fences of other streams that a point in one stream is known to follow,
// because of the waits that it made or that those streams had made before. It lets
// memory pass between streams that the program has ordered already, with no new wait.
// A clock never changes once it is made, so marks can share it.
type clock []Fence

// maxClock bounds a clock, or thousands of streams would make each wait slow. To forget
// a fence is safe: memory then waits for its work to finish.
const maxClock = 32

func (c clock) covers(f Fence) bool {
	return slices.ContainsFunc(c, func(known Fence) bool { return known.Line == f.Line && known.Epoch >= f.Epoch })
}

// with returns c with more fences, but none that self follows anyway.
func (c clock) with(self *Timeline, more ...Fence) clock {
	joined := append(make(Fences, 0, len(c)+len(more)), c...)
	for _, f := range more {
		if f.Line != self || self.IsWhole() {
			joined.Add(f)
		}
	}
	return clock(joined[max(0, len(joined)-maxClock):])
}

func (t *Timeline) clock() clock {
	t.waits.mu.Lock()
	defer t.waits.mu.Unlock()
	return t.waits.clock
}

// learn notes that a wait for a mark of another line has just been queued.
func (t *Timeline) learn(line *Timeline, m mark) {
	if t.lane != nil { // the graph's own edges say what a lane follows
		return
	}
	t.waits.mu.Lock()
	defer t.waits.mu.Unlock()
	t.waits.clock = t.waits.clock.with(t, append(slices.Clip(m.clock), Fence{line, m.epoch})...)
}

// forgetWaits keeps a stream that is gone from keeping alive, in turn, those that it waited for.
func (t *Timeline) forgetWaits() {
	t.waits.mu.Lock()
	defer t.waits.mu.Unlock()
	t.waits.clock = nil
}

// Followed returns the latest fence of each stream that t is known to have waited for.
// The caller must not change it.
func (t *Timeline) Followed() []Fence { return t.clock() }

// implies reports whether later's next work follows the fence by its very nature. The whole
// device's does not follow its own earlier work, which may be on other streams.
func (f Fence) implies(later *Timeline) bool {
	return f.Passed() || f.Line == later && !later.IsWhole()
}

// Precedes reports whether whatever is queued on later from now on is known to
// follow the fence, with no need for a new wait.
func (f Fence) Precedes(later *Timeline) bool {
	switch {
	case f.implies(later):
		return true
	case later == nil:
		return false
	case f.Line.IsLane() && later.IsLane():
		return f.precedesInGraph(later)
	}
	return later.clock().covers(f)
}

// Join is Precedes for a fence that was sealed after the event that later waited for. If
// we saw no work on the fence's stream between the two, it makes later wait for the fence
// as well. That costs nothing unless the stream's handle was used behind our back.
func (f Fence) Join(later *Timeline) bool {
	known := later.clock()
	if later.IsWhole() || !slices.ContainsFunc(known, func(other Fence) bool { return other.Line == f.Line }) {
		return false
	}
	m, err := f.mark()
	return err == nil && m.event != 0 && known.covers(Fence{f.Line, m.work}) && f.OrderIfRunning(later) == nil
}
