package heap

import (
	"slices"

	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/snapshot"
)

// splitSparse replaces each elastic buffer's segment by one segment for each backed run, with
// a block for each unit. ranges maps each such buffer's address to its range.
func splitSparse(all []snapshot.Segment, ranges map[uint64]*pages.Range) []snapshot.Segment {
	if len(ranges) == 0 {
		return all
	}
	split := make([]snapshot.Segment, 0, len(all))
	for _, seg := range all {
		if seg.Kind != snapshot.Elastic {
			split = append(split, seg)
			continue
		}
		r := ranges[seg.Addr]
		for run := range r.Backed().Runs() {
			split = append(split, describeRun(seg, r, run))
		}
	}
	return slices.Clip(split)
}

func describeRun(whole snapshot.Segment, r *pages.Range, run pages.Run) snapshot.Segment {
	seg := whole
	seg.Addr, seg.Size, seg.Reserved = uint64(r.Span(run).Addr), run.Size(), min(whole.Reserved, run.Size())
	seg.PageBase, seg.PageSize = whole.Addr, pages.UnitSize
	if whole.Blocks[0].State == snapshot.Idle {
		seg.Blocks = []snapshot.Block{{Addr: seg.Addr, Size: seg.Size}}
		return seg
	}
	seg.Blocks = make([]snapshot.Block, run.Len())
	for i := range seg.Blocks {
		b := whole.Blocks[0]
		b.Addr, b.Size, b.Requested = seg.Addr+uint64(i)*pages.UnitSize, pages.UnitSize, pages.UnitSize
		if !r.Owned().Has(run.Start + i) {
			b.State = snapshot.Pending
		}
		seg.Blocks[i] = b
	}
	return seg
}
