package fuzz

import (
	"context"
	"errors"
	"slices"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
)

var errBody = errors.New("the capture's body failed")

// capture runs the following steps, up to an end, as the body of a capture.
func (m *machine) capture(a args) {
	s, h := m.streams[a[1]], m.handles[a[2]]
	g := &graph{pool: h.pool, origin: s, born: m.next}
	body := func(scope *capture.Scope) error {
		if g.pool.asleep {
			m.failf("a capture began in a sleeping pool")
		}
		g.scope, g.open, m.graphs[a[0]], m.open = scope, true, g, append(m.open, g)
		g.enter(s)
		m.verify()
		m.runSteps(g)
		m.beforeEnd(g)
		m.beginStep()
		return m.endBody(g)
	}
	var err error
	if m.way() == "foreign" || g.pool.ordered {
		err = m.captureForeign(g, h, body)
	} else {
		err = m.captureOurs(g, h, body)
	}
	var succeeded bool
	switch {
	case g.pool.asleep:
		m.refused("a capture in a sleeping pool", err, alloc.ErrAsleep)
	case g.doom != nil:
		m.refused("a capture that went wrong", err, g.doom)
	case g.nccl && errors.Is(err, alloc.ErrUnsupported):
	default:
		succeeded = m.ok(err, alloc.ErrOutOfMemory)
		if succeeded && g.nccl && g.how != "unread" && m.pagesChange(g.pool) {
			m.failf("a capture with NCCL's kernel succeeded on pages that change")
		}
	}
	if g.open {
		m.leaveCapture(g, a[0], succeeded)
	}
}

func (m *machine) captureOurs(g *graph, h *handle, body func(*capture.Scope) error) (err error) {
	defer func() {
		if r := recover(); r == any(errBody) {
			err = errBody
		} else if r != nil {
			panic(r)
		}
	}()
	g.ours, err = capture.Run(context.Background(), g.origin.Stream, h.graphs, body)
	return err
}

// captureForeign captures by raw calls, as other code would.
func (m *machine) captureForeign(g *graph, h *handle, body func(*capture.Scope) error) (err error) {
	if g.foreign, err = capture.Announce(g.origin.Stream, h.graphs); err != nil {
		return err
	}
	g.hidden, m.hiddenLaunches = true, m.hiddenLaunches || g.origin.undeclared
	var made cuda.Graph
	defer func() {
		if g.exec == 0 { // it failed, or the device is lost
			_ = m.tryRaw(func(d cuda.Driver) error { return second(d.StreamEndCapture(g.origin.raw)) })
			if g.foreign.Close() != nil { // a fault, or a failed End has closed it
				_ = m.tryRaw(func(cuda.Driver) error { return g.foreign.Close() })
			}
		}
		if made != 0 {
			m.raw(func(d cuda.Driver) error { return d.GraphDestroy(made) })
		}
	}()
	m.raw(func(d cuda.Driver) error { return d.StreamBeginCapture(g.origin.raw, cuda.CaptureRelaxed) })
	err = body(g.foreign.Scope())
	m.raw(func(d cuda.Driver) (err error) {
		if made, err = d.StreamEndCapture(g.origin.raw); errors.Is(err, g.doom) {
			return nil
		}
		return err
	})
	switch {
	case g.doom != nil:
		return g.doom
	case g.how == "unread" && !slices.ContainsFunc(g.unnoted, func(b *buffer) bool { return !b.freed }):
		err = g.foreign.End(0)
	default:
		err = g.foreign.End(made)
	}
	if err == nil {
		m.raw(func(d cuda.Driver) (err error) {
			g.exec, err = cuda.InstantiateCaptured(d, made, g.origin.raw)
			return err
		})
		g.ready = m.recordRaw(g.origin)
	}
	return err
}

func (m *machine) end(a args) {
	g := m.graphs[a[0]]
	g.ending, g.how = true, m.way()
}

// endBody joins the forks, or goes wrong in the way that was asked for.
func (m *machine) endBody(g *graph) error {
	if g.how == "unjoined" && len(g.streams) > 1 && g.doom == nil {
		g.doom = cuda.ErrCaptureUnjoined
		m.raw(func(cuda.Driver) error { return m.dev.Fill(g.streams[1].raw, 0, 0, 0) })
		return nil
	}
	m.joinAll(g)
	switch {
	case g.doom != nil:
		return g.doom
	case g.how == "panic" && g.foreign == nil:
		g.doom = errBody
		panic(errBody)
	case g.how == "error":
		g.doom = errBody
		return errBody
	case g.how == "broken":
		g.doom = cuda.ErrCaptureInvalidated
		m.raw(func(d cuda.Driver) error {
			_ = d.StreamSynchronize(g.origin.raw) // fails, and breaks the capture
			return nil
		})
	}
	return nil
}

