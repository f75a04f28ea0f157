package heap_test

import (
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
)

// neverFits runs a demand that always fails.
func neverFits(f testalloc.Parts, size int64, tried func()) error {
	return f.Heap.Exclusive(func(st *heap.State) error {
		return st.Satisfy(heap.Demand{Size: size, Pool: f.Heap.DefaultPool()}, func(bool) error {
			tried()
			return pages.DeviceFull
		})
	})
}

func TestHookIsCalledForAsLongAsItFreesSomething(t *testing.T) {
	var buffers []alloc.Buffer
	hooks := 0
	f := testalloc.OpenParts(t, sim.Config{Memory: 256 * mib}, alloc.Config{OnOutOfMemory: func(int64) {
		if hooks++; len(buffers) > 0 {
			_, buffers = buffers[0].Free(), buffers[1:]
		}
	}})
	s := f.Lease()
	buffers = []alloc.Buffer{f.Alloc(s, mib), f.Alloc(s, mib)}
	testalloc.WantError(t, "the demand", neverFits(f, 512*mib, func() {}), alloc.ErrOutOfMemory)
	testalloc.Equal(t, "calls of the hook", hooks, 3)
}

// The demand seems to fit, and another stream always has more freed memory on its way.
func TestWaitsEndThoughStreamsKeepFreeing(t *testing.T) {
	f := testalloc.OpenParts(t, sim.Config{Memory: 1024 * mib, Lazy: true}, alloc.Config{})
	s := f.Lease()
	var buffers []alloc.Buffer
	for range 200 {
		buffers = append(buffers, f.Alloc(s, 4*mib))
	}
	err := neverFits(f, 64*mib, func() {
		if len(buffers) > 0 {
			f.Fill(s, buffers[0], 1)
			f.Free(buffers[0])
			buffers = buffers[1:]
		}
	})
	testalloc.WantError(t, "the demand", err, alloc.ErrOutOfMemory)
	if waits := f.Sim.Calls("EventSynchronize"); waits == 0 || len(buffers) == 0 {
		t.Errorf("it waited %d times, and outlasted all but %d of the frees", waits, len(buffers))
	}
	f.Free(buffers...)
}
