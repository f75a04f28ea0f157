package timeline

import (
	"slices"
)

// A clock is a vector clock: the fences of other streams that some point in one stream is known to
// follow. The stream waited for each fence, either directly or through another stream. Memory can
// therefore pass without a new wait between streams that the program has already ordered. A clock
// is immutable, so marks can share it.
type clock []Fence

// maxClock bounds the length of a clock, or thousands of streams would make each wait slow.
// Forgetting a fence is safe: the memory is then reused only once its work has finished.
const maxClock = 32

func (c clock) covers(f Fence) bool {
	return slices.ContainsFunc(c, func(known Fence) bool { return known.Line == f.Line && known.Epoch >= f.Epoch })
}

// with returns a copy of c with more fences. It leaves out the fences of self's own stream, which
// self follows anyway.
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

// learn updates t's clock after t has queued a wait for a mark of another timeline.
func (t *Timeline) learn(line *Timeline, m mark) {
	if t.lane != nil { // the graph's own edges say what a lane follows
		return
	}
	t.waits.mu.Lock()
	defer t.waits.mu.Unlock()
	t.waits.clock = t.waits.clock.with(t, append(slices.Clip(m.clock), Fence{line, m.epoch})...)
}

// forgetWaits empties the clock of a stream that is going away. Otherwise its timeline would keep a
// chain of other retired timelines from being garbage collected.
func (t *Timeline) forgetWaits() {
	t.waits.mu.Lock()
	defer t.waits.mu.Unlock()
	t.waits.clock = nil
}

// Followed returns the latest fence of each stream that t is known to have waited for.
// The caller must not change it.
func (t *Timeline) Followed() []Fence { return t.clock() }

// implies reports whether later's next work follows the fence without any wait, because the fence
// has passed or is on the same stream. The whole device's timeline is the exception: its new work
// does not follow its earlier work, which may be on other streams.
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

// Join handles a fence that Precedes only just misses: later has waited for an earlier event on the
// fence's stream, and we saw that stream get no work between the event and the fence. Join then
// makes later wait for the fence too, and reports whether it did. The extra wait costs nothing,
// unless someone gave the stream work that we did not see.
func (f Fence) Join(later *Timeline) bool {
	known := later.clock()
	if later.IsWhole() || !slices.ContainsFunc(known, func(other Fence) bool { return other.Line == f.Line }) {
		return false
	}
	m, err := f.mark()
	return err == nil && m.event != 0 && known.covers(Fence{f.Line, m.work}) && f.OrderIfRunning(later) == nil
}
