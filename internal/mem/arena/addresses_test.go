package arena

import (
	"math/rand/v2"
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/mem/blocks"
)

func TestAddressesAgreeWithAMap(t *testing.T) {
	const most = 20_000
	random := rand.New(rand.NewPCG(1, 0))
	records := make([]blocks.Block, most+1)
	for i := range records {
		records[i].Addr = cuda.DevicePtr(1<<40 + i*blocks.Granule)
	}
	var table addresses
	table.grow()
	present := map[cuda.DevicePtr]blocks.Index{}
	for step := range 10 * most {
		i := blocks.Index(1 + random.IntN(most))
		p := records[i].Addr
		if got := table.find(p, records); got != present[p] {
			t.Fatalf("step %d: found block %d at %#x, want %d", step, got, p, present[p])
		}
		if present[p] == blocks.None {
			table.add(p, i)
			present[p] = i
		} else {
			table.remove(p, i)
			delete(present, p)
		}
	}
}
