package arena

import (
	"fmt"
	"iter"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
)

// A Position records where a buffer lies in its arena, so that the buffer can be allocated there again.
type Position struct {
	addr    cuda.DevicePtr
	request Request
	class   blocks.Class
	alias   *Alias          // if stitched
	pieces  []segments.Span // the memory behind it
}

func (at Position) errBusy() error {
	return fmt.Errorf("%w: some of the %d bytes at %#x are in use", fault.ErrBusy, at.request.N, at.addr)
}

// PositionOf returns the position of a live block.
func (a *Arena) PositionOf(i blocks.Index) Position {
	b := a.set.At(i)
	at := Position{addr: b.Addr, request: Request{N: b.Size - int64(b.Slack), External: a.External(i)}, class: b.Class}
	if at.alias = a.peek(i).alias; at.alias != nil {
		at.class = blocks.Large
	}
	a.Backing(i, func(span segments.Span) { at.pieces = append(at.pieces, span) })
	return at
}

// ServeAt allocates a buffer at a position. The arena must own all of the position's memory, and a
// stitched buffer's alias must still exist. The caller holds the heap's lock too.
//
// ServeAt returns ErrBusy if other buffers are in the way, and never waits. If those buffers are
// freed and waiting may help, it also returns the fences to wait for.
func (a *Arena) ServeAt(at Position) (_ Ref, work timeline.Fences, err error) {
	a.Drain()
	for i := range a.Occupants(at) {
		switch {
		case a.revive(i, at.request):
			return a.begin(i, at.request), nil, nil
		case a.set.At(i).State == blocks.Live || a.Held(i) && a.set.At(i).Addr != at.request.At:
			return 0, nil, at.errBusy()
		}
		work, err = append(work, a.note(i).fences...), at.errBusy()
	}
	if err != nil {
		return 0, work, err
	}
	for _, piece := range at.pieces {
		if i := a.freeBlockOver(piece); i == blocks.None || a.set.At(i).Class != at.class {
			a.reclassifyAround(piece, at.class)
		}
	}
	switch {
	case slices.ContainsFunc(at.pieces, func(piece segments.Span) bool { return a.freeBlockOver(piece) == blocks.None }):
		return 0, nil, at.errBusy()
	case at.alias != nil:
		return a.Stitch(at.request, at.alias, int64(at.addr-at.alias.Addr), at.pieces, nil), nil, nil
	}
	return a.ServeFrom(at.request, at.addr), nil, nil
}

// ServeAddress is ServeAt for the address in r.At. alias is the stitched mapping that contains that
// address, or nil, and pieces are the memory behind the buffer.
func (a *Arena) ServeAddress(r Request, alias *Alias, pieces []segments.Span) (Ref, timeline.Fences, error) {
	at := Position{addr: r.At, request: r, class: r.Class(), alias: alias, pieces: pieces}
	for _, piece := range pieces {
		for p := piece.Addr; int64(p-piece.Addr) < piece.Size; { // not piece.End(), which may overflow
			s := a.shared.Index.Find(p)
			ours := s != nil && s.Owner.Arena == a && s.Owner.Run != (blocks.Run{})
			if !ours || r.At%blocks.Granule != 0 || a.Whole && p != piece.Addr { // plain segments cannot be joined
				return 0, nil, fmt.Errorf("%w: the stream has no memory in this pool for %d bytes at %#x", fault.ErrInvalid, r.N, r.At)
			}
			if p = s.End(); a.Whole || r.Class() == blocks.Small && alias == nil { // a small buffer can lie in a segment of any class
				at.class = s.Owner.Class
			}
		}
	}
	return a.ServeAt(at)
}

// revive makes a freed block live again, if it has exactly the requested address and size, and only
// graphs' holds keep it parked. The graphs go on holding it.
func (a *Arena) revive(i blocks.Index, r Request) bool {
	b := a.set.At(i)
	if b.State != blocks.Parked || b.Addr != r.At || b.Size != r.Size() {
		return false
	}
	n := a.note(i)
	if n.queued || n.guard != nil || slices.ContainsFunc(n.fences, func(f timeline.Fence) bool { return !f.Finished() }) {
		return false
	}
	a.countParked(n, -1)
	a.meter.Add(0, -b.Size)
	a.spilled -= a.SpilledOf(i) // begin counts these bytes again
	b.State = blocks.Live
	return true
}

// Occupants yields the live and parked buffers that lie at a position. The caller holds the
// heap's lock too.
func (a *Arena) Occupants(at Position) iter.Seq[blocks.Index] {
	return func(yield func(blocks.Index) bool) {
		for _, span := range at.pieces {
			for p := span.Addr; p < span.End(); {
				i := a.seek(a.shared.Index.Find(p), p)
				if p = a.set.At(i).End(); a.set.At(i).State == blocks.Piece {
					i = blocks.Index(a.set.At(i).Note)
				}
				if a.set.At(i).State != blocks.Free && !yield(i) {
					return
				}
			}
		}
	}
}

// LiveAt returns the live buffer that has exactly the position's address and size, or None.
func (a *Arena) LiveAt(at Position) blocks.Index {
	if i := a.ByAddress(at.addr); i != blocks.None && a.PositionOf(i).request == at.request {
		return i
	}
	return blocks.None
}

// freeBlockOver returns the free block that contains all of a span, or None.
func (a *Arena) freeBlockOver(span segments.Span) blocks.Index {
	i := a.seek(a.shared.Index.Find(span.Addr), span.Addr)
	if b := a.set.At(i); b.State != blocks.Free || b.End() < span.End() {
		return blocks.None
	}
	return i
}

// reclassifyAround changes the class of the free memory around a span, in whole grains.
func (a *Arena) reclassifyAround(span segments.Span, class blocks.Class) {
	if r := a.OwnsPagesOf; r != nil { // change whole pages: a page with two classes could never leave the arena
		span = r.Span(r.Outer(r.Run(span)))
	}
	start, end := span.Addr&^cuda.DevicePtr(a.Grain-1), cuda.DevicePtr(pages.RoundUp(int64(span.End()), a.Grain))
	holes := slices.DeleteFunc(a.Holes(nil, a.Grain), func(h Hole) bool { return h.Class == class || h.End() <= start || h.Addr >= end })
	for k, h := range holes {
		first := max(h.Addr, start)
		holes[k].Span = segments.Span{Addr: first, Size: int64(min(h.End(), end) - first)}
	}
	a.Reclassify(holes, class)
}
