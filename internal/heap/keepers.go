package heap

import (
	"slices"
	"sync"

	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// Launcher is a graph.
type Launcher interface {
	// Launches returns fences after its launches so far. It takes only leaf locks.
	Launches() timeline.Fences
}

// Keepers are the graphs that may reach any buffer of one pool, also one that is younger
// than they are. A buffer that is freed there is reused only after their launches so far.
type Keepers struct {
	mu     sync.Mutex // taken under an arena's
	graphs []Launcher
	closed timeline.Fences // after the launches of those that have gone
}

// KeepersOf returns the keepers of a pool.
func KeepersOf(_ *State, p *Pool) *Keepers {
	if p.Readers == nil {
		p.Readers = new(Keepers)
		p.EachCache(func(c *Cache) { c.SetReaders(p.Readers) })
	}
	return p.Readers.(*Keepers)
}

// Add adds a graph.
func (k *Keepers) Add(g Launcher) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.graphs = append(k.graphs, g)
}

// Remove takes out a graph whose launches are all before last.
func (k *Keepers) Remove(g Launcher, last timeline.Fences) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.graphs = slices.DeleteFunc(k.graphs, func(other Launcher) bool { return other == g })
	k.closed.Merge(last)
}

// Work implements [arena.Readers].
func (k *Keepers) Work() (fences timeline.Fences) {
	k.mu.Lock()
	defer k.mu.Unlock()
	fences.Merge(k.closed)
	for _, g := range k.graphs {
		fences.Merge(g.Launches())
	}
	return fences
}
