//go:build linux && cgo

package capi

import (
	"context"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/ctable"
)

type stream struct {
	ctable.Stream
	kind  string       // as the step "stream" names it, or "hidden" if gpumem never hears of it
	lease alloc.Stream // if it is lent by Go
	first *stream      // the first lease of a lent stream, since each gets the buffers that the last freed
	graph *graph       // the capture that it is in
}

func (s *stream) undeclared() bool { return s.Flags&ctable.UndeclaredUses != 0 }
func (s *stream) fleeting() bool   { return s.kind == "fleeting" || s.kind == "per-thread" }
func (s *stream) running() bool    { return s.graph == nil }
func (s *stream) isDefault() bool  { return s.kind == "legacy" || s.kind == "per-thread" }

// idle reports whether s is neither capturing nor running lent work.
func (m *machine) idle(s *stream) bool { return s.running() && (m.work == nil || m.work.origin != s) }

func (m *machine) newRawStream(ordinal int) (raw cuda.Stream) {
	m.raw(ordinal, func(d *sim.Driver) (err error) {
		raw, err = d.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
		return err
	})
	return raw
}

func (m *machine) destroyRaw(s *stream) {
	m.raw(s.Device, func(d *sim.Driver) error { return d.StreamDestroy(s.Handle) })
}

func (m *machine) hiddenOn(ordinal int) *stream {
	known := &m.devices[ordinal].known[0]
	if *known == nil {
		*known = &stream{Stream: ctable.Stream{Handle: m.newRawStream(ordinal), Device: ordinal}, kind: "hidden"}
		m.cleanups = append(m.cleanups, func() { m.destroyRaw(*known) })
	}
	return *known
}

func (m *machine) newStream(a args) bool {
	slot := vacant(m.streams[:], a[0])
	if slot == nil {
		return false
	}
	s := &stream{Stream: ctable.Stream{Device: m.ordinal(a[1])}, kind: m.step.word(2)}
	if m.way() == "undeclared" || s.kind == "per-thread" {
		s.Flags = ctable.UndeclaredUses
	}
	if s.kind == "lent" && !m.has(overGo) {
		s.kind = "plain"
	}
	switch d := &m.devices[s.Device]; s.kind {
	case "created":
		m.ok(func() (err error) {
			s.Stream, err = table.StreamCreate(s.Device)
			return err
		})
	case "lent":
		var options []alloc.StreamOption
		if s.undeclared() {
			options = append(options, alloc.UndeclaredUses())
		}
		s.lease = get(d.ofGo.Stream(context.Background(), options...))
		s.Handle = get(m.over.Lend(s.lease))
		s.Flags |= ctable.Announced
		if m.leased[s.Stream] == nil {
			m.leased[s.Stream] = s
		}
		s.first = m.leased[s.Stream]
	case "legacy", "per-thread":
		known := &d.known[1]
		if s.kind == "per-thread" {
			known, s.Handle = &d.known[2], cuda.StreamPerThread
		}
		if *known == nil {
			*known = s
		}
		s = *known
	default:
		s.Handle = m.newRawStream(s.Device)
		s.Flags |= map[string]uint32{"announced": ctable.Announced, "fleeting": ctable.Fleeting}[s.kind]
	}
	*slot = s
	return true
}

func (m *machine) retire(a args) bool {
	s := pick(m.streams[:], a[0], m.idle)
	if s != nil {
		m.retireStream(s, m.way())
	}
	return s != nil
}

// retireStream gives up a stream. The way "unsaid" destroys a fleeting one without notice, and
// "keep" goes on using one that the program has made.
func (m *machine) retireStream(s *stream, way string) {
	switch {
	case s.kind == "lent":
		m.ok(func() error { return m.over.TakeBack(s.lease) })
		must(s.lease.Release())
	case way != "unsaid" || !s.fleeting():
		if !m.ok(func() error { return table.StreamRetire(s.Stream) }) {
			return
		}
	}
	own := s.kind != "lent" && s.kind != "created"
	if way == "keep" && s.fleeting() {
		return
	}
	for b := range each(m.buffers[:]) {
		b.homeless = b.homeless || b.home == s
	}
	if way == "keep" && own {
		return
	}
	if vacate(m.streams[:], s); own && !s.isDefault() {
		m.destroyRaw(s)
	}
}

func (m *machine) addPeer(a args) bool {
	m.devices[a[0]].peer = m.ok(func() error { return table.AddPeer(a[0], 1-a[0]) })
	return true
}

func (m *machine) syncStream(a args) bool {
	s := pick(m.streams[:], a[0], (*stream).running)
	if s != nil {
		m.raw(s.Device, func(d *sim.Driver) error { return d.StreamSynchronize(s.Handle) })
	}
	return s != nil
}

func (m *machine) advance(a args) bool {
	s := pick(m.streams[:], a[0], (*stream).running)
	if s != nil {
		m.raw(s.Device, func(d *sim.Driver) error {
			d.Advance(s.Handle, 1+a[1])
			return nil
		})
	}
	return s != nil
}

func (m *machine) synchronize(a args) bool {
	ordinal := m.ordinal(a[0])
	if m.announcedOn(ordinal) {
		refused("synchronize during a capture", table.Synchronize(ordinal), ctable.Capture)
	} else {
		m.ok(func() error { return table.Synchronize(ordinal) })
	}
	return true
}
