package graph

import (
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// LaunchesOver implements elastic.Graphs.
func (s *Set) LaunchesOver(_ *heap.State, b Block) (fences timeline.Fences) {
	for _, f := range s.all {
		var held bool
		s.locked(func() { held = f.ledger.Holds(b) })
		if held && f.stage != nil {
			fences.Merge(f.stage.Launches())
		}
	}
	return fences
}
