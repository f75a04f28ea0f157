package heap_test

import (
	"errors"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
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

// A caller-ordered pool's cache becomes a donor on a capture's lane, and is back on its stream when it stops being one.
func TestDonorThatChangedItsLineIsForgotten(t *testing.T) {
	f := testalloc.OpenParts(t, sim.Config{}, alloc.Config{})
	s := f.Lease()
	for range 10 {
		pool, err := capture.NewPool(f.Allocator, "ordered", capture.CallerOrdered())
		f.Must(err)
		foreign, err := capture.Announce(s, pool)
		f.Must(err)
		var graph cuda.Graph
		f.Must(s.Do(func(raw cuda.Stream) (err error) {
			f.Must(f.Sim.StreamBeginCapture(raw, cuda.CaptureRelaxed))
			f.Churn(s, 2*mib)
			f.Churn(s, 8*mib) // a miss after a free
			graph, err = f.Sim.StreamEndCapture(raw)
			return err
		}))
		f.Must(foreign.End(graph))
		f.Must(errors.Join(f.Do(func() error { return f.Sim.GraphDestroy(graph) }), foreign.Close(), pool.Close()))
	}
	f.Sync(s)
	f.Heap.Inspect(func(st *heap.State) {
		st.SweepAll()
		testalloc.Equal(t, "families", st.Families(), 0)
	})
}
