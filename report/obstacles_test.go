package report

import (
	"testing"

	"github.com/gpumem/gpumem/snapshot"
)

// Only the last piece of each buffer shares a page with idle memory.
func TestStitchedObstacleHasItsWholeSize(t *testing.T) {
	const mib, stitched, home, tail = 1 << 20, 1 << 40, 1 << 30, 781 << 10
	piece := func(addr uint64, size int64, state snapshot.State) snapshot.Block {
		return snapshot.Block{Addr: addr, Size: size, Requested: size, Stitched: stitched, State: state}
	}
	for state, want := range map[snapshot.State]string{
		snapshot.Live:    "15.2MiB 0 stranded by live 550MiB at 0x10000000000",
		snapshot.Pending: "565MiB 0 pending on another stream: 550MiB at 0x10000000000",
	} {
		snap := &snapshot.Snapshot{Pools: []snapshot.Pool{{}}, Segments: []snapshot.Segment{
			{Addr: home, Size: 550*mib - tail, Reserved: 550*mib - tail, Kind: snapshot.Plain, Blocks: []snapshot.Block{piece(home, 550*mib-tail, state)}},
			{Addr: 2 * home, Size: 16 * mib, Reserved: 16 * mib, Blocks: []snapshot.Block{piece(2*home, tail, state), {Addr: 2*home + tail, Size: 16*mib - tail}}},
		}}
		wantText(t, render(t, Options{}.Text, snap), want)
	}
}
