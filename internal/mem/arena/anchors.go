package arena

import "go.uber.org/atomic"

// anchors counts the graphs whose nodes we cannot read, because their captures were never announced
// to us. Such a graph may use any buffer, even a freed one, so it anchors freed memory to the arena
// that has it. The fields change under [Shared]'s lock.
type anchors struct {
	// live counts the graphs that exist now, and ever counts all that have existed.
	live     atomic.Int32
	ever     atomic.Uint64
	youngest atomic.Uint64 // the Serial of the newest arena that such a graph may use
}

// Anchor adds delta to the number of live graphs that may use any buffer allocated so far.
func (s *Shared) Anchor(delta int32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if delta > 0 {
		s.anchors.youngest.Store(s.made.Load())
		s.anchors.ever.Inc()
	}
	s.anchors.live.Add(delta)
}

// Anchored reports whether a graph that [Shared.Anchor] counts may use the arena's freed memory.
// That applies only on a stream with undeclared uses, where the program need not tell us of a use.
func (a *Arena) Anchored() bool {
	return a.shared.anchors.live.Load() > 0 && a.Serial <= a.shared.anchors.youngest.Load() && a.Line().Undeclared
}
