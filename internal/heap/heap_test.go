package heap_test

import (
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
)

func TestSweepsTakeFinishedMemoryOnly(t *testing.T) {
	f := testalloc.OpenParts(t, sim.Config{Lazy: true}, alloc.Config{})
	s := f.Lease()
	for range 3 {
		f.Churn(s, 32*mib)
	}
	owned := func() (bytes int64) {
		f.Heap.Inspect(func(st *heap.State) {
			st.SweepAll()
			bytes = st.Caches()[0].Size()
		})
		return bytes
	}
	testalloc.Equal(t, "owned under a kernel", owned(), 32*mib)
	f.Sync(s)
	testalloc.Equal(t, "owned after it", owned(), 0)
}

func TestOtherCallersGoOnDuringAWait(t *testing.T) {
	f := testalloc.OpenParts(t, sim.Config{}, alloc.Config{})
	f.Must(f.Heap.Exclusive(func(st *heap.State) error {
		st.Unlocked(func() { f.Churn(f.Lease(), mib) })
		return nil
	}))
	testalloc.Equal(t, "misses", f.Stats().Misses, 1)
}
