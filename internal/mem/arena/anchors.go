package arena

import "go.uber.org/atomic"

// anchors counts the graphs of which we cannot learn what they use. It is changed under [Shared]'s lock.
type anchors struct {
	live     atomic.Int32
	ever     atomic.Uint64
	youngest atomic.Uint64 // the Serial of the last arena that one could use
}

// Anchor adds delta to the live graphs that may use any buffer so far.
func (s *Shared) Anchor(delta int32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if delta > 0 {
		s.anchors.youngest.Store(s.made.Load())
		s.anchors.ever.Inc()
	}
	s.anchors.live.Add(delta)
}

// Anchored reports whether such a graph may use the arena's freed memory, with the program's consent.
func (a *Arena) Anchored() bool {
	return a.shared.anchors.live.Load() > 0 && a.Serial <= a.shared.anchors.youngest.Load() && a.Line().Undeclared
}
