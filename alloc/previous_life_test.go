package alloc_test

import (
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

// Small and large buffers come from separate units. A unit that passes from one
// kind to the other still has its last buffer's work queued on it.
func TestUnitKeepsItsPastWhenItChangesSizeClass(t *testing.T) {
	for name, c := range map[string]struct{ freed, wanted int64 }{
		"large-to-small": {16 * MiB, KiB},
		"small-to-large": {KiB, 16 * MiB},
	} {
		t.Run(name, func(t *testing.T) {
			f := openSim(t, sim.Config{}, alloc.Config{Limit: 16 * MiB})
			s, other := f.Lease(), f.Lease()
			resume := f.Hold(s)
			old := f.Alloc(s, c.freed)
			was := f.On(s, old)
			f.Fill(s, old, 0xdead)
			f.Free(old)

			b := f.Alloc(s, c.wanted)
			equal(t, "the memory was reused", overlap(was, c.freed, f.On(s, b), c.wanted), true)
			f.Fill(other, b, 0)
			resume()
			f.Sync(s)
			f.checkAndFree(other, b)
		})
	}
}

// A stream that the allocator does not know stands for the importing process, which
// nothing on the device can order after the block's previous buffer.
func TestExportWaitsForThePreviousBuffer(t *testing.T) {
	f := openSim(t, sim.Config{Lazy: true}, alloc.Config{})
	s, pool := f.Lease(), f.pool("shared", alloc.PlainSegments())
	importer, destroy := f.foreignStream()
	defer destroy()
	old := f.allocIn(pool, s, MiB)
	was := f.On(s, old)
	f.Fill(s, old, 0xdead)
	f.Free(old)

	b := f.allocIn(pool, s, MiB)
	equal(t, "the reused address", f.On(s, b), was)
	f.Must(errOf(b.Export()))
	f.inContext(func(cuda.Driver) error { return f.Device.Fill(importer, was, MiB, 0) })
	f.inContext(func(d cuda.Driver) error { return d.StreamSynchronize(importer) })
	f.checkAndFree(s, b)
}