func (m *machine) leaveCapture(g *graph, slot int, succeeded bool) {
	for _, u := range g.uses {
		if !succeeded && !u.freed && !g.pool.ordered && (u.graph == g || slices.Contains(g.lasting, u.buffer)) {
			m.forget(u.buffer)
		}
	}
	g.leavePiece()
	g.validAt = g.pool.launches
	g.open, m.open = false, m.open[:len(m.open)-1]
	g.uses = slices.DeleteFunc(g.uses, func(u *graphUse) bool { return u.scratch })
	if !succeeded {
		m.graphs[slot] = nil
	}
}

func (g *graph) enter(s *stream) {
	s.graph, s.lane, g.streams = g, &line{}, append(g.streams, s)
}

func (g *graph) leavePiece() {
	for _, s := range g.streams {
		s.graph = nil
	}
	for _, u := range g.uses {
		u.past = nil
	}
	g.streams, g.debts = nil, nil
}

// link makes later wait for earlier, which is capturing.
func (m *machine) link(later, earlier *stream, byRawCalls bool) bool {
	if byRawCalls {
		m.raw(func(d cuda.Driver) error { return d.StreamWaitEvent(later.raw, m.recordRaw(earlier)) })
		return true
	}
	e, err := earlier.Record()
	return m.ok(err) && m.ok(later.Wait(e))
}

func (m *machine) fork(a args) {
	s, from, raw := m.streams[a[0]], m.streams[a[1]], m.way() == "raw"
	if m.link(s, from, raw) {
		from.graph.enter(s)
		from.graph.hidden = from.graph.hidden || raw
		s.lane.follow(from.lane.now())
	}
}

func (m *machine) join(a args) {
	if s, other := m.streams[a[0]], m.streams[a[1]]; s.graph == other.graph && m.link(s, other, m.way() == "raw") {
		s.lane.follow(other.lane.now())
	}
}

func (m *machine) joinAll(g *graph) {
	for _, s := range g.streams {
		if s != g.origin {
			m.link(g.origin, s, true)
		}
	}
}

// split has each launch check, between two pieces, the buffers that span them.
func (m *machine) split(a args) {
	g := m.graphs[a[0]]
	if g.foreign != nil {
		m.refused("splitting other code's capture", g.scope.Eager(nil), alloc.ErrUnsupported)
		return
	}
	var spanning []graphUse
	for _, u := range g.uses {
		if u.graph == g && !u.scratch {
			spanning = append(spanning, *u)
		}
	}
	m.joinAll(g)
	g.split = true
	err := g.scope.Eager(func(s alloc.Stream) error {
		if s != m.launching.Stream {
			m.failf("eager work got another stream than the launch's")
		}
		m.launchNested(g)
		return m.tryRaw(func(cuda.Driver) (err error) {
			for _, u := range spanning {
				err = errors.Join(err, m.dev.Check(m.launching.raw, u.addr, u.content.size, u.content.seed))
			}
			return err
		})
	})
	if !m.ok(err) {
		g.ending, g.doom = true, err
		g.leavePiece()
		return
	}
	g.leavePiece()
	g.enter(g.origin)
}

// launchNested is eager work of g that tries to launch its pool's graphs, on every stream.
func (m *machine) launchNested(g *graph) {
	for _, other := range m.graphs {
		for _, s := range m.streams {
			if other != nil && other.ours != nil && other.pool == g.pool && s.running() {
				m.refused("a launch in its own pool's eager work", other.ours.Launch(s.Stream), alloc.ErrBusy)
			}
		}
	}
}

func (m *machine) transient(a args) {
	if b := m.buffers[a[0]]; b.graph.foreign == nil {
		m.must(b.graph.scope.Transient(b.Buffer))
		b.transient = true
	}
}

func (m *machine) lasting(a args) {
	g, size := m.graphs[a[1]], sizes.bytes(a[2])
	m.beforeAlloc(g.origin, g.pool)
	got, err := g.scope.AllocLasting(size)
	if g.pool.ordered {
		m.refused("a lasting buffer in an ordered pool", err, alloc.ErrUnsupported)
		return
	}
	b := m.admit(a[0], got, err, size, g.origin, g.pool)
	if b == nil {
		return
	}
	g.lasting = append(g.lasting, b)
	g.use(use{buffer: b})
	if i := slices.IndexFunc(m.streams[:], (*stream).running); i >= 0 {
		m.writeNew(b, m.streams[i])
	}
}
