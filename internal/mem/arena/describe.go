package arena

import (
	"slices"
	"sync"

	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// AppendSegments appends the arena's segments, in no fixed order. The caller holds the
// heap's lock too.
func (a *Arena) AppendSegments(all []*Segment) []*Segment {
	records := a.set.Records()
	for i := range records {
		if records[i].State != blocks.Edge {
			continue
		}
		// Only a run's first edge has a next block. The link of its last one is stale.
		s := a.shared.Index.Find(records[records[i].Next].Addr)
		if s != nil && s.Owner.Arena == a && s.Owner.Run.Head == blocks.Index(i) {
			all = append(all, s)
		}
	}
	return all
}

// FreeBlocks returns the number of free blocks.
func (a *Arena) FreeBlocks() int { return a.set.FreeBlocks() }

// Lister lists an arena's blocks in order of address, while it stays locked.
//
// Following the links from record to record would wait for memory at each step.
// A copy of the links alone fits in the processor's cache, and once the order is
// known the records can be fetched many at a time.
type Lister struct {
	arena       *Arena
	next, order []blocks.Index
	out         []snapshot.Block
}

// Lister returns a Lister, which is valid until the next call on the arena.
func (a *Arena) Lister() *Lister {
	records := a.set.Records()
	a.scratch = slices.Grow(a.scratch[:0], 2*len(records))
	next, count := a.scratch[:len(records)], 0
	for i := range records {
		next[i] = records[i].Next
		count += int(isBlock[records[i].State%8])
	}
	return &Lister{a, next, next[len(next):], blocks.MakeTable[snapshot.Block](count)}
}

// isBlock and isTaken are lookup tables by state. They replace branches, which a random mix of
// states would make the processor mispredict.
var (
	isBlock = [8]uint8{blocks.Free: 1, blocks.Live: 1, blocks.Parked: 1, blocks.Piece: 1}
	isTaken = [8]int64{blocks.Live: 1, blocks.Parked: 1, blocks.Piece: 1}
)

// Add returns room for a segment's blocks, which Fill then writes.
func (l *Lister) Add(s *Segment) []snapshot.Block {
	order, tail := l.order, s.Owner.Run.Tail
	for i := l.next[s.Owner.Run.Head]; i != tail; i = l.next[i] {
		order = append(order, i)
	}
	room := l.out[len(l.order):len(order):len(order)]
	l.order = order
	return room
}

// Fill writes the blocks of every segment that was added, and gives free blocks the state free. The
// arena stays locked meanwhile, so a long list is divided among goroutines.
func (l *Lister) Fill(free snapshot.State) {
	const share = 1 << 14
	var others sync.WaitGroup
	for start := share; start < len(l.order); start += share {
		others.Go(func() { l.fill(start, start+share, free) })
	}
	l.fill(0, share, free)
	others.Wait()
}

func (l *Lister) fill(start, end int, free snapshot.State) {
	records, states := l.arena.set.Records(), [2]snapshot.State{free, snapshot.Live}
	out := l.out[start:]
	for n, i := range l.order[start:min(end, len(l.order))] {
		b, o := &records[i], &out[n]
		taken := isTaken[b.State%8]
		o.Addr, o.Size, o.State = uint64(b.Addr), b.Size, states[taken&1]
		o.Requested, o.Site = taken*(b.Size-int64(b.Slack)), snapshot.SiteID(uint32(taken)*b.Site)
		if b.State > blocks.Live {
			l.arena.qualify(o, b)
		}
	}
}

// qualify fills in the snapshot's details for a block that is parked, or is a piece of a stitched buffer.
func (a *Arena) qualify(out *snapshot.Block, b *blocks.Block) {
	if b.State == blocks.Piece {
		b = a.set.At(blocks.Index(b.Note))
		out.Stitched, out.Site = uint64(b.Addr), snapshot.SiteID(b.Site)
	}
	if b.State == blocks.Parked {
		if out.State = snapshot.Pending; a.notes[b.Note-1].holds > 0 {
			out.State = snapshot.Held
		}
	}
}

// A Life identifies one buffer, from its allocation until its memory is reused. Two buffers never
// have the same Life, even at the same address. The zero Life is no buffer.
type Life struct {
	arena uint64
	ref   Ref
}

// LifeOf returns the buffer that a live or parked block, or a piece of one, belongs to.
func (a *Arena) LifeOf(i blocks.Index) Life {
	if a.set.At(i).State == blocks.Piece {
		i = blocks.Index(a.set.At(i).Note)
	}
	gen := a.set.At(i).Gen
	if a.set.At(i).State == blocks.Parked { // the free has already advanced the generation
		gen--
	}
	return Life{a.Serial, makeRef(i, gen)}
}

// Content is the bytes of a buffer, or of one piece of it.
type Content struct {
	segments.Span
	Life Life
	// Shared means that another process may have imported the buffer's pages.
	Shared bool
}

// AppendContents appends the blocks of a segment whose bytes matter: those that are live
// or held by a graph.
func (a *Arena) AppendContents(contents []Content, s *Segment) []Content {
	for i := a.set.At(s.Owner.Run.Head).Next; i != s.Owner.Run.Tail; i = a.set.At(i).Next {
		b, out := a.set.At(i), snapshot.Block{State: snapshot.Live}
		if b.State == blocks.Free {
			continue
		}
		a.qualify(&out, b)
		if out.State != snapshot.Pending {
			contents = a.appendContent(contents, i)
		}
	}
	return contents
}
