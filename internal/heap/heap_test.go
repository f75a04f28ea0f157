package heap_test

import (
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/segments"
)

const mib = testalloc.MiB

// counting is a backing of the test's own, over the usual one.
type counting struct {
	heap.Backing
	placed, released int64
}

func (b *counting) Place(st *heap.State, c *heap.Cache, request arena.Request, effort heap.Effort) (arena.Ref, error) {
	b.placed += request.N
	return b.Backing.Place(st, c, request, effort)
}

func (b *counting) Release(st *heap.State, c *heap.Cache, spans []segments.Span) {
	for _, span := range spans {
		b.released += span.Size
	}
	b.Backing.Release(st, c, spans)
}

func TestBackingSeesMissesAndFinishedMemoryOnly(t *testing.T) {
	f := testalloc.OpenParts(t, sim.Config{Lazy: true}, alloc.Config{})
	pool, err := f.NewPool("counted")
	f.Must(err)
	backing, s := &counting{Backing: heap.Mapped()}, f.Lease()
	(*heap.Handle)(pool).Pool().Backing = backing
	for range 3 {
		b, err := pool.Alloc(s, 32*mib)
		f.Must(err)
		f.Fill(s, b, 1)
		f.Free(b)
	}
	testalloc.Equal(t, "placed", backing.placed, 32*mib)
	f.Heap.Inspect((*heap.State).SweepAll)
	testalloc.Equal(t, "released under a kernel", backing.released, 0)
	f.Sync(s)
	f.Heap.Inspect((*heap.State).SweepAll)
	testalloc.Equal(t, "released after it", backing.released, 32*mib)
}

func TestOtherCallersGoOnDuringAWait(t *testing.T) {
	f := testalloc.OpenParts(t, sim.Config{}, alloc.Config{})
	var misses int64
	f.Must(f.Heap.Exclusive(func(st *heap.State) error {
		st.Unlocked(func() { f.Churn(f.Lease(), mib) })
		misses = st.Misses
		return nil
	}))
	testalloc.Equal(t, "misses", misses, 1)
}
