package heap_test

import (
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
)

const mib = testalloc.MiB

func TestBusyCacheKeepsItsSlackUntilItFallsQuiet(t *testing.T) {
	f := testalloc.OpenParts(t, sim.Config{}, alloc.Config{})
	s := f.Lease()
	live := f.Alloc(s, 64*mib)
	f.Churn(s, 8*mib)
	owned := func(sweeps int) (bytes int64) {
		f.Heap.Inspect(func(st *heap.State) {
			for range sweeps {
				st.Sweep()
			}
			bytes = st.Caches()[0].Size()
		})
		return bytes
	}
	testalloc.Equal(t, "owned just after a free", owned(1), 72*mib)
	testalloc.Equal(t, "owned after many sweeps with no call", owned(16), 64*mib)
	f.Free(live)
}

func TestStreamTakesItsOtherPoolsMemoryWithNoWait(t *testing.T) {
	f := testalloc.OpenParts(t, sim.Config{Lazy: true}, alloc.Config{})
	pool, err := f.NewPool("other")
	f.Must(err)
	s := f.Lease()
	f.Churn(s, 64*mib)
	b, err := pool.Alloc(s, 64*mib)
	f.Must(err)
	f.Fill(s, b, 1)
	f.Free(b)
	testalloc.Equal(t, "reserved", f.Stats().Reserved, 64*mib)
	testalloc.Equal(t, "waits", f.Sim.Calls("StreamWaitEvent")+f.Sim.Calls("EventSynchronize"), 0)
}
