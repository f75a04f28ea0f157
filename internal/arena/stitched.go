package arena

import (
	"math"
	"sort"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/internal/blocks"
	"github.com/gpumem/gpumem/internal/streams"
	"github.com/gpumem/gpumem/segments"
)

// Alias is a second address for some pages, and who last had a buffer there.
type Alias struct {
	Segment
	line    *streams.Timeline
	freedAt atomic.Uint64 // the buffer's last epoch, or inUse
}

const inUse = math.MaxUint64

// Idle reports whether the last buffer at the alias is gone and its work finished.
func (al *Alias) Idle() bool {
	epoch := al.freedAt.Load()
	return epoch != inUse && streams.Fence{Line: al.line, Epoch: epoch}.Finished()
}

// Stitch serves a request at an offset in an alias by claiming the memory behind
// it, which lies in the arena's sorted large holes. The caller holds the heap's
// lock too.
func (a *Arena) Stitch(r Request, alias *Alias, offset int64, pieces []segments.Span, holes []Hole) Ref {
	i := a.set.New()
	b := a.set.At(i)
	b.Addr, b.Size, b.Note, b.State = alias.Addr.Add(offset), r.Size(), 0, blocks.Live
	n := a.note(i)
	n.alias = alias
	var stamp uint64
	for _, span := range pieces {
		h := holes[sort.Search(len(holes), func(k int) bool { return holes[k].End() > span.Addr })]
		piece := a.set.TakeAt(a.walk(h.block, span.Addr), span.Addr, span.Size)
		p := a.set.At(piece)
		p.State, p.Note, p.Slack = blocks.Piece, uint32(i), 0
		n.pieces, stamp = append(n.pieces, piece), max(stamp, p.Stamp)
	}
	a.set.At(n.pieces[len(n.pieces)-1]).Slack = uint32(r.Size() - r.N)
	a.set.At(i).Stamp = stamp
	alias.Pool, alias.Owner, alias.line = a.Account.Pool, Owner{Arena: a, cursor: i}, a.Line
	alias.freedAt.Store(inUse)
	return a.begin(i, r)
}

// Backing yields the spans of the arena's segments that a buffer occupies.
func (a *Arena) Backing(i blocks.Index, yield func(segments.Span)) {
	parts := []blocks.Index{i}
	if a.set.At(i).Note != 0 && a.note(i).alias != nil {
		parts = a.note(i).pieces
	}
	for _, part := range parts {
		yield(segments.Span{Addr: a.set.At(part).Addr, Size: a.set.At(part).Size})
	}
}
