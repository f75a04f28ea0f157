package alloc_test

import (
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
)

// Each request is one page longer than the last, so each needs a stitched mapping
// of its own, and together they pass the bound of 512 GiB in kept mappings.
func TestMappingsInUseOutlastTheBound(t *testing.T) {
	const page, longest = 16 * MiB, 256
	f := openSim(t, sim.Config{Memory: 32 * GiB}, alloc.Config{})
	s := f.Lease()
	kept := f.scatter(s, longest+4, page)
	live := f.Alloc(s, 2*page) // it has the oldest mapping
	f.Fill(s, live, uint32(len(kept)))

	resume := f.Hold(s)
	noHostWait(t, resume, func() {
		for pages := int64(2); pages <= longest; pages++ {
			f.churn(s, pages*page)
		}
	})
	equal(t, "unmappings while the stream was held", f.sim.Calls("MemUnmap"), 0)
	resume()
	f.Sync(s)

	f.churn(s, (longest+8)*page)
	equal(t, "finished mappings made way for a new one", f.sim.Calls("MemUnmap") > 0, true)
	f.checkAndFree(s, append(kept, live)...)
}
