package arena

import (
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// A sparse arena has a single block: an elastic buffer, only parts of which have memory. In its
// range, the Owned units are those that the user has backed with memory. Any other unit that has a
// page was given back, and is waiting for earlier work to finish. The arena's counters count memory
// rather than addresses, and histories and snapshots show each unit as a separate buffer.

// Occupy records that the user has backed a run of units in a sparse arena's live block. The caller
// holds the heap's lock too.
func (a *Arena) Occupy(i blocks.Index, run pages.Run) {
	a.Sparse.Own(run)
	a.counts.Live += run.Size()
	a.addExternalBytes(run.Size())
	a.counts.PeakLive = max(a.counts.PeakLive, a.counts.Live)
	a.logUnits(snapshot.Alloc, a.set.At(i), run, 0)
}

// Vacate undoes Occupy.
func (a *Arena) Vacate(i blocks.Index, run pages.Run) {
	a.Sparse.Disown(run)
	a.counts.Live -= run.Size()
	a.addExternalBytes(-run.Size())
	a.logUnits(snapshot.Free, a.set.At(i), run, 0)
}

func (a *Arena) logUnits(action snapshot.Action, b *blocks.Block, run pages.Run, tag uint64) {
	for unit := run.Start; unit < run.End && a.events.On(); unit++ {
		addr := b.Addr.Add(int64(unit) * pages.UnitSize)
		a.events.Put(action, uint64(addr), pages.UnitSize, a.line.ID, a.Account.Pool, snapshot.SiteID(b.Site), tag)
	}
}

// sawSparse replaces the usual history event when an elastic buffer is allocated or freed. It also
// corrects the counters, where the caller has just counted all of the block's addresses as memory.
func (a *Arena) sawSparse(action snapshot.Action, b *blocks.Block, tag uint64) {
	a.counts.Live = 0
	if action == snapshot.Alloc {
		a.counts.PeakLive = 0
		return
	}
	for run := range a.Sparse.Owned().Runs() {
		a.logUnits(action, b, run, tag)
	}
}

// Memory returns the bytes of the arena's segments that have memory, or will on a wake.
// The caller holds the heap's lock too.
func (a *Arena) Memory() int64 {
	if a.Sparse == nil {
		return a.size
	}
	return a.Sparse.Backed().Size()
}

func (a *Arena) sparseParked() (pending, held int64) {
	owned := a.Sparse.Owned().Size()
	return a.Memory() - owned + min(a.pendingBytes, owned), min(a.heldBytes, owned)
}

// appendContent appends a block's memory to contents. An elastic buffer gets one Content for each
// unit, so that giving some units back does not change the Content of the others.
func (a *Arena) appendContent(contents []Content, i blocks.Index) []Content {
	life := a.LifeOf(i)
	if a.Sparse == nil {
		return append(contents, Content{segments.Span{Addr: a.set.At(i).Addr, Size: a.set.At(i).Size}, life, a.Shared(life.ref.Index())})
	}
	for run := range a.Sparse.Owned().Runs() {
		for unit := run.Start; unit < run.End; unit++ {
			contents = append(contents, Content{a.Sparse.Span(pages.Run{Start: unit, End: unit + 1}), life, false})
		}
	}
	return contents
}
