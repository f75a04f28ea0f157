package pinned_test

import (
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
)

func TestRegionsServeOnlyBuffersOfLikeSize(t *testing.T) {
	const mib = testalloc.MiB
	for name, c := range map[string]struct {
		freed, asked, reserved int64
	}{
		"small ones share a region": {mib / 8, mib, 2 * mib},
		"a little smaller":          {16 * mib, 10 * mib, 16 * mib},
		"half the size":             {16 * mib, 8 * mib, 24 * mib},
		"larger":                    {10 * mib, 16 * mib, 26 * mib},
	} {
		t.Run(name, func(t *testing.T) {
			f := testalloc.OpenParts(t, sim.Config{}, alloc.Config{})
			host := f.Core.Host()
			for _, size := range []int64{c.freed, c.asked} {
				b, err := host.Alloc(size)
				f.Must(err)
				testalloc.Equal(t, "bytes", int64(len(b.Bytes())), size)
				f.Must(b.Memory().Free())
			}
			reserved, live := host.Bytes()
			testalloc.Equal(t, "reserved and live", [2]int64{reserved, live}, [2]int64{c.reserved, 0})
			released, err := host.Trim(0)
			f.Must(err)
			testalloc.Equal(t, "released", released, c.reserved)
		})
	}
}
