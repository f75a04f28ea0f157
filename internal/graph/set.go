// Package graph captures CUDA graphs, keeps alive the memory that they use, and
// orders their launches.
//
// A graph starts as a Capture and becomes a Graph or a Foreign. Each type has only the methods
// that are legal at that stage:
//
//	Run      → [Capture] → [Graph]     we capture it, and launch it
//	Announce → [Capture] → [Foreign]   other code does both
//
// The footprint passes from one stage to the next. It is the graph's own memory, and the
// graph's holds on other buffers. The graph's own memory lies in a window: a range of
// addresses, for that graph alone, over pages that the pool's graphs share. A [Set] has all
// the footprints of one allocator, and the heap reaches them through it.
package graph

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/graph/nodes"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/pinned"
	"github.com/gpumem/gpumem/internal/stream/lease"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// Set is one allocator's captures and graphs.
type Set struct {
	heap *heap.Heap
	host *pinned.Cache
	// registration says whether NCCL may hold on to a captured buffer's pages.
	registration nodes.Registration

	// These are guarded by the heap's lock.
	all    map[snapshot.GraphID]*footprint // until their memory is gone
	byPool map[pools.ID][]*footprint       // the same, in order
	lastID snapshot.GraphID

	// mu guards the fields below, open captures, and the holds of every footprint. Cache hits take it
	// while a capture is open, so it comes after the arenas' locks in the lock order. Its holder must
	// never wait for an arena, which stays locked while a miss calls the driver.
	mu     sync.Mutex
	open   []*Capture              // replaced and never changed, so a copy needs no lock
	joined map[*lease.Stream]*part // the streams known to be in one of our captures
}

// sets has the Set of every open allocator as a key, since a graph can use the buffers of peer devices.
var sets sync.Map

// NewSet returns an empty set, and installs it as the heap's [heap.Captures].
func NewSet(h *heap.Heap, host *pinned.Cache) *Set {
	s := &Set{
		heap: h, host: host, registration: nodes.NCCLRegistration(),
		all: map[snapshot.GraphID]*footprint{}, byPool: map[pools.ID][]*footprint{},
		joined: map[*lease.Stream]*part{},
	}
	h.Captures = s
	sets.Store(s, nil)
	return s
}

func (s *Set) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

// announced reports whether other code has said that it will capture a stream. The caller holds the set's lock.
func (s *Set) announced(stream *lease.Stream) bool {
	return slices.ContainsFunc(s.open, func(c *Capture) bool { return c.foreign() && c.origin == stream })
}

// add numbers a new footprint, and names it after its pool. The caller holds the heap's lock.
func (s *Set) add(f *footprint, first stage) {
	s.lastID++
	f.id, f.stage = s.lastID, first
	f.name.Store(f.pool.Name)
	s.all[f.id], s.byPool[f.pool.ID()] = f, append(s.byPool[f.pool.ID()], f)
}

// forget drops a footprint whose memory is gone. The caller holds the heap's lock.
func (s *Set) forget(f *footprint) {
	delete(s.all, f.id)
	s.byPool[f.pool.ID()] = slices.DeleteFunc(s.byPool[f.pool.ID()], func(other *footprint) bool { return other == f })
	if len(s.byPool[f.pool.ID()]) == 0 {
		delete(s.byPool, f.pool.ID())
	}
}

// of returns a copy of the list of a pool's footprints, oldest first. The caller holds the heap's lock.
func (s *Set) of(p *heap.Pool) []*footprint { return slices.Clone(s.byPool[p.ID()]) }

// unclosed returns the footprints that are not closed and for which accept is true. It calls
// accept under the set's lock. The caller holds the heap's lock.
func (s *Set) unclosed(accept func(*footprint) bool) (picked []*footprint) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, f := range s.all {
		if f.stage != nil && accept(f) {
			picked = append(picked, f)
		}
	}
	return picked
}

// WorkOn implements sleep.Graphs.
func (s *Set) WorkOn(_ *heap.State, p *heap.Pool) (fences timeline.Fences, err error) {
	for _, f := range s.unclosed(func(f *footprint) bool { return slices.Contains(f.needs, p) }) {
		if f.stage.busy() { // the driver checks a capture's memory at its end
			return nil, fmt.Errorf("%w: a graph that uses the pool is being captured or launched", fault.ErrBusy)
		}
		fences.Merge(f.stage.Launches())
	}
	return fences, nil
}

// Registered implements sleep.Graphs.
func (s *Set) Registered(*heap.State) (all []*heap.Pool) {
	s.unclosed(func(f *footprint) bool {
		if f.nccl != "" {
			all = append(all, f.needs...)
		}
		return false
	})
	return all
}

// LaunchesOver implements [heap.Captures].
func (s *Set) LaunchesOver(_ *heap.State, b heap.Block) (fences timeline.Fences) {
	for _, f := range s.unclosed(func(f *footprint) bool { return f.ledger.firm[b] }) {
		fences.Merge(f.stage.Launches())
	}
	return fences
}

// Windows implements sleep.Graphs.
func (s *Set) Windows(_ *heap.State, p *heap.Pool) (ranges []*pages.Range) {
	for _, f := range s.of(p) {
		if f.window != nil {
			ranges = append(ranges, f.window.Range)
		}
	}
	return ranges
}

// Describe lists the graphs that are open or still have memory, in order.
func (s *Set) Describe(*heap.State) []heap.GraphInfo {
	return s.describe(slices.SortedFunc(maps.Values(s.all), func(a, b *footprint) int { return cmp.Compare(a.id, b.id) }))
}

// DescribePools is Describe for some pools, in time proportional to them.
func (s *Set) DescribePools(_ *heap.State, ids []pools.ID) (all []heap.GraphInfo) {
	for _, id := range slices.Compact(slices.Sorted(slices.Values(ids))) {
		all = append(all, s.describe(s.byPool[id])...)
	}
	return all
}

func (s *Set) describe(footprints []*footprint) (all []heap.GraphInfo) {
	for _, f := range footprints {
		d := heap.GraphInfo{Closed: f.stage == nil || f.role == heap.Lent, Graph: snapshot.Graph{
			ID: f.id, Pool: f.pool.ID(), Name: f.name.Load(), Began: f.began, Origin: f.caller,
		}}
		s.locked(func() { d.Holds = len(f.ledger.held) })
		if f.stage != nil {
			f.stage.describe(&d.Graph)
		}
		if w := f.window; w != nil {
			d.Range, d.Window = w.Range, uint64(w.Range.Base())
			d.Shared, d.Private = w.Bytes()
		}
		all = append(all, d)
	}
	return all
}

// CheckIdle implements [heap.Captures].
func (s *Set) CheckIdle(*heap.State) error {
	for _, f := range s.all {
		if f.stage != nil && f.stage.busy() {
			return fmt.Errorf("%w: graph %q is being captured or launched", fault.ErrBusy, f.name.Load())
		}
	}
	return nil
}

// Empty closes every window, and forgets every graph. All work must have finished. It
// returns the calls that destroy the graphs in the driver.
func (s *Set) Empty(*heap.State) (destroy []func() error) {
	for _, f := range s.all {
		f.letGo(nil) // a peer's buffers outlive us
		destroy = append(destroy, f.detachExecs()...)
		if f.window != nil {
			f.window.Close()
		}
	}
	sets.Delete(s)
	clear(s.all)
	clear(s.byPool)
	return destroy
}
