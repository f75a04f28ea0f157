package fuzz

import (
	"context"
	"slices"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
)

// A stream is one lease, or a hidden stream.
type stream struct {
	alloc.Stream
	raw      cuda.Stream
	adopted  bool
	released bool
	way      string // that it was leased or adopted in
	stuck    bool   // it is held, and no step uses it
	own      line
	graph    *graph // set while it is capturing
	lane     *line

	hidden     bool    // the allocator never hears of it, so it has no lease
	twin       *stream // the hidden stream that steps use in its place
	undeclared bool    // it has alloc.UndeclaredUses
}

func (s *stream) legacy() bool { return s.raw == cuda.StreamLegacy }

// running reports whether there is a stream, and it can take eager work.
func (s *stream) running() bool { return s != nil && s.graph == nil && !s.stuck }

func (s *stream) line() *line {
	if s.graph != nil {
		return s.lane
	}
	return &s.own
}

type event struct {
	alloc.Event
	mark mark
}

var streamOptions = map[string][]alloc.StreamOption{
	"urgent": {alloc.Priority(-1)}, "collectives": {alloc.Collectives()}, "never-captured": {alloc.NeverCaptured()},
}

func (m *machine) optionsFor(slot int, way string) []alloc.StreamOption {
	if m.undeclaredIn(slot) {
		return append(slices.Clip(streamOptions[way]), alloc.UndeclaredUses())
	}
	return streamOptions[way]
}

func (m *machine) addStream(slot int, s *stream) {
	if m.streams[slot], s.undeclared = s, m.undeclaredIn(slot); s.undeclared {
		m.undeclared = append(m.undeclared, s.ID())
	}
}

func (m *machine) newRawStream() (raw cuda.Stream) {
	m.raw(func(d cuda.Driver) (err error) {
		raw, err = d.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
		return err
	})
	return raw
}

func (m *machine) countStreams(is func(*stream) bool) (n int) {
	for _, s := range m.streams {
		if s != nil && is(s) {
			n++
		}
	}
	return n
}

func (m *machine) lease(a args) { m.leaseInto(a[0], m.way()) }

func (m *machine) leaseInto(slot int, way string) {
	if m.has(twoStreams) && m.countStreams(func(s *stream) bool { return !s.adopted }) == 2 {
		return
	}
	leased, err := m.a.Stream(context.Background(), m.optionsFor(slot, way)...)
	if !m.ok(err) {
		return
	}
	s := &stream{Stream: leased, way: way}
	m.raw(func(cuda.Driver) error { return s.Do(func(raw cuda.Stream) error { s.raw = raw; return nil }) })
	if m.countStreams(func(other *stream) bool { return other.raw == s.raw }) > 0 {
		m.failf("a stream was leased twice")
	}
	m.addStream(slot, s)
}

func (m *machine) adopt(a args) {
	s := &stream{raw: cuda.StreamLegacy, adopted: true, way: m.way()}
	if m.way() != "legacy" {
		s.raw = m.newRawStream()
	} else if m.countStreams((*stream).legacy) > 0 {
		return
	}
	var err error
	if s.Stream, err = m.a.Adopt(s.raw, m.optionsFor(a[0], m.way())...); m.ok(err) {
		m.addStream(a[0], s)
	} else {
		m.destroyAdopted(s)
	}
}

func (m *machine) destroyAdopted(s *stream) {
	if s.adopted && !s.legacy() {
		m.raw(func(d cuda.Driver) error { return d.StreamDestroy(s.raw) })
	}
}

func (m *machine) release(a args) {
	if s := m.streams[a[0]]; m.ok(s.Release()) {
		s.released, m.streams[a[0]] = true, nil
		m.stale.streams = append(m.stale.streams, s.Stream)
		m.destroyAdopted(s)
	}
}

func (m *machine) record(a args) {
	s := m.streams[a[1]]
	if e, err := s.Record(); m.ok(err) {
		m.events[a[0]] = &event{e, s.own.now()}
	}
}

func (m *machine) wait(a args) {
	switch s, e := m.streams[a[0]], m.events[a[1]]; {
	case !m.ok(s.Wait(e.Event)):
	case s.graph != nil:
		s.graph.launches.follow(e.mark)
	default:
		s.own.follow(e.mark)
	}
}

func (m *machine) await(a args) {
	e := m.events[a[0]]
	if m.way() == "poll" {
		if done, err := e.Done(); m.ok(err) && done {
			m.host.follow(e.mark)
		}
	} else if m.ok(e.Wait(context.Background())) {
		m.host.follow(e.mark)
	}
}

func (m *machine) sync(a args) {
	if s := m.streams[a[0]]; m.ok(s.Sync(context.Background())) {
		m.host.follow(s.own.now())
	}
}

// advance lets the simulated device run some of a stream's work. A GPU needs no
// leave, so there it does the opposite, and stalls the stream for a moment.
func (m *machine) advance(a args) {
	s := m.streams[a[0]]
	m.delayOnGPU(s, a[1]+1)
	if m.dev.Sim != nil {
		m.raw(func(cuda.Driver) error { m.dev.Sim.Advance(s.raw, a[1]+1); return nil })
	}
}

// delayOnGPU holds a stream for so many quarters of a millisecond, so that a missing wait shows.
func (m *machine) delayOnGPU(s *stream, quarters int) {
	if m.dev.Sim == nil && *stalls {
		time.AfterFunc(time.Duration(quarters)*250*time.Microsecond, m.dev.Hold(s.raw))
	}
}

func (m *machine) finish(args) {
	if m.dev.Sim != nil {
		m.dev.Sim.Finish()
	}
}

// anyRunning returns a stream for the checks that follow a script.
func (m *machine) anyRunning() *stream {
	if m.countStreams(func(*stream) bool { return true }) == 0 {
		m.leaseInto(0, "")
	}
	return m.streams[slices.IndexFunc(m.streams[:], func(s *stream) bool { return s != nil })]
}

// intrude has other code capture a stream with no announcement, while another stream works.
func (m *machine) intrude(a args) {
	s, other, b := m.streams[a[0]], m.streams[a[1]], m.buffers[a[2]]
	if s == other || s.way == "never-captured" {
		return
	}
	m.do(s, func() error { return m.dev.Driver.StreamBeginCapture(s.raw, cuda.CaptureRelaxed) })
	defer m.raw(func(d cuda.Driver) error {
		var made cuda.Graph
		end := func(raw cuda.Stream) (err error) {
			made, err = d.StreamEndCapture(raw)
			return err
		}
		if err := s.Do(end); err != nil {
			_ = end(s.raw) // the device may be lost
			return err
		}
		return d.GraphDestroy(made)
	})
	m.refused("Alloc in an unannounced capture", second(s.Alloc(1)), alloc.ErrForeignCapture)
	m.refused("On in an unannounced capture", second(b.On(s.Stream)), alloc.ErrForeignCapture)
	if capturing, err := s.Capturing(); m.ok(err) && !capturing {
		m.failf("Capturing denies an unannounced capture")
	}
	m.must(b.Free())
	m.forget(b)
	if got, err := other.Alloc(sizes.bytes(a[3])); m.ok(err, alloc.ErrOutOfMemory) {
		m.must(got.Free())
	}
	m.ok(second(m.a.Trim(0)))
}
