package heap

import (
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// Sparse is the backing of an elastic buffer, whose traits have a Sparse range. Sweeps
// call its Release even with no spans, so that it can unmap what was given back.
type Sparse interface {
	Backing
	// EachLeaving calls f for the memory that was given back and is still mapped, with the
	// work that must finish before it is unmapped.
	EachLeaving(f func(bytes int64, work timeline.Fences))
	// Close gives up all memory and addresses. All work must have finished.
	Close()
}

// AllocSparse returns an elastic buffer of size bytes. The buffer has a cache to itself, which
// is removed after the buffer is freed.
func (st *State) AllocSparse(s Stream, p *Pool, backing Sparse, size int64) (b Buffer, err error) {
	c := st.addCache(p, Elastic, backing, s.state.Line)
	c.Exclusive(func() { b, err = st.place(c, arena.Request{N: size, Missed: true, Thorough: true}, Effort{}) })
	st.Retire(c, nil)
	if err == nil {
		s.state.scopes.Add(s.lease, b)
	}
	return b, err
}

// Source returns where the cache's memory comes from.
func (c *Cache) Source() Backing { return c.backing }

// keptForWork returns the part of a budget's working set that ordinary buffers and graphs do not hold yet.
func (st *State) keptForWork() int64 { return max(0, st.workingSet-st.workBytes()) }

func (st *State) workBytes() int64 { return st.eagerPools.Bytes() + st.graphPools.Bytes() }
