package heap_test

import (
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
)

func TestReserveLimitAndTrim(t *testing.T) {
	for name, plain := range map[string]bool{"pages": false, "plain segments": true} {
		t.Run(name, func(t *testing.T) {
			f := testalloc.OpenParts(t, sim.Config{}, alloc.Config{Limit: 256 * mib, NoVirtualMemory: plain})
			want := func(when string, reserved, available int64) {
				got, err := f.Heap.Available()
				f.Must(err)
				testalloc.Equal(t, "reserved and available "+when, [2]int64{f.Stats().Reserved, got}, [2]int64{reserved, available})
			}
			f.Must(f.Heap.Reserve(128 * mib))
			want("after Reserve", 128*mib, 256*mib)
			testalloc.WantError(t, "reserving past the limit", f.Heap.Reserve(512*mib), alloc.ErrOutOfMemory)
			f.Must(f.Heap.SetLimit(64 * mib))
			want("under a lower limit", 64*mib, 64*mib)
			released, err := f.Heap.Trim(0)
			f.Must(err)
			testalloc.Equal(t, "released", released, 64*mib)
			want("after Trim", 0, 64*mib)
			testalloc.WantError(t, "a negative limit", f.Heap.SetLimit(-1), alloc.ErrInvalid)
		})
	}
}
