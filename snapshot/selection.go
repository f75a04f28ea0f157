package snapshot

import (
	"cmp"
	"iter"
	"maps"
	"slices"

	"github.com/gpumem/gpumem/pools"
)

// Selection is some of a snapshot's segments. Narrowing one leaves it as it was.
// The zero Selection is empty.
type Selection struct {
	snap     *Snapshot
	host     bool
	segments []*Segment // in the snapshot's order
}

// All selects all device memory.
func (s *Snapshot) All() Selection { return Selection{s, false, pointers(s.Segments)} }

// Host selects the pinned host memory.
func (s *Snapshot) Host() Selection { return Selection{s, true, pointers(s.HostSegments)} }

// Pool selects the device memory of one pool.
func (s *Snapshot) Pool(id pools.ID) Selection { return s.All().Pool(id) }

// Stream selects the device memory of one stream.
func (s *Snapshot) Stream(id StreamID) Selection { return s.All().Stream(id) }

func pointers(segments []Segment) []*Segment {
	all := make([]*Segment, len(segments))
	for i := range segments {
		all[i] = &segments[i]
	}
	return all
}

// Pool narrows the selection to one pool.
func (s Selection) Pool(id pools.ID) Selection {
	return s.Where(func(seg *Segment) bool { return seg.Pool == id })
}

// Stream narrows the selection to one stream.
func (s Selection) Stream(id StreamID) Selection {
	return s.Where(func(seg *Segment) bool { return seg.Stream == id })
}

// Where narrows the selection to the segments that keep accepts.
func (s Selection) Where(keep func(*Segment) bool) Selection {
	kept := Selection{snap: s.snap, host: s.host}
	for _, seg := range s.segments {
		if keep(seg) {
			kept.segments = append(kept.segments, seg)
		}
	}
	return kept
}

// ByPool splits the selection in one pass. A pool with no segments is absent,
// so looking it up gives an empty selection.
func (s Selection) ByPool() map[pools.ID]Selection {
	parts := map[pools.ID]Selection{}
	for _, seg := range s.segments {
		parts[seg.Pool] = Selection{s.snap, s.host, append(parts[seg.Pool].segments, seg)}
	}
	return parts
}

// Segments yields the selected segments in order of address.
func (s Selection) Segments() iter.Seq[*Segment] { return slices.Values(s.segments) }

// Reserved returns the physical bytes taken from the driver.
func (s Selection) Reserved() int64 {
	return s.sum(func(seg *Segment) int64 { return seg.Reserved })
}

// Live returns the bytes of the buffers that have not been freed, as rounded up.
func (s Selection) Live() int64 { return s.Bytes(Live) }

// Requested returns the part of Live that callers asked for.
func (s Selection) Requested() int64 { return s.sum((*Segment).requested) }

func (s *Segment) requested() (n int64) {
	for _, b := range s.Blocks {
		if b.State == Live {
			n += b.Requested
		}
	}
	return n
}

// Bytes returns the bytes in one state, as Segment.Bytes counts them.
func (s Selection) Bytes(state State) int64 {
	return s.sum(func(seg *Segment) int64 { return seg.Bytes(state) })
}

func (s Selection) sum(of func(*Segment) int64) (n int64) {
	for _, seg := range s.segments {
		n += of(seg)
	}
	return n
}

// Bytes returns the segment's bytes in one state. Live, Pending and Held blocks
// count in full, even asleep. Scratch and then Idle blocks count only as far as
// Reserved covers them, so that pages which windows share count once.
func (s *Segment) Bytes(state State) int64 { return s.bytesByState()[state] }

func (s *Segment) bytesByState() (in [Scratch + 1]int64) {
	for _, b := range s.Blocks {
		in[b.State] += b.Size
	}
	rest := max(0, s.Reserved-in[Live]-in[Pending]-in[Held])
	in[Scratch] = min(in[Scratch], rest)
	in[Idle] = min(in[Idle], rest-in[Scratch])
	return in
}

// Backed yields the segment's blocks, cut short or left out as needed for their
// sizes to add up to Reserved. Idle blocks give way first and buffers last.
func (s *Segment) Backed() iter.Seq[Block] {
	return func(yield func(Block) bool) {
		left, rest := s.bytesByState(), s.Reserved
		for _, state := range [...]State{Live, Pending, Held} {
			left[state] = min(left[state], rest)
			rest -= left[state]
		}
		for _, b := range s.Blocks {
			b.Size = min(b.Size, left[b.State])
			b.Requested = min(b.Requested, b.Size)
			left[b.State] -= b.Size
			if b.Size > 0 && !yield(b) {
				return
			}
		}
	}
}

// Buffer is one allocation that is Live, Pending or Held.
type Buffer struct {
	// Addr is the address that the caller was given.
	Addr            uint64
	Size, Requested int64
	Pool            pools.ID
	Stream          StreamID
	Site            SiteID
	State           State
	// Pieces is the number of its blocks: more than one only if stitched.
	Pieces int
}

// bufferAddr returns the address by which the block's buffer is known.
func (b Block) bufferAddr() uint64 { return cmp.Or(b.Stitched, b.Addr) }

// Buffers yields each buffer once, whether Live, Pending or Held: first the
// whole ones and then the stitched ones, each in order of address.
func (s Selection) Buffers() iter.Seq[Buffer] {
	return func(yield func(Buffer) bool) {
		stitched := map[uint64]Buffer{}
		for _, seg := range s.segments {
			for _, b := range seg.Blocks {
				if b.State == Idle || b.State == Scratch {
					continue
				}
				buf := Buffer{b.bufferAddr(), b.Size, b.Requested, seg.Pool, seg.Stream, b.Site, b.State, 1}
				if b.Stitched != 0 {
					stitched[b.Stitched] = buf.plus(stitched[b.Stitched])
				} else if !yield(buf) {
					return
				}
			}
		}
		for _, addr := range slices.Sorted(maps.Keys(stitched)) {
			if !yield(stitched[addr]) {
				return
			}
		}
	}
}

func (b Buffer) plus(earlier Buffer) Buffer {
	b.Size += earlier.Size
	b.Requested += earlier.Requested
	b.Pieces += earlier.Pieces
	b.Site = cmp.Or(earlier.Site, b.Site)
	return b
}

// Holder is the live buffers that came from one site.
type Holder struct {
	Site             SiteID
	Buffers          int
	Bytes, Requested int64
}

// Holders returns the sites of the live buffers, largest first.
func (s Selection) Holders() []Holder {
	bySite := map[SiteID]Holder{}
	for buf := range s.Buffers() {
		if buf.State == Live {
			h := bySite[buf.Site]
			bySite[buf.Site] = Holder{buf.Site, h.Buffers + 1, h.Bytes + buf.Size, h.Requested + buf.Requested}
		}
	}
	return slices.SortedFunc(maps.Values(bySite), func(a, b Holder) int {
		return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.Site, b.Site))
	})
}
