//go:build linux && cgo

package capi

import (
	"context"
	"errors"
	"slices"

	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/testing/ctable"
)

// A graph is a capture and what it makes, or else a call of lent work.
type graph struct {
	order
	kind     string // announced, unannounced, recorded, lent or Go's
	id       uint64
	exec     cuda.GraphExec
	pool     *pool
	standIns map[*pool]*pool // for the named pools of an unannounced capture
	origin   *stream
	born     uint32
	uses     []*use
	outlived []*buffer // those that were freed during its capture, which it may keep too
	follows  []access  // its stream's work up to the capture's end, which a launch by the program must follow
	launches []access

	open, ending, failed bool
}

// A use is what a graph does to one buffer.
type use struct {
	*buffer
	assumes bool // it checks the bytes from before the launch
	writes  bool
}

func (g *graph) use(b *buffer) *use {
	if i := slices.IndexFunc(g.uses, func(u *use) bool { return u.buffer == b }); i >= 0 {
		return g.uses[i]
	}
	g.uses = append(g.uses, &use{buffer: b})
	return g.uses[len(g.uses)-1]
}

// keeps reports whether b, which g uses, stays in place when it is freed.
func (g *graph) keeps(b *buffer) bool {
	if b.recycled && b.home.Device != g.origin.Device && slices.Contains(g.outlived, b) {
		return false
	}
	return g.kind == "recorded" && !b.transient || g.kind == "announced" && b.pool != g.pool && !g.pool.rewound
}

func (g *graph) standInFor(m *machine, named *pool) *pool {
	if named == nil {
		return g.pool
	}
	if g.standIns[named] == nil {
		g.standIns[named] = &pool{kind: ctable.GraphPool, device: named.device, named: named}
		m.allPools = append(m.allPools, g.standIns[named])
	}
	return g.standIns[named]
}

// ordered returns the pools whose accesses the program orders with g's launches.
func (g *graph) ordered() (pools []*pool) {
	if g.kind != "recorded" {
		pools = append(pools, g.pool)
	}
	for _, p := range g.standIns {
		pools = append(pools, p)
	}
	return pools
}

func (m *machine) anyOpen() bool {
	return m.work != nil || pick(m.graphs[:], 0, func(g *graph) bool { return g.open }) != nil
}

// announcedOn reports whether a device has an open capture that gpumem was told of.
func (m *machine) announcedOn(ordinal int) bool {
	on := func(g *graph) bool {
		return g != nil && g.open && g.kind != "lent" && g.kind != "unannounced" && g.origin.Device == ordinal
	}
	return on(m.work) || pick(m.graphs[:], 0, on) != nil
}

// besideCaptures returns the error of a call that a capture may stand in the way of. gpumem
// may not have seen the end of one that nobody announced.
func (m *machine) besideCaptures() []error {
	if m.anyOpen() || pick(m.graphs[:], 0, func(g *graph) bool { return g.kind == "unannounced" }) != nil || m.unseenEnd {
		return []error{ctable.Capture}
	}
	return nil
}

// ifCapturing returns the error of a call that may have to follow the earlier work of a stream
// which is capturing now, and so can take no event.
func (m *machine) ifCapturing() []error {
	if pick(m.streams[:], 0, func(s *stream) bool { return !s.running() }) != nil {
		return []error{ctable.Capture}
	}
	return nil
}

// joins reports whether s may take part in a capture of some kind.
func (m *machine) joins(s *stream, kind string) bool {
	return m.idle(s) && !s.isDefault() && (kind != "unannounced" || s.undeclared() && s.Flags&ctable.Announced == 0) && (kind != "recorded" || !s.fleeting())
}

