package heap_test

import (
	"context"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
)

const mib = testalloc.MiB

// relieve runs a demand that never fits, and returns how often the hook was called.
func relieve(f testalloc.Parts, size int64, tried func(), hook func()) (hooks int, err error) {
	err = f.Heap.Exclusive(func(st *heap.State) error {
		d := heap.Demand{Size: size, Pool: st.Default, Context: context.Background(), Try: func(bool) error {
			tried()
			return pages.DeviceFull
		}}
		return pressure.Relieve(st, d, func(int64) {
			hooks++
			hook()
		})
	})
	return hooks, err
}

func TestHookIsCalledForAsLongAsItFreesSomething(t *testing.T) {
	f := testalloc.OpenParts(t, sim.Config{Memory: 256 * mib}, alloc.Config{})
	s := f.Lease()
	buffers := []alloc.Buffer{f.Alloc(s, mib), f.Alloc(s, mib)}
	hooks, err := relieve(f, 512*mib, func() {}, func() {
		if len(buffers) > 0 {
			f.Free(buffers[0])
			buffers = buffers[1:]
		}
	})
	testalloc.WantError(t, "the demand", err, pages.DeviceFull)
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
	_, err := relieve(f, 64*mib, func() {
		if len(buffers) > 0 {
			f.Fill(s, buffers[0], 1)
			f.Free(buffers[0])
			buffers = buffers[1:]
		}
	}, func() {})
	testalloc.WantError(t, "the demand", err, pages.DeviceFull)
	if waits := f.Sim.Calls("EventSynchronize"); waits == 0 || len(buffers) == 0 {
		t.Errorf("it waited %d times, and outlasted all but %d of the frees", waits, len(buffers))
	}
	f.Free(buffers...)
}
