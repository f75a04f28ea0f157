package place

import (
	"slices"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
)

// A mapping is two or more runs of whole pages, side by side at an alias.
//
// Every buffer there crosses the seam between the first run and the second. So there is
// one at a time, and whichever has used a page has also used all from there to the seam.
// What the buffer does not use may meanwhile be anybody's.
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
	// Permanent keeps every mapping and page, as a graph's addresses need. It may be set
	// with no lock, before the buffers that need it are freed.
	Permanent atomic.Bool
	// Made counts the mappings ever made.
	Made int64

	mappings []*mapping // oldest first
	units    int        // in all mappings
	clock    uint64
	leaving  pages.Units // empty between calls of Forget, which reuses it
}

// The bounds on kept mappings. Each mapped page costs host memory in the driver and
// room in the page tables, and each mapping a few nanoseconds on every miss.
const (
	maxMappings = 1024
	maxUnits    = 512 << 30 / unit
)

// Len returns the number of mappings.
func (s *Mappings) Len() int { return len(s.mappings) }

// find returns the oldest mapping in which the job fits, and where it starts there, or
// nil. A workload that repeats thus repeats its choices, and soon needs no new one.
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

// findWhole returns the oldest mapping that has just so many units, all of them free, or nil.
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

// makeRoom drops the least recently used idle mappings until one of n units is
// within the bounds, and reports whether it may be added.
func (s *Mappings) makeRoom(n int) bool {
	poller := timeline.Poller{}
	for !s.Permanent.Load() && (len(s.mappings) >= maxMappings || s.units+n > maxUnits) {
		oldest := s.oldest(func(m *mapping) bool { return m.Idle(poller) })
		if s.Permanent.Load() { // it was set just now, and oldest may have been freed since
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

// askWholeDevice records a context event if the oldest mappings wait for the whole device, and
// reports whether they do. One event makes hundreds of them idle. Nobody waits for it: the
// bounds give way until it has passed.
func (s *Mappings) askWholeDevice() bool {
	m := s.oldest(func(m *mapping) bool {
		past, freed := m.Past()
		return freed && past.NeedsWholeDevice()
	})
	if m == nil {
		return false
	}
	past, _ := m.Past()
	_ = past.Insist() // during a capture, a later miss asks again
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

// Forget takes out of the mappings some whole pages whose work has finished, along with
// all that lies beyond them as seen from the seam. That needs no fence of its own:
// whatever used a page beyond them used them too.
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