func (m *machine) capture(a args) bool {
	g := &graph{kind: "announced", born: m.nextSerial(), open: true}
	if m.way() == "unannounced" {
		g.kind, g.standIns = m.way(), map[*pool]*pool{}
	} else if g.pool = pick(m.pools[:], a[2], func(p *pool) bool { return p.kind == ctable.GraphPool && !m.capturesInto(p) }); g.pool == nil {
		return false
	}
	slot := vacant(m.graphs[:], a[0])
	s := pick(m.streams[:], a[1], func(s *stream) bool { return m.joins(s, g.kind) && (g.pool == nil || g.pool.device == s.Device) })
	if slot == nil || s == nil {
		return false
	}
	begin := func() {
		m.raw(s.Device, func(d *sim.Driver) error { return d.StreamBeginCapture(s.Handle, cuda.CaptureGlobal) })
	}
	if g.kind == "unannounced" {
		g.pool = &pool{kind: ctable.GraphPool, device: s.Device}
		m.allPools = append(m.allPools, g.pool)
		begin()
		get(table.Alloc(s.Stream, 0, 0, 0)) // until gpumem has seen the capture, a shortage may break it
	} else {
		m.ok(func() (err error) {
			g.id, err = table.CaptureBegin(s.Stream, g.pool.id)
			return err
		})
		m.newID(g.id)
		begin()
	}
	*slot, g.origin, s.graph = g, s, g
	hurry()
	return true
}

// hurry keeps a request that lacks memory from waiting long for a capture, which only the
// script's own thread could move on.
func hurry() {
	for _, a := range current.Load().Allocators() {
		(*core.Allocator)(a).Heap().Inspect(func(st *heap.State) { st.Miniaturize(0) })
	}
}

func (m *machine) capturesInto(p *pool) bool {
	return pick(m.graphs[:], 0, func(g *graph) bool { return g.open && g.pool == p }) != nil
}

func (m *machine) fork(a args) bool {
	g := pick(m.graphs[:], a[1], func(g *graph) bool { return g.open })
	s := pick(m.streams[:], a[0], func(s *stream) bool { return g != nil && m.joins(s, g.kind) && s.Device == g.origin.Device })
	if s != nil {
		m.waitFor(s, []access{m.accessed(g.origin)}, true)
		s.graph = g
	}
	return s != nil
}

// join ends the forks of g, and its part in every stream.
func (m *machine) join(g *graph) {
	for s := range each(m.streams[:]) {
		if s.graph == g {
			m.waitFor(g.origin, []access{m.accessed(s)}, true)
			s.graph = nil
		}
	}
}

func (m *machine) end(a args) bool {
	g := pick(m.graphs[:], a[0], func(g *graph) bool { return g.open && g != m.work })
	switch {
	case g != nil:
		m.endCapture(g, m.way() == "failed")
	case m.work != nil:
		m.work.ending, m.work.failed = true, m.way() == "failed"
	}
	return g != nil || m.work != nil
}

func (m *machine) endCapture(g *graph, failed bool) {
	m.join(g)
	g.open = false
	var made cuda.Graph
	m.raw(g.origin.Device, func(d *sim.Driver) (err error) {
		if made, err = d.StreamEndCapture(g.origin.Handle); err != nil {
			failf("a capture was broken: %w", err)
		}
		g.exec, err = d.GraphInstantiate(made)
		return err
	})
	if told := made; g.kind == "announced" {
		if failed {
			told = 0
		}
		failed = !m.last(func() error { return table.CaptureEnd(g.id, told) }, m.ifCapturing()...) || failed || g.pool.opens == 0
	}
	g.follows = []access{m.accessed(g.origin)}
	m.raw(g.origin.Device, func(d *sim.Driver) error { return d.GraphDestroy(made) })
	if failed {
		m.finishGraph(g)
	}
}

