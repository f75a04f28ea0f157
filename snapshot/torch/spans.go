package torch

import (
	"math"

	"github.com/google/btree"

	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// span is the addresses from start up to end.
type span struct {
	start, end uint64
	pool       pools.ID
	stream     snapshot.StreamID
	// partial is set on what is left of a span that was cut.
	partial bool
}

func spanOf(e snapshot.Event) span {
	return span{start: e.Addr, end: e.Addr + uint64(e.Size), pool: e.Pool, stream: e.Stream}
}

// spans is a set of spans that do not overlap: the segments, or the blocks, that
// exist at one instant while a history is undone from its end.
type spans struct{ tree *btree.BTreeG[span] }

func newSpans() spans {
	return spans{btree.NewG(16, func(a, b span) bool { return a.start < b.start })}
}

// around returns the span that holds addr, or else the gap that does.
func (s spans) around(addr uint64) (at span, held bool) {
	s.tree.DescendLessOrEqual(span{start: addr}, func(below span) bool { at = below; return false })
	if addr < at.end {
		return at, true
	}
	gap := span{start: at.end, end: math.MaxUint64}
	s.tree.AscendGreaterOrEqual(span{start: addr}, func(above span) bool { gap.end = above.start; return false })
	return gap, false
}

func (s spans) overlaps(with span) bool {
	gap, held := s.around(with.start)
	return held || gap.end < with.end
}

// gaps returns the parts of within that no span holds.
func (s spans) gaps(within span) (gaps []span) {
	for addr := within.start; addr < within.end; {
		at, held := s.around(addr)
		if !held {
			gaps = append(gaps, span{start: addr, end: min(at.end, within.end)})
		}
		addr = at.end
	}
	return gaps
}

// put adds a span in the place of whatever it overlaps.
func (s spans) put(add span) {
	if add.start < add.end {
		s.cut(add, func(_, _ span) {})
		s.tree.ReplaceOrInsert(add)
	}
}

// cut takes out some addresses, and reports each span that lost a part.
func (s spans) cut(out span, lost func(whole, part span)) {
	for addr := out.start; addr < out.end; {
		whole, held := s.around(addr)
		if held {
			before, part, after := whole, whole, whole
			part.start, part.end = addr, min(whole.end, out.end)
			before.end, after.start = part.start, part.end
			before.partial, after.partial = true, true
			s.tree.Delete(whole)
			for _, rest := range [...]span{before, after} {
				if rest.start < rest.end {
					s.tree.ReplaceOrInsert(rest)
				}
			}
			lost(whole, part)
		}
		addr = whole.end
	}
}
