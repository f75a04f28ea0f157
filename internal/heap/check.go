package heap

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/snapshot"
)

// Check compares the allocator's counters with a snapshot of the same instant, for tests.
func (st *State) Check(snap *snapshot.Snapshot) error {
	stats := st.Stats()
	errs := []error{snap.Validate()}
	same := func(what string, blocks, counter int64) {
		if blocks != counter {
			errs = append(errs, fmt.Errorf("%s: the segments hold %d bytes, the counter says %d", what, blocks, counter))
		}
	}
	same("reserved", snap.All().Reserved(), stats.Reserved)
	live, byPool := map[uint64]int64{}, snap.All().ByPool()
	var mapped, onHost, spilled int64
	for _, seg := range snap.Segments {
		if (seg.Kind == snapshot.Mapped || seg.Kind == snapshot.Spilled) && seg.Stream != snapshot.NoStream {
			mapped += seg.Size
		}
		if seg.Kind == snapshot.Spilled && !st.pools[seg.Pool].account.Suspended() {
			onHost += seg.Size
			for _, b := range seg.Blocks {
				if b.State != snapshot.Idle {
					spilled += b.Size
				}
			}
		}
		for i, b := range seg.Blocks {
			if b.State == snapshot.Live {
				live[uint64(seg.Pool)] += b.Requested
			}
			if i > 0 && b.Requested == 0 && seg.Blocks[i-1].Requested == 0 {
				errs = append(errs, fmt.Errorf("the free block at %#x is not merged with the one before", b.Addr))
			}
		}
	}
	same("spilled", spilled, stats.Spilled)
	same("host pages", onHost, stats.SpillReserved)
	same("the home range's owned units", mapped, st.home.Range.Owned().Size())
	if home := st.home.Range; !st.heap.Asleep() {
		same("the pages that sleep with no pool", 0, home.Dormant().Without(home.Owned(), nil).Size())
	}
	for _, p := range stats.Pools {
		same(fmt.Sprintf("pool %v reserved", p.ID), byPool[p.ID].Reserved(), p.Reserved)
		same(fmt.Sprintf("pool %v live", p.ID), live[uint64(p.ID)], p.Live)
	}
	return errors.Join(errs...)
}