// runWork returns the function that runs the next steps inside gpumem, and one to call afterwards.
func (m *machine) runWork(g *graph) (work ctable.Work, rethrow func()) {
	var found error
	work = func() ctable.Status {
		m.work, m.inCall, g.open = g, false, true
		if g.kind == "recorded" {
			g.origin.graph = g
		}
		found = caught(func() {
			hurry()
			m.runSteps()
			m.join(g)
		})
		m.work, m.inCall, g.open = nil, true, false
		if found != nil || g.failed {
			return ctable.Other
		}
		return 0
	}
	return work, func() {
		if m.inCall = false; found != nil {
			panic(finding{found})
		}
	}
}

// scratchFor picks a scratch pool and a stream for it.
func (m *machine) scratchFor(kind string, streamSlot, poolSlot int) *graph {
	p := pick(m.pools[:], poolSlot, func(p *pool) bool { return p.kind == ctable.ScratchPool && !p.asleep })
	s := pick(m.streams[:], streamSlot, func(s *stream) bool {
		return p != nil && m.lasts(s) && s.Device == p.device && (kind == "lent" && !s.undeclared() || kind == "recorded" && !s.isDefault())
	})
	if s == nil || m.work != nil {
		return nil
	}
	return &graph{kind: kind, pool: p, origin: s, born: m.nextSerial()}
}

// callWork makes a call that runs work, and reports whether it succeeded. Otherwise all that
// the work allocated from its pool has been freed.
func (m *machine) callWork(g *graph, call func(ctable.Work) error) bool {
	work, rethrow := m.runWork(g)
	faulted, err := m.exposed(func() error { return call(work) })
	rethrow()
	if g.failed {
		refused("work that fails", err, ctable.Other)
	} else if err != nil && !faulted && !isOneOf(err, append(m.ifShort(g.pool.device, g.pool, g.pool.footprint()), m.ifCapturing()...)...) {
		failf("unexpected error of %s work: %w", g.kind, err)
	}
	for b := range each(m.buffers[:]) {
		if b.pool == g.pool && b.seed > g.born && (err != nil || g.kind == "lent" && b.graph == g && !b.transient) {
			m.forget(b)
		}
	}
	return err == nil
}

func (m *machine) record(a args) bool {
	g, slot := m.scratchFor("recorded", a[1], a[2]), vacant(m.graphs[:], a[0])
	if g == nil || slot == nil {
		return false
	}
	*slot = g
	if m.callWork(g, func(work ctable.Work) (err error) {
		g.id, err = table.GraphRecord(g.origin.Stream, g.pool.id, work)
		return err
	}) {
		m.newID(g.id)
		for b := range each(m.buffers[:]) {
			if b.graph == g { // an output may lie where the graph had scratch, even if no node names it
				g.use(b)
			}
		}
	} else {
		m.forgetGraph(g)
	}
	return true
}

func (m *machine) lend(a args) bool {
	g := m.scratchFor("lent", a[0], a[1])
	if g != nil {
		m.callWork(g, func(work ctable.Work) error {
			return table.Lend(g.origin.Stream, g.pool.id, func() ctable.Status {
				g.pool.latest = g
				return work()
			})
		})
	}
	return g != nil
}

// goCapture runs the next steps while the Go program captures on a stream of its own.
func (m *machine) goCapture(a args) bool {
	if m.over == nil || m.work != nil {
		return false
	}
	g := &graph{kind: "Go's", origin: &stream{Stream: ctable.Stream{Device: m.ordinal(a[0])}}}
	ofGo := m.devices[g.origin.Device].ofGo
	s, p := get(ofGo.Stream(context.Background())), get(capture.NewPool(ofGo, "Go's"))
	work, rethrow := m.runWork(g)
	made, err := capture.Run(context.Background(), s, p, func(*capture.Scope) error {
		_ = work() // Go's capture goes on even if the script calls it failed
		m.inCall = false
		return nil
	})
	if rethrow(); err != nil {
		failf("Go's capture was broken: %w", err)
	}
	must(errors.Join(made.Close(), p.Close(), s.Release()))
	return true
}

