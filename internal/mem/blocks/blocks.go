// Package blocks splits runs of addresses into blocks and merges them again,
// in constant time, with no lock and no driver.
//
// A run is a contiguous range of addresses, and each block in it has a record. Records live in one
// pointer-free slice and refer to each other by index. The blocks of a run form a list in address order
// between two sentinel records, called edges, so a merge never needs to ask whether a neighbour exists.
// Free blocks are also in two-level size bins (TLSF). No two free blocks are ever adjacent.
package blocks

import "github.com/gpumem/gpumem/cuda"

const (
	// Granule divides every size and address.
	Granule = 256
	// MaxSize is the largest request. The bins reach four times as far.
	MaxSize = 1 << 40
	// MaxSmall is the largest block of class Small.
	MaxSmall = 1 << 20
)

// Index names a record.
type Index uint32

// None is the index of a record that is never a block.
const None Index = 0

// Class is the kind of block that a run holds. Small and large blocks have separate runs, because one small
// long-lived block among large ones would shift all the free memory after it off its page boundaries.
type Class uint8

// The classes.
const (
	Small Class = iota
	Large
	// Intact blocks lie on pages that a buffer takes whole or not at all. ClassOf never returns
	// this class, so no cache hit finds its blocks.
	Intact
	// Host blocks lie on pages in the host's memory. No cache hit finds them either.
	Host
)

// Other returns Large for Small, and Small for Large.
func (c Class) Other() Class { return c ^ 1 }

// ClassOf returns the class that serves a size.
func ClassOf(size int64) Class {
	if size > MaxSmall {
		return Large
	}
	return Small
}

// State is what a record is used for. A block goes Free → Live → Free, or
// Free → Live → Parked → Free, or Free → Piece → Free.
type State uint8

// The states.
const (
	Unused State = iota
	Edge
	Free
	Live
	// Parked blocks have been freed but must not be reused yet.
	Parked
	// Piece blocks are parts of a stitched buffer, whose own record is in no run.
	Piece
)

// Block is one record, the size of a cache line.
type Block struct {
	Addr cuda.DevicePtr
	Size int64
	// Stamp is the epoch of the stream's timeline in which this memory was last freed. All work of
	// the memory's earlier buffers was queued by then. A merge keeps the later stamp.
	Stamp              uint64
	Prev, Next         Index
	prevFree, nextFree Index
	// Gen, Note, Site and Slack are for package arena. Gen is the record's generation, and survives
	// the record's reuse. The other three mean nothing in a free block.
	Gen, Note, Site uint32
	Slack           uint32
	bin             uint16
	State           State
	Class           Class
	Marks           uint8 // flags for package arena; 0 unless the block is live
}

// End returns the address after the block.
func (b *Block) End() cuda.DevicePtr { return b.Addr.Add(b.Size) }

// Set is a collection of runs. Call Reset before its first use.
type Set struct {
	all    []Block
	unused Index // a list through Next
	bins
}

// Reset forgets every run.
func (s *Set) Reset() { *s = Set{all: make([]Block, 1, 16)} }

// At returns a record. The pointer is valid until a record is next added.
func (s *Set) At(i Index) *Block { return &s.all[i] }

// Records returns every record, indexed by Index.
func (s *Set) Records() []Block { return s.all }

// New returns a record that is in no run.
func (s *Set) New() Index {
	if i := s.unused; i != None {
		s.unused = s.all[i].Next
		return i
	}
	return s.extend()
}

func (s *Set) extend() Index {
	if len(s.all) == cap(s.all) {
		s.all = append(MakeTable[Block](2 * len(s.all))[:0], s.all...)
	}
	s.all = append(s.all, Block{})
	return Index(len(s.all) - 1)
}

// Discard takes back a record that is in no run.
func (s *Set) Discard(i Index) {
	b := &s.all[i]
	b.State, b.Next, s.unused = Unused, s.unused, i
}

// remove takes a record out of its run and discards it.
func (s *Set) remove(i Index, b *Block) {
	s.all[b.Prev].Next, s.all[b.Next].Prev = b.Next, b.Prev
	b.State, b.Next, s.unused = Unused, s.unused, i
}

// Take claims the first size bytes of free block i and returns them as a Live block. If any bytes
// are left over, record i goes on describing them.
func (s *Set) Take(i Index, size int64) Index {
	if b := &s.all[i]; b.Size == size {
		s.unlink(b)
		b.State = Live
		return i
	}
	j := s.New()
	rest, b := &s.all[i], &s.all[j]
	b.Addr, b.Size, b.Stamp, b.Class, b.State = rest.Addr, size, rest.Stamp, rest.Class, Live
	b.Prev, b.Next = rest.Prev, i
	s.all[rest.Prev].Next, rest.Prev = j, j
	rest.Addr, rest.Size = rest.Addr.Add(size), rest.Size-size
	s.rebin(i, rest)
	return j
}

// TakeAt is Take from an address inside free block i.
func (s *Set) TakeAt(i Index, addr cuda.DevicePtr, size int64) Index {
	gap := int64(addr - s.all[i].Addr)
	if gap == 0 {
		return s.Take(i, size)
	}
	before := s.Take(i, gap)
	taken := s.Take(i, size)
	s.Put(before, s.all[before].Stamp)
	return taken
}

// Split shortens Live block i to size bytes, and returns the rest as a Live block.
func (s *Set) Split(i Index, size int64) Index {
	j := s.New()
	b, rest := &s.all[i], &s.all[j]
	rest.Addr, rest.Size, rest.Class, rest.State = b.Addr.Add(size), b.Size-size, b.Class, Live
	rest.Prev, rest.Next = i, b.Next
	s.all[b.Next].Prev, b.Next, b.Size = j, j, size
	return j
}

// Put frees block i and merges it with its free neighbours.
func (s *Set) Put(i Index, stamp uint64) {
	b := &s.all[i]
	prevIndex, nextIndex := b.Prev, b.Next
	prev, next := &s.all[prevIndex], &s.all[nextIndex]
	switch {
	case next.State == Free:
		next.Addr, next.Size, next.Stamp = b.Addr, next.Size+b.Size, max(next.Stamp, stamp)
		s.remove(i, b)
		if prev.State == Free {
			next.Addr, next.Size, next.Stamp = prev.Addr, next.Size+prev.Size, max(next.Stamp, prev.Stamp)
			s.unlink(prev)
			s.remove(prevIndex, prev)
		}
		s.rebin(nextIndex, next)
	case prev.State == Free:
		prev.Size, prev.Stamp = prev.Size+b.Size, max(prev.Stamp, stamp)
		s.remove(i, b)
		s.rebin(prevIndex, prev)
	default:
		b.State, b.Stamp = Free, stamp
		s.link(i, b, binOf(b.Size, b.Class))
	}
}
