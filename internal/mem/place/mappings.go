package place

import (
	"slices"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
)

// A mapping is two or more runs of whole pages, mapped side by side at a second address.
//
// The boundary between the first run and the second is the seam, and every buffer in the mapping
// must cross it. So a mapping holds one buffer at a time, and a buffer that uses a page also uses
// all pages between that page and the seam. Other buffers may meanwhile use the rest of the
// mapping's pages, at other addresses.
type mapping struct {
	arena.Alias
	runs     []pages.Run
	lastUsed uint64
}

// Mappings are the stitched mappings over one range, kept for later requests.
type Mappings struct {
	Range     *pages.Range
	Addresses pages.Addresses
	index     *segments.Index[arena.Owner]
	// Permanent forbids dropping a mapping or exchanging a page, because a graph may use the
	// addresses of freed buffers. It may be set with no lock, as long as that happens before those
	// buffers are freed.
	Permanent atomic.Bool
	// Made counts the mappings ever made.
	Made int64

	mappings []*mapping // oldest first
	units    int        // in all mappings
	clock    uint64
	leaving  pages.Units // a scratch set for Forget, empty between calls
}

// The bounds on the mappings that are kept. Each mapped page costs host memory in the driver and
// room in the page tables. Each mapping adds a few nanoseconds to every miss.
const (
	maxMappings = 1024
	maxUnits    = 512 << 30 / unit
)

// Len returns the number of mappings.
func (s *Mappings) Len() int { return len(s.mappings) }

// find returns the oldest mapping in which the job fits, and the job's offset there, or nil. Taking the
// oldest makes a workload that repeats make the same choices each time, so it soon needs no new mapping.
func (s *Mappings) find(free *freeMap, j *Job) (_ *mapping, offset int64) {
	size := j.Size()
	for _, m := range s.mappings {
		if m.Size < size {
			continue
		}
		first := m.runs[0]
		seam := first.Size()
		offset = j.aligned(seam - min(free.below(first.End), seam))
		if m.holds(offset, size) && m.freeUpTo(free, offset+size) && (j.mostOnHost == 0 || s.bytesOnHost(m, offset, size) <= j.mostOnHost) {
			return m, offset
		}
	}
	return nil, 0
}

// findWhole returns the oldest mapping that has exactly the given number of units, all of them
// free, or nil.
func (s *Mappings) findWhole(free *freeMap, units int) *mapping {
	isTaken := func(run pages.Run) bool { return free.units.Count(run) < run.Len() }
	for _, m := range s.mappings {
		if m.Size == position(units) && !slices.ContainsFunc(m.runs, isTaken) {
			return m
		}
	}
	return nil
}

// holds reports whether a buffer at an offset would lie within the mapping, and cross its seam.
func (m *mapping) holds(offset, size int64) bool {
	seam := m.runs[0].Size()
	return offset < seam && offset+size > seam && offset+size <= m.Size
}

// freeUpTo reports whether all of the mapping is free from its seam to an offset.
func (m *mapping) freeUpTo(free *freeMap, offset int64) bool {
	left := offset - m.runs[0].Size()
	for i := 1; left > 0; i++ {
		run := m.runs[i]
		if free.above(run.Start) < min(left, run.Size()) {
			return false
		}
		left -= run.Size()
	}
	return true
}

// makeRoom drops idle mappings, least recently used first, until a new mapping of n units is within
// the bounds. It reports whether the new mapping may be added.
func (s *Mappings) makeRoom(n int) bool {
	poller := timeline.Poller{}
	for !s.Permanent.Load() && (len(s.mappings) >= maxMappings || s.units+n > maxUnits) {
		oldest := s.oldest(func(m *mapping) bool { return m.Idle(poller) })
		if s.Permanent.Load() { // set just now, so a graph may use the buffer last freed in oldest
			break
		}
		if oldest == nil {
			return s.askWholeDevice() && len(s.mappings) < maxMappings+maxMappings/2 && s.units+n <= maxUnits+maxUnits/2
		}
		s.drop(oldest)
		s.compact()
	}
	return true
}

func (s *Mappings) oldest(accept func(*mapping) bool) (oldest *mapping) {
	for _, m := range s.mappings {
		if (oldest == nil || m.lastUsed < oldest.lastUsed) && accept(m) {
			oldest = m
		}
	}
	return oldest
}

