package fuzz

import (
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/heap"
)

// A line is a sequence of accesses: a lease's, or its part in a piece of a capture.
type line struct {
	ticks int
	// follows has what the allocator's own events and waits put before the line's
	// next access. The program adds no wait for those, which puts them to the test.
	follows map[*line]int
}

// A mark is the point after a line's first so many accesses.
type mark struct {
	line *line
	tick int
}

func (l *line) now() mark { return mark{l, l.ticks} }

func (l *line) follow(k mark) {
	if l.follows == nil {
		l.follows = map[*line]int{}
	}
	l.follows[k.line] = max(l.follows[k.line], k.tick)
}

func (l *line) isAfter(k mark) bool { return k.line == l || l.follows[k.line] >= k.tick }

// An access is a kernel or launch that touched a buffer, with a raw event behind
// it that the allocator knows nothing of.
type access struct {
	mark
	raw        cuda.Stream
	event      cuda.Event
	write      bool
	undeclared bool  // the allocator was not told of it
	launch     *pool // set for a launch, which the pool's later ones follow unasked
}

type accesses []access

// waitFor makes s wait for those of past that conflict with an access and are not
// excused.
func (m *machine) waitFor(s *stream, past accesses, write bool, excused func(access) bool) {
	for _, old := range past {
		if (write || old.write) && !s.line().isAfter(old.mark) && !m.host.isAfter(old.mark) && (excused == nil || !excused(old)) {
			m.raw(func(d cuda.Driver) error { return d.StreamWaitEvent(s.raw, old.event) })
		}
	}
}

// seal ends the stream's epoch, as a miss elsewhere may at any time. The allocator's fences so
// far then leave the stream's next kernel out.
func (s *stream) seal() { _ = heap.Stream(s.Stream).Entry().Line.Now().Seal() }

func (m *machine) recordRaw(s *stream) (e cuda.Event) {
	m.raw(func(d cuda.Driver) (err error) {
		if e, err = d.EventCreate(cuda.EventDisableTiming); err != nil {
			return err
		}
		m.rawEvents = append(m.rawEvents, e)
		return d.EventRecord(e, s.raw)
	})
	return e
}

// accessed returns the access that was just queued on s.
func (m *machine) accessed(s *stream) access {
	s.line().ticks++
	return access{mark: s.line().now(), raw: s.raw, event: m.recordRaw(s)}
}

// add adds an access that follows all that it conflicts with.
func (past accesses) add(a access, write bool) accesses {
	a.write = write
	return append(slices.DeleteFunc(past, func(old access) bool { return write || !old.write && old.line == a.line }), a)
}

// A use is one buffer of a kernel or copy.
type use struct {
	*buffer
	write      bool
	undeclared bool
}

// read and written return a use on s, which reaches b in one of the ways of reach.
func (b *buffer) read(s *stream, way string) use    { return use{b, false, b.hides(s, way)} }
func (b *buffer) written(s *stream, way string) use { return use{b, true, b.hides(s, way)} }

// launchKernel queues one of the program's own kernels on s.
func (m *machine) launchKernel(s *stream, kernel func() error, uses ...use) {
	m.raw(func(cuda.Driver) error {
		m.inOrder(s, func() { m.queue(s, kernel) }, uses)
		return nil
	})
}

// queue makes driver calls on s. The caller is inside raw.
func (m *machine) queue(s *stream, calls func() error) {
	if m.has(bareHandles) || s.hidden {
		m.must(calls())
	} else {
		m.do(s, calls)
	}
}

func (m *machine) do(s *stream, calls func() error) {
	m.raw(func(cuda.Driver) error { return s.Do(func(cuda.Stream) error { return calls() }) })
}

// inOrder runs work, which queues something on s, after the conflicting accesses.
func (m *machine) inOrder(s *stream, work func(), uses []use) {
	past := func(u use) *accesses {
		if s.graph != nil {
			return &s.graph.use(u).past
		}
		return &u.past
	}
	for _, u := range uses {
		m.waitFor(s, *past(u), u.write, nil)
	}
	work()
	a := m.accessed(s)
	for _, u := range uses {
		a.undeclared = u.undeclared
		*past(u) = past(u).add(a, u.write)
	}
}
