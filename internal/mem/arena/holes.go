package arena

import (
	"cmp"
	"iter"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
)

// The methods in this file read or change the index of segments, which all arenas share. So their
// caller holds the heap's lock as well as the arena's.

// Owner records which arena owns a segment, and where the segment's blocks are.
type Owner struct {
	Arena *Arena
	// Run is zero if the addresses are those of a stitched buffer.
	Run   blocks.Run
	Class blocks.Class
	// cursor is the record that the last lookup in this segment found or, for a stitched buffer,
	// the buffer's own record.
	cursor blocks.Index
}

// Segment is an entry of the index.
type Segment = segments.Segment[Owner]

// Segments yields the segments that hold blocks, in address order. It skips the index's other
// entries, which are the aliases of stitched buffers.
func (s *Shared) Segments() iter.Seq[*Segment] {
	return func(yield func(*Segment) bool) {
		for seg := range s.Index.All() {
			if seg.Owner.Run != (blocks.Run{}) && !yield(seg) {
				return
			}
		}
	}
}

// Hole is free memory that could leave an arena.
type Hole struct {
	segments.Span
	Class blocks.Class
	Stamp uint64
	// block is the free block's record. When a part is cut out, the record goes on describing what
	// lies above that part.
	block blocks.Index
}

// Holes appends the free device memory that is aligned to grain, by class and then
// roughly by size.
func (a *Arena) Holes(dst []Hole, grain int64) []Hole {
	return a.holes(dst, grain, blocks.Small, blocks.Large, blocks.Intact)
}

func (a *Arena) holes(dst []Hole, grain int64, classes ...blocks.Class) []Hole {
	a.scratch = a.scratch[:0]
	for _, class := range classes {
		a.scratch = a.set.AppendFree(a.scratch, grain, class)
	}
	for _, i := range a.scratch {
		b := a.set.At(i)
		start, end := b.Addr, b.End()
		if !a.Whole {
			start, end = cuda.DevicePtr(pages.RoundUp(int64(start), grain)), end&^cuda.DevicePtr(grain-1)
		} else if !a.set.Alone(i) {
			continue
		}
		span := segments.Span{Addr: start, Size: int64(end - start)}
		if span.Size > 0 && a.OwnsPagesOf != nil {
			span = a.OwnsPagesOf.InnerSpan(span)
		}
		if span.Size > 0 {
			dst = append(dst, Hole{span, b.Class, b.Stamp, i})
		}
	}
	return dst
}

// LargestHoles yields the free blocks of a class that have at least size bytes, roughly from the
// largest down. Unlike [Arena.Holes], it does not trim them to any alignment.
func (a *Arena) LargestHoles(class blocks.Class, size int64) iter.Seq[Hole] {
	return func(yield func(Hole) bool) {
		for i := range a.set.Largest(size, class) {
			if b := a.set.At(i); !yield(Hole{segments.Span{Addr: b.Addr, Size: b.Size}, class, b.Stamp, i}) {
				return
			}
		}
	}
}

// FreeAfter returns the size of the free block that follows a block, or 0.
func (a *Arena) FreeAfter(i blocks.Index) int64 {
	if next := a.set.At(a.set.At(i).Next); next.State == blocks.Free {
		return next.Size
	}
	return 0
}

// Portion returns about size bytes from the start of a hole, for the arena to give to taker. If
// either arena owns only whole pages, the result is whole pages too, and is empty if the hole
// contains none.
func (a *Arena) Portion(hole segments.Span, size int64, taker *Arena) segments.Span {
	r := cmp.Or(taker.OwnsPagesOf, a.OwnsPagesOf)
	if r != nil {
		hole = r.InnerSpan(hole)
	}
	hole.Size = min(hole.Size, size)
	if r != nil && hole.Size > 0 {
		hole = r.Span(r.Outer(r.Run(hole)))
	}
	return hole
}

// After returns the fence after the work that last used a hole.
func (a *Arena) After(h Hole) timeline.Fence { return a.Fence(h.Stamp) }

// SmallBytes returns the size of the segments of class Small.
func (a *Arena) SmallBytes() int64 { return a.smallBytes }

func (a *Arena) resize(delta int64, class blocks.Class) {
	if class == blocks.Host {
		a.hostSize += delta
		return
	}
	if class == blocks.Small {
		a.smallBytes += delta
	}
	a.size += delta
	if !a.SharesPages {
		a.Account.Add(delta)
	}
}

// Adopt adds free memory to the arena, with a stamp that covers the memory's last work. The memory
// merges with adjacent segments of its class, so that a buffer can lie across two units. Otherwise
// buffers of 0.7 MiB would leave a third of each unit empty.
func (a *Arena) Adopt(span segments.Span, class blocks.Class, stamp uint64) {
	a.resize(span.Size, class)
	a.ages.note(span.Addr, span.Size, stamp)
	index := a.shared.Index
	before, beforeRun := a.joinable(span.Addr-1, class)
	after, afterRun := a.joinable(span.End(), class)
	run := a.set.Add(span.Addr, span.Size, class, stamp, beforeRun, afterRun)
	if after != nil {
		index.Delete(after)
		span.Size += after.Size
	}
	if before != nil {
		before.Size, before.Owner.Run = before.Size+span.Size, run
	} else {
		a.insert(span, run, class)
	}
}