func (m *machine) transient(a args) bool {
	b := pick(m.buffers[:], a[0], func(b *buffer) bool { return m.work != nil && b.graph == m.work })
	if b != nil {
		b.transient = m.ok(func() error { return table.Transient(b.addr) })
	}
	return b != nil
}

func (m *machine) launchable(g *graph) bool {
	return !g.open && !g.pool.asleep && (m.work == nil || m.work.pool != g.pool) && !slices.ContainsFunc(g.uses, func(u *use) bool {
		return u.asleep() || u.assumes && !u.filled || u.freed && u.graph != g && !g.keeps(u.buffer)
	})
}

func (m *machine) launch(a args) bool {
	g := pick(m.graphs[:], a[0], m.launchable)
	s := pick(m.streams[:], a[1], func(s *stream) bool {
		return g != nil && m.idle(s) && s.Device == g.origin.Device && (g.kind != "recorded" || m.lasts(s))
	})
	if s == nil {
		return false
	}
	for _, u := range g.uses {
		if u.pool != nil && u.pool.kind == ctable.ScratchPool && s.fleeting() {
			return false
		}
	}
	for _, u := range g.uses {
		if u.graph != g && u.pool != g.pool && !g.keeps(u.buffer) && !m.declare(u.buffer, s) {
			return true
		}
		if !u.transient { // gpumem makes the launch wait for its readers
			m.waitFor(s, m.eager.past[u.buffer], u.writes || u.graph == g)
			m.waitFor(s, u.pool.launches(), true)
		}
	}
	m.waitFor(s, g.follows, true)
	for _, p := range g.ordered() {
		m.waitFor(s, p.accesses, true)
	}
	if g.kind == "recorded" {
		allowed := m.ifCapturing()
		if slices.ContainsFunc(g.outlived, (*buffer).asleep) {
			allowed = append(allowed, ctable.Asleep)
		}
		if !m.ok(func() error { return table.GraphLaunch(g.id, s.Stream) }, allowed...) {
			return true
		}
		g.pool.latest = g
	} else {
		m.raw(s.Device, func(d *sim.Driver) error { return d.GraphLaunch(g.exec, s.Handle) })
	}
	m.launched(g, m.accessed(s))
	return true
}

// launched notes a launch. In a graph pool it may overwrite any buffer that is younger than its capture.
func (m *machine) launched(g *graph, launch access) {
	g.launches = latest(g.launches, launch)
	for _, p := range g.ordered() {
		p.accesses, p.launched = latest(p.accesses, launch), []access{launch}
		for _, b := range p.buffers {
			b.filled = b.filled && b.seed < g.born
		}
	}
	for _, u := range g.uses {
		launch.write = u.writes || u.graph == g
		m.eager.note(u.buffer, launch)
		if u.filled = u.filled && u.graph != g || u.writes; u.pool != nil {
			u.pool.accesses = latest(u.pool.accesses, launch)
		}
	}
}

func (m *machine) finish(a args) bool {
	g := pick(m.graphs[:], a[0], func(g *graph) bool { return !g.open && g != m.work })
	if g != nil {
		m.finishGraph(g)
	}
	return g != nil
}

func (m *machine) finishGraph(g *graph) {
	switch g.kind {
	case "recorded":
		m.last(func() error { return table.GraphClose(g.id) })
	case "announced":
		m.await(g.launches)
		table.GraphFinished(g.id)
	}
	m.forgetGraph(g)
}

// forgetGraph destroys a graph, whose launches may still be queued.
func (m *machine) forgetGraph(g *graph) {
	vacate(m.graphs[:], g)
	m.letGo, m.unseenEnd = true, m.unseenEnd || g.kind == "unannounced"
	if g.id != 0 {
		m.stale = append(m.stale, g.id)
	}
	if g.exec != 0 {
		m.raw(g.origin.Device, func(d *sim.Driver) error { return d.GraphExecDestroy(g.exec) })
	}
}