// askWholeDevice reports whether any mapping is busy until the whole device's work is known to have
// finished. If so, it records a context event, which can make hundreds of mappings idle at once. Nobody
// waits for the event. Instead makeRoom exceeds the bounds by up to half until the event has passed.
func (s *Mappings) askWholeDevice() bool {
	m := s.oldest(func(m *mapping) bool {
		past, freed := m.Past()
		return freed && past.NeedsWholeDevice()
	})
	if m == nil {
		return false
	}
	past, _ := m.Past()
	_ = past.Insist() // this fails during a capture, and a later miss tries again
	return true
}

// add maps runs side by side.
func (s *Mappings) add(runs []pages.Run) (*mapping, error) {
	size := sizeOf(runs)
	span, err := s.Addresses.Take(size, size)
	if err != nil {
		return nil, err
	}
	if err := s.Range.Alias(span.Addr, runs); err != nil {
		s.Addresses.Give(span)
		return nil, err
	}
	m := &mapping{runs: runs}
	m.Span = span
	s.index.Insert(&m.Segment)
	s.mappings, s.units, s.Made = append(s.mappings, m), s.units+pages.UnitsFor(size), s.Made+1
	return m, nil
}

func sizeOf(runs []pages.Run) (size int64) {
	for _, run := range runs {
		size += run.Size()
	}
	return size
}

// Forget removes from every mapping some whole pages whose work has finished. It also removes the
// parts of a mapping that lie farther from the seam than those pages. These parts need no fence of
// their own, because any buffer that used them also used the removed pages.
func (s *Mappings) Forget(bindings []pages.Binding) {
	if len(s.mappings) == 0 {
		return
	}
	for _, b := range bindings {
		s.leaving.Add(b.Run())
	}
	leaving := s.leaving
	for _, m := range s.mappings {
		first, second := m.runs[0], m.runs[1]
		if leaving.Has(first.End-1) || leaving.Has(second.Start) {
			s.drop(m)
			continue
		}
		s.trimEnd(m, leaving)
		s.trimStart(m, leaving)
	}
	for _, b := range bindings {
		s.leaving.Remove(b.Run())
	}
	s.compact()
}

func (s *Mappings) trimEnd(m *mapping, leaving pages.Units) {
	for i := 1; i < len(m.runs); i++ {
		for gone := range leaving.RunsIn(m.runs[i]) {
			rest := slices.Clone(m.runs[i:])
			rest[0].Start, m.runs[i].End = gone.Start, gone.Start
			m.runs = slices.DeleteFunc(m.runs[:i+1], func(run pages.Run) bool { return run.Len() == 0 })
			var span segments.Span
			m.Span, span = m.Split(sizeOf(m.runs))
			s.unmap(span, rest)
			return
		}
	}
}

func (s *Mappings) trimStart(m *mapping, leaving pages.Units) {
	rest := pages.Run{Start: m.runs[0].Start, End: m.runs[0].Start}
	for gone := range leaving.RunsIn(m.runs[0]) {
		rest.End = gone.End
	}
	if rest.Len() == 0 {
		return
	}
	s.index.Delete(&m.Segment)
	var span segments.Span
	span, m.Span = m.Split(rest.Size())
	m.runs[0].Start = rest.End
	s.index.Insert(&m.Segment)
	s.unmap(span, []pages.Run{rest})
}

// Close drops every mapping. All work must have finished.
func (s *Mappings) Close() {
	for _, m := range s.mappings {
		s.drop(m)
	}
	s.mappings = nil
}

// drop unmaps all of a mapping, which compact then takes off the list.
func (s *Mappings) drop(m *mapping) {
	s.index.Delete(&m.Segment)
	s.unmap(m.Span, m.runs)
	m.runs = nil
}

func (s *Mappings) unmap(span segments.Span, runs []pages.Run) {
	s.Range.Unalias(span.Addr, runs)
	s.Addresses.Give(span)
	s.units -= pages.UnitsFor(span.Size)
}

func (s *Mappings) compact() {
	s.mappings = slices.DeleteFunc(s.mappings, func(m *mapping) bool { return m.runs == nil })
}
