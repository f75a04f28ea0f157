package heap_test

import (
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
)

func TestStaleHintFreesNothingElse(t *testing.T) {
	const size = 32 * testalloc.MiB
	f := testalloc.OpenParts(t, sim.Config{}, alloc.Config{})
	finder, first, second := f.Heap, f.Lease(), f.Lease()
	p := f.On(first, f.Alloc(first, size))
	f.Must(finder.FreeAddress(p))
	testalloc.WantError(t, "a second free", finder.FreeAddress(p), alloc.ErrUnknownAddress)

	moved := f.Alloc(second, size)
	testalloc.Equal(t, "the address on the second stream", f.On(second, moved), p)
	found, err := finder.Lookup(p.Add(size - 1))
	f.Must(err)
	testalloc.Equal(t, "the buffer around its last byte", alloc.Buffer(found), moved)
	testalloc.WantError(t, "a free from inside it", finder.FreeAddress(p+256), alloc.ErrUnknownAddress)
	f.Must(finder.FreeAddress(p))
	testalloc.Equal(t, "live", f.Stats().Live, 0)
}