// joinable returns the segment that contains p, if adjacent memory of the given class can merge
// with that segment. Otherwise it returns nil.
func (a *Arena) joinable(p cuda.DevicePtr, class blocks.Class) (*Segment, blocks.Run) {
	if !a.Whole {
		if s := a.shared.Index.Find(p); s != nil && s.Owner.Arena == a && s.Owner.Class == class && s.Owner.Run != (blocks.Run{}) {
			return s, s.Owner.Run
		}
	}
	return nil, blocks.Run{}
}

func (a *Arena) insert(span segments.Span, run blocks.Run, class blocks.Class) {
	a.shared.Index.Insert(&Segment{Span: span, Pool: a.Account.Pool, Owner: Owner{Arena: a, Run: run, Class: class}})
}

// Cut removes a hole, or a part of it, from the arena. Other holes stay valid
// as long as nothing is adopted.
func (a *Arena) Cut(h Hole) {
	a.resize(-h.Size, h.Class)
	s := a.shared.Index.Find(h.Addr)
	before, after := a.set.Cut(s.Owner.Run, h.block, h.Addr, h.Size)
	if after != (blocks.Run{}) {
		a.insert(segments.Span{Addr: h.End(), Size: int64(s.End() - h.End())}, after, h.Class)
	}
	if before != (blocks.Run{}) {
		s.Size, s.Owner.Run = int64(h.Addr-s.Addr), before
	} else {
		a.shared.Index.Delete(s)
	}
}

// Reclassify gives some holes another class.
func (a *Arena) Reclassify(holes []Hole, class blocks.Class) {
	for _, h := range holes {
		a.Cut(h)
	}
	for _, h := range holes { // a second loop, since Adopt may invalidate the other holes
		a.Adopt(h.Span, class, h.Stamp)
	}
}

// Locate returns the live or parked buffer that contains p, an address in one of
// the arena's segments, or None.
func (a *Arena) Locate(s *Segment, p cuda.DevicePtr) blocks.Index {
	i := s.Owner.cursor
	if s.Owner.Run != (blocks.Run{}) {
		i = a.seek(s, p)
	}
	if b := a.set.At(i); (b.State == blocks.Live || b.State == blocks.Parked) && p >= b.Addr && p < b.End() {
		return i
	}
	return blocks.None
}

// seek returns the block of s that contains p. To keep the walk short in a large segment, it
// divides the addresses into stretches, and remembers a landmark block in each stretch that it
// crosses. It starts from the landmark of p's stretch, or of a stretch just before, if that
// landmark is still valid.
func (a *Arena) seek(s *Segment, p cuda.DevicePtr) blocks.Index {
	if a.landmarks == nil {
		a.landmarks = map[cuda.DevicePtr]blocks.Index{}
	}
	stretch, reach := cuda.DevicePtr(pages.UsualPageSize), cuda.DevicePtr(0)
	if s.Owner.Class == blocks.Small { // a block can cover many of these short stretches, so look back too
		stretch, reach = 256*blocks.Granule, min(8*blocks.MaxSmall, p-s.Addr)
	}
	mark := func(p cuda.DevicePtr) cuda.DevicePtr { return p &^ (stretch - 1) }
	usable := func(i blocks.Index) bool { return a.set.At(i).State > blocks.Edge && s.Contains(a.set.At(i).Addr) }
	i := s.Owner.cursor
	if !usable(i) {
		i = a.set.At(s.Owner.Run.Head).Next
	}
	for back := cuda.DevicePtr(0); back <= reach; back += stretch {
		if near := a.landmarks[mark(p-back)]; usable(near) && mark(a.set.At(near).Addr) == mark(p-back) {
			i = near
			break
		}
	}
	for b := a.set.At(i); p < b.Addr || p >= b.End(); b = a.set.At(i) {
		if i = b.Next; p < b.Addr {
			i = b.Prev
		}
		if at := mark(a.set.At(i).Addr); at != mark(b.Addr) {
			a.landmarks[at] = i
		}
	}
	s.Owner.cursor, a.landmarks[mark(a.set.At(i).Addr)] = i, i
	return i
}

// walk returns the block that contains p, in the same run as block i.
func (a *Arena) walk(i blocks.Index, p cuda.DevicePtr) blocks.Index {
	for p < a.set.At(i).Addr {
		i = a.set.At(i).Prev
	}
	for p >= a.set.At(i).End() {
		i = a.set.At(i).Next
	}
	return i
}
