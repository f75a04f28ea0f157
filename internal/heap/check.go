package inspect

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/snapshot"
)

// Check compares the allocator's separate sets of books, for tests. No other call may
// be in progress.
func (v View) Check() error {
	snap, stats := v.Snapshot(), v.Stats()
	errs := []error{snap.Validate()}
	same := func(what string, blocks, counter int64) {
		if blocks != counter {
			errs = append(errs, fmt.Errorf("%s: the segments hold %d bytes, the counter says %d", what, blocks, counter))
		}
	}
	same("reserved", snap.All().Reserved(), stats.Reserved)
	v.Host.Inspect(func(arenas *arena.Shared, reserved int64) { // it may be trimming in the background
		var sum int64
		for seg := range arenas.Segments() {
			sum += seg.Size
		}
		same("pinned", sum, reserved)
	})
	live, byPool := map[uint64]int64{}, snap.All().ByPool()
	var mapped int64
	for _, seg := range snap.Segments {
		if seg.Kind == snapshot.Mapped && seg.Stream != snapshot.NoStream {
			mapped += seg.Size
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
	same("the home range's owned units", mapped, int64(v.Home.Range.Owned.Len())*pages.UnitSize)
	for _, p := range stats.Pools {
		same(fmt.Sprintf("pool %v reserved", p.ID), byPool[p.ID].Reserved(), p.Reserved)
		same(fmt.Sprintf("pool %v live", p.ID), live[uint64(p.ID)], p.Live)
	}
	return errors.Join(errs...)
}
