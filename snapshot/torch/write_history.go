package torch

import (
	"slices"

	"github.com/gpumem/gpumem/snapshot"
)

// viewerHistory converts a history into one that PyTorch's viewer accepts. The viewer starts from the final
// segments and undoes the events, which works only if every block lies in a segment at all times.
//
// gpumem's history does not guarantee that: a graph's window comes and goes with no event, and pages may be
// reserved with no address. So this function undoes the history as the viewer will, and drops or adds segment
// events where it must.
func viewerHistory(history []snapshot.Event, final []snapshot.Segment) []Step {
	history = unstitched(history)
	u := undoer{segments: newSpans(), blocks: newSpans(), growth: newGrowth(history, final)}
	for _, seg := range final {
		u.segments.put(span{start: seg.Addr, end: seg.Addr + uint64(seg.Size), pool: seg.Pool, stream: seg.Stream})
		for _, b := range seg.Blocks {
			if stateNames[b.State] != stateInactive {
				u.blocks.put(span{start: b.Addr, end: b.Addr + uint64(b.Size)})
			}
		}
	}
	for i, e := range slices.Backward(history) {
		first := len(u.steps)
		u.undo(e)
		if u.growth != nil {
			u.balance(i, e)
		}
		for n := first; n < len(u.steps); n++ { // changes to segments come from the same call
			u.steps[n].Site, u.steps[n].Tag = e.Site, e.Tag
		}
	}
	slices.Reverse(u.steps)
	return u.steps
}

// unstitched replaces the events of each stitched buffer with those of its pieces.
func unstitched(history []snapshot.Event) []snapshot.Event {
	plain := make([]snapshot.Event, 0, len(history))
	piecesAt := map[uint64][]snapshot.Event{}
	for i, e := range history {
		switch e.Action {
		case snapshot.Piece:
			continue
		case snapshot.Alloc:
			if i+1 < len(history) && history[i+1].Action == snapshot.Piece {
				pieces := piecesOf(e, history[i+1:])
				piecesAt[e.Addr] = pieces
				plain = append(plain, pieces...)
				continue
			}
		case snapshot.Free:
			if pieces, stitched := piecesAt[e.Addr]; stitched {
				delete(piecesAt, e.Addr)
				for _, piece := range pieces {
					e.Addr, e.Size = piece.Addr, piece.Size
					plain = append(plain, e)
				}
				continue
			}
		}
		plain = append(plain, e)
	}
	return plain
}

// piecesOf returns an Alloc for each Piece on the device that comes next, with its part of the
// requested size.
func piecesOf(alloc snapshot.Event, next []snapshot.Event) (pieces []snapshot.Event) {
	left := alloc.Size
	for _, e := range next {
		if e.Action != snapshot.Piece {
			break
		}
		alloc.Addr, alloc.Size = e.Addr, min(e.Size, left)
		left -= alloc.Size
		if e.Stream != snapshot.NoStream {
			pieces = append(pieces, alloc)
		}
	}
	return pieces
}

// undoer is the viewer's state, and the steps so far, latest first.
type undoer struct {
	segments, blocks spans
	steps            []Step
	growth           *growth // or nil
}

func (u *undoer) emit(action string, e snapshot.Event) { u.steps = append(u.steps, Step{e, action}) }

func (u *undoer) emitSegment(action string, at int64, s span) {
	if size := int64(s.end - s.start); u.growth != nil && action == actionSegmentFree {
		u.growth.surplus += size
	} else if u.growth != nil {
		u.growth.surplus -= size
	}
	u.emit(action, snapshot.Event{Time: at, Addr: s.start, Size: int64(s.end - s.start), Pool: s.pool, Stream: s.stream})
}

func (u *undoer) undo(e snapshot.Event) {
	switch e.Action {
	case snapshot.Alloc:
		u.blocks.tree.Delete(span{start: e.Addr})
		u.emit(actionAlloc, e)
	case snapshot.Free:
		// A block that is there already is still pending or held at the end.
		if !u.blocks.tree.Has(span{start: e.Addr}) {
			block := spanOf(e)
			block.end = max(block.end, block.start+1)
			u.restore(e.Time, block, smallPage)
			u.blocks.put(block)
			u.emit(actionFreeCompleted, e)
		}
		u.emit(actionFreeRequested, e)
	case snapshot.Release:
		if e.Addr != 0 {
			u.restore(e.Time, spanOf(e), 1)
		}
	case snapshot.Reserve:
		// Blocks lie on fresh pages only when their pool wakes.
		if e.Addr != 0 && !u.blocks.overlaps(spanOf(e)) {
			u.remove(e.Time, spanOf(e))
		}
	case snapshot.OutOfMemory:
		u.emit(actionOutOfMemory, e)
	}
}

// remove takes s out of the segments. If a segment grew in several steps, each step becomes a segment_map, as
// for PyTorch's expandable segments. A segment_alloc would have to give the segment's whole size.
func (u *undoer) remove(at int64, s span) {
	u.segments.cut(s, func(whole, part span) {
		if whole == part && !whole.partial {
			u.emitSegment(actionSegmentAlloc, at, part)
		} else {
			u.emitSegment(actionSegmentMap, at, part)
		}
	})
}

// restore brings back, in multiples of unit, the parts of s that no segment holds.
func (u *undoer) restore(at int64, s span, unit uint64) {
	for addr := s.start; addr < s.end; {
		gap, held := u.segments.around(addr)
		if !held {
			gap = span{start: max(gap.start, s.start/unit*unit), end: min(gap.end, max(s.end, (s.end+unit-1)/unit*unit)), pool: s.pool, stream: s.stream}
			u.segments.put(gap)
			u.emitSegment(actionSegmentFree, at, gap)
		}
		addr = gap.end
	}
}
