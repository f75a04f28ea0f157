package snapshot

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/pools"
)

// Pair is a pool's id as PyTorch writes it.
type Pair [2]uint64

func (p Pair) String() string { return fmt.Sprintf("%d,%d", p[0], p[1]) }

// Pair returns (0, ID), or the pair that the pool had in a PyTorch file.
func (p Pool) Pair() Pair {
	if p.Torch != nil {
		return *p.Torch
	}
	return Pair{0, uint64(p.ID)}
}

// UseCount returns the number of handles, captures and graphs that keep the
// pool open.
func (p Pool) UseCount() int { return p.Handles + p.Captures + p.Graphs }

// Closed reports whether the pool is known to remain only for its buffers.
func (p Pool) Closed() bool {
	return p.ID != pools.Default && p.Torch == nil && p.UseCount() == 0
}

// FindPool returns the description of a pool. If the snapshot has none, as for
// a pool that only History still names, the result has just its ID set.
func (s *Snapshot) FindPool(id pools.ID) (pool Pool, found bool) {
	i, found := slices.BinarySearchFunc(s.Pools, id, func(p Pool, id pools.ID) int { return cmp.Compare(p.ID, id) })
	if !found {
		return Pool{ID: id}, false
	}
	return s.Pools[i], true
}

// Only returns a snapshot of one pool's device memory, graphs, events and failure,
// which shares its blocks and sites with s. Events that name no pool are left out.
func (s *Snapshot) Only(id pools.ID) *Snapshot {
	only := &Snapshot{Time: s.Time, Source: s.Source, Device: s.Device, Sites: s.Sites, StackRate: s.StackRate}
	if f := s.LatestFailure(); f != nil && f.Pool == id {
		only.Failure = f
	}
	if pool, found := s.FindPool(id); found {
		only.Pools = []Pool{pool}
	}
	for seg := range s.Pool(id).Segments() {
		only.Segments = append(only.Segments, *seg)
	}
	only.Graphs = slices.DeleteFunc(slices.Clone(s.Graphs), func(g Graph) bool { return g.Pool != id })
	keep, steps := false, s.Steps
	for i, e := range s.History {
		switch e.Action {
		case Piece: // goes with the Alloc before it
		case Use, Reserve, Release, Trim, Sync, Wait, Done:
			keep = false
		default:
			keep = e.Pool == id
		}
		if keep {
			only.History = append(only.History, e)
		}
		if len(steps) > 0 && steps[0] == i+1 {
			if steps = steps[1:]; len(only.History) > 0 {
				only.Steps = append(only.Steps, len(only.History))
			}
		}
	}
	only.Steps = slices.Compact(only.Steps)
	return only
}
