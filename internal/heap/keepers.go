package heap

import (
	"slices"
	"sync"

	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// Launcher is a graph, as the heap sees it.
type Launcher interface {
	// Launches returns fences that follow all its launches so far. It takes only leaf locks.
	Launches() timeline.Fences
}

// keepers are the graphs that may use any buffer of one pool, even a buffer allocated after their
// capture. A buffer that is freed in the pool is reused only after the keepers' launches so far.
type keepers struct {
	mu     sync.Mutex // taken under an arena's lock
	graphs []Launcher
	closed timeline.Fences // follows the launches of the keepers that have closed
	// watching means that the pool's caches ask for the keepers' launches at each free. The
	// heap's lock guards it.
	watching bool
}

// AddKeeper says that a graph may use any buffer of a pool.
func (*State) AddKeeper(p *Pool, g Launcher) {
	k := &p.keepers
	k.watching = true
	p.EachCache(func(c *Cache) { c.SetReaders(p) })
	k.mu.Lock()
	defer k.mu.Unlock()
	k.graphs = append(k.graphs, g)
}

// RemoveKeeper says that a graph which may have used any of a pool's memory has closed, and that last
// follows all its launches. Every graph of a caller-ordered pool calls it for that pool.
func (*State) RemoveKeeper(p *Pool, g Launcher, last timeline.Fences) {
	k := &p.keepers
	k.mu.Lock()
	defer k.mu.Unlock()
	k.graphs = slices.DeleteFunc(k.graphs, func(other Launcher) bool { return other == g })
	k.closed.Merge(last)
}

// LaunchesOver returns fences that follow all launches so far of the graphs that may use a buffer.
func (st *State) LaunchesOver(b Buffer) timeline.Fences {
	fences := b.Pool().Launches()
	fences.Merge(st.heap.Captures.LaunchesOver(st, Block{b.cache, b.Record()}))
	return fences
}

// Launches returns fences that follow all launches so far of the pool's keepers, present and
// past. It implements [arena.Readers].
func (p *Pool) Launches() (fences timeline.Fences) {
	k := &p.keepers
	k.mu.Lock()
	defer k.mu.Unlock()
	fences.Merge(k.closed)
	for _, g := range k.graphs {
		fences.Merge(g.Launches())
	}
	return fences
}

// AllWork returns fences that follow the queued work that may touch the pool's memory. It leaves out
// the launches of live graphs that are not the pool's keepers. The caller holds the heap's lock.
func (p *Pool) AllWork() timeline.Fences {
	fences := p.Launches()
	fences.Merge(p.heap.peersWork())
	p.EachCache(func(c *Cache) {
		c.AllWork(&fences)
		fences.Merge(c.busyUntil)
	})
	return fences
}

// PeerWork returns fences that follow the uses of the heap's memory that other devices'
// streams have declared.
func (st *State) PeerWork() (work timeline.Fences) {
	for _, p := range st.pools {
		work.Merge(p.AllWork())
	}
	work.Sort()
	return slices.DeleteFunc(work, func(f timeline.Fence) bool { return f.Line.Device() == st.heap.Device })
}
