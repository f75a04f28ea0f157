package arena

import (
	"math"
	"sort"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
)

// Alias is a second range of addresses, at which scattered pages are mapped side by side. A buffer
// that lies there is called stitched. An alias holds one buffer at a time, and remembers when the
// last buffer was freed.
type Alias struct {
	Segment
	line    *timeline.Timeline
	freedAt atomic.Uint64 // the epoch in which the buffer was freed, or inUse
	// anchorsBefore is the value of anchors.ever when the buffer was allocated. If an anchoring
	// graph was captured during the buffer's life, that graph may use the alias's addresses. The
	// free then sets keptBy, which keeps the alias mapped while any anchoring graph lives.
	anchorsBefore uint64
	keptBy        atomic.Pointer[anchors]
}

const inUse = math.MaxUint64

// Past returns the fence after the work on the alias's last buffer. The fence is valid only if that
// buffer has been freed.
func (al *Alias) Past() (_ timeline.Fence, freed bool) {
	epoch := al.freedAt.Load()
	return timeline.Fence{Line: al.line, Epoch: epoch}, epoch != inUse
}

// Idle reports whether the last buffer at the alias is gone, and no work or graph may use it.
func (al *Alias) Idle(poller timeline.Poller) bool {
	past, freed := al.Past()
	graphs := al.keptBy.Load()
	return freed && (graphs == nil || graphs.live.Load() == 0) && !poller.Busy(past)
}

// leave records that the buffer at an alias has been released, and that its last work was queued in epoch.
func (a *Arena) leave(al *Alias, epoch uint64) {
	if graphs := &a.shared.anchors; graphs.live.Load() == 0 {
		al.keptBy.Store(nil)
	} else if a.Anchored() && graphs.ever.Load() != al.anchorsBefore {
		al.keptBy.Store(graphs)
	}
	al.freedAt.Store(epoch)
}

// Stitch serves a request at an offset in an alias. It claims pieces, the memory behind those
// addresses, which must be free in the arena. holes is an optional hint, sorted by address: a piece
// that lies in one of the holes is found faster. The caller holds the heap's lock too.
func (a *Arena) Stitch(r Request, alias *Alias, offset int64, pieces []segments.Span, holes []Hole) Ref {
	i := a.set.New()
	b := a.set.At(i)
	b.Addr, b.Size, b.Note, b.State = alias.Addr.Add(offset), r.Size(), 0, blocks.Live
	n := a.note(i)
	n.alias = alias
	var stamp uint64
	for _, span := range pieces {
		piece := a.set.TakeAt(a.blockAt(span.Addr, holes), span.Addr, span.Size)
		p := a.set.At(piece)
		p.State, p.Note, p.Slack = blocks.Piece, uint32(i), 0
		n.pieces, stamp = append(n.pieces, piece), max(stamp, p.Stamp)
	}
	a.set.At(i).Stamp = stamp
	alias.Pool, alias.Owner, alias.line = a.Account.Pool, Owner{Arena: a, cursor: i}, a.stamps
	alias.anchorsBefore = a.shared.anchors.ever.Load()
	alias.freedAt.Store(inUse)
	return a.begin(i, r)
}

// ServeFrom serves a request at address p, which must be in a free block of any class. The caller
// holds the heap's lock too.
func (a *Arena) ServeFrom(r Request, p cuda.DevicePtr) Ref {
	i := a.set.TakeAt(a.blockAt(p, nil), p, r.Size())
	a.set.At(i).Note = 0
	return a.begin(i, r)
}

// blockAt returns the block that contains p.
func (a *Arena) blockAt(p cuda.DevicePtr, sorted []Hole) blocks.Index {
	k := sort.Search(len(sorted), func(k int) bool { return sorted[k].End() > p })
	if k < len(sorted) && sorted[k].Contains(p) {
		return a.walk(sorted[k].block, p)
	}
	return a.seek(a.shared.Index.Find(p), p)
}

// Backing yields the spans of the arena's segments that a buffer occupies.
func (a *Arena) Backing(i blocks.Index, yield func(segments.Span)) {
	for _, part := range a.parts(i) {
		yield(segments.Span{Addr: a.set.At(part).Addr, Size: a.set.At(part).Size})
	}
}

// parts returns the pieces of a stitched buffer, or else the buffer's own block.
func (a *Arena) parts(i blocks.Index) []blocks.Index {
	if pieces := a.peek(i).pieces; len(pieces) > 0 {
		return pieces
	}
	return []blocks.Index{i}
}
