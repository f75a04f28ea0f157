package place

import (
	"math/bits"
	"slices"

	"github.com/gpumem/gpumem/internal/arena"
	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/segments"
)

// Mapping is slots of a range, in order at an alias. A buffer starts in its
// first slot; what it does not use may meanwhile be anybody's.
type Mapping struct {
	arena.Alias
	Slots    []int
	lastUsed uint64
}

// Addresses is where mappings get their addresses.
type Addresses interface {
	Take(need, want int64) (segments.Span, error)
	Give(segments.Span)
}

// Mappings are the stitched mappings over one range, kept for later requests.
type Mappings struct {
	Range     *pages.Range
	Addresses Addresses
	Index     *segments.Index[arena.Owner]
	// Permanent keeps every mapping, as a graph's addresses need.
	Permanent bool
	// Made counts the mappings ever made.
	Made int64

	mappings []*Mapping // oldest first
	slots    int        // in all mappings
	clock    uint64
}

// The bounds on kept mappings. Each mapped page costs host memory in the driver
// and 64 bytes of page table, and each mapping a few nanoseconds on every miss.
const (
	maxMappings = 1024
	maxSlots    = 1 << 15
)

// Len returns the number of mappings.
func (s *Mappings) Len() int { return len(s.mappings) }

// Find returns the oldest mapping that has n usable units in a row, of which the
// first head are at the end of its first slot, or nil. A workload that repeats
// thus repeats its choices, and soon needs no new one.
func (s *Mappings) Find(usable pages.Units, n int) (_ *Mapping, head int) {
	for _, m := range s.mappings {
		if len(m.Slots)*pages.UnitsPerPage < n {
			continue
		}
		head = bits.LeadingZeros8(^usable.Slot(m.Slots[0]))
		have := head
		for i := 1; head > 0 && have < n && i < len(m.Slots); i++ {
			units := bits.TrailingZeros8(^usable.Slot(m.Slots[i]))
			if have += units; units < pages.UnitsPerPage {
				break
			}
		}
		if have >= n {
			s.clock++
			m.lastUsed = s.clock
			return m, head
		}
	}
	return nil, 0
}

// MakeRoom drops the least recently used idle mappings until one of n slots is
// within the bounds, and reports whether it is.
func (s *Mappings) MakeRoom(n int) bool {
	for !s.Permanent && (len(s.mappings) >= maxMappings || s.slots+n > maxSlots) {
		var oldest *Mapping
		for _, m := range s.mappings {
			if (oldest == nil || m.lastUsed < oldest.lastUsed) && m.Idle() {
				oldest = m
			}
		}
		if oldest == nil {
			return false
		}
		s.truncate(oldest, 0)
		s.compact()
	}
	return true
}

// Make maps slots side by side.
func (s *Mappings) Make(slots []int) (*Mapping, error) {
	size := int64(len(slots)) * pages.PageSize
	span, err := s.Addresses.Take(size, size)
	if err != nil {
		return nil, err
	}
	if err := s.Range.Alias(span.Addr, slots); err != nil {
		s.Addresses.Give(span)
		return nil, err
	}
	s.clock++
	m := &Mapping{Slots: slots, lastUsed: s.clock}
	m.Span = span
	s.Index.Insert(&m.Segment)
	s.mappings, s.slots, s.Made = append(s.mappings, m), s.slots+len(slots), s.Made+1
	return m, nil
}

// Forget cuts each mapping short before its first slot that is wholly in
// leaving, whose work has finished. That needs no fence of its own: whatever
// used a later slot of the mapping used that one too.
func (s *Mappings) Forget(leaving pages.Units) {
	for _, m := range s.mappings {
		if at := slices.IndexFunc(m.Slots, leaving.HasSlot); at >= 0 {
			s.truncate(m, at)
		}
	}
	s.compact()
}

// Close drops every mapping. All work must have finished.
func (s *Mappings) Close() {
	for _, m := range s.mappings {
		s.truncate(m, 0)
	}
	s.mappings = nil
}

func (s *Mappings) truncate(m *Mapping, n int) {
	if n == 0 {
		s.Index.Delete(&m.Segment)
	}
	var rest segments.Span
	m.Span, rest = m.Split(int64(n) * pages.PageSize)
	s.Range.Unalias(rest.Addr, m.Slots[n:])
	s.Addresses.Give(rest)
	s.slots -= len(m.Slots) - n
	m.Slots = m.Slots[:n]
}

func (s *Mappings) compact() {
	s.mappings = slices.DeleteFunc(s.mappings, func(m *Mapping) bool { return len(m.Slots) == 0 })
}
