package fuzz

import (
	"slices"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
)

// A graph is a capture and what it made. It has one of ours and foreign.
type graph struct {
	ours    *capture.Graph
	foreign *capture.Foreign
	exec    cuda.GraphExec // a foreign one's
	ready   cuda.Event     // after a foreign one's capture or latest launch

	pool        *pool
	origin      *stream
	born        int // the step
	uses        []*graphUse
	lasting     []*buffer
	launches    line // what they follow unasked
	validAt     int  // the count of its pool's launches at its own last, or at its capture's end
	kept        *keptPool
	split, nccl bool
	lent        bool // it stands for lent work

	// These describe the capture.
	open    bool
	scope   *capture.Scope
	streams []*stream // those in the current piece, the origin first
	hidden  bool      // one of them began capturing by raw calls
	unnoted []*buffer // those whose use shows only in the nodes
	debts   debts     // in the current piece
	ending  bool
	how     string
	doom    error // what it must fail with
}

// A graphUse is all that a graph does to one buffer.
type graphUse struct {
	*buffer
	write, scratch bool
	// assumed is what a launch must find in the buffer, since the graph's checks
	// have their seeds built in. content is what it leaves, if it writes.
	assumed, content content
	past             accesses // in the current piece
}

func (g *graph) use(u use) *graphUse {
	i := slices.IndexFunc(g.uses, func(old *graphUse) bool { return old.buffer == u.buffer })
	if i < 0 {
		i, g.uses = len(g.uses), append(g.uses, &graphUse{buffer: u.buffer})
	}
	g.uses[i].write = g.uses[i].write || u.write
	return g.uses[i]
}

// holds reports whether it is for the allocator to keep b while the graph uses it.
func (g *graph) holds(b *buffer) bool { return b.graph != g && (!b.ordered() || b.pool != g.pool) }

// overwritten reports whether another graph's launch has surely spoiled its transient outputs.
func (g *graph) overwritten() bool { return g.validAt != g.pool.launches }

// assume is told that the graph is about to read b.
func (g *graph) assume(b *buffer) {
	if u := g.use(use{buffer: b}); !u.write && u.assumed.size == 0 {
		u.assumed, u.content = b.content, b.content
	}
}

func (m *machine) countGraphs(is func(*graph) bool) (n int) {
	for _, g := range m.graphs {
		if g != nil && is(g) {
			n++
		}
	}
	return n
}

func (m *machine) launch(a args) {
	g, s := m.graphs[a[0]], m.streams[a[1]]
	if g.pool.asleep || g.kept != nil && g.kept.pool.asleep || slices.ContainsFunc(g.uses, func(u *graphUse) bool { return u.asleep() }) {
		if g.ours != nil {
			m.refused("a launch that uses a sleeping pool", g.ours.Launch(s.Stream), alloc.ErrAsleep)
		}
		return
	}
	if slices.ContainsFunc(g.uses, func(u *graphUse) bool { return u.bare() }) {
		return
	}
	var allowed []error // a graph also keeps some buffers that it does not use
	if slices.ContainsFunc(m.pools, func(p *pool) bool { return p.asleep }) {
		allowed = append(allowed, alloc.ErrAsleep)
	}
	for _, u := range g.uses {
		if u.transient && u.graph != g && u.pool.latest != u.graph {
			if u.graph.overwritten() && !g.split {
				m.refused("a launch that reads an overwritten output", g.ours.Launch(s.Stream), append(allowed, alloc.ErrTransient)...)
			}
			return
		}
		if g.pool.holdsNothing && g.holds(u.buffer) && (u.freed || !m.reach(u.buffer, s, "")) {
			return
		}
		if u.assumed.size > 0 && u.buffer.content != u.assumed && (u.freed || !m.write(u.buffer, s, "", u.assumed)) {
			return
		}
	}
	// Once a pool has let go of its graphs' inputs, only On keeps them, and that needs a lease.
	if m.way() == "hidden" && g.foreign != nil && g.origin.undeclared && !g.pool.holdsNothing {
		s = m.hiddenBeside(s)
	}
	for _, u := range g.uses {
		m.waitFor(s, u.buffer.past, u.write, func(old access) bool {
			return g.launches.isAfter(old.mark) || g.ours != nil && (old.launch == g.pool || u.transient && u.graph == g)
		})
	}
	if g.kept != nil && !m.swapIn(g, s) {
		return
	}
	if g.foreign != nil {
		m.launchForeign(g, s)
		return
	}
	m.launching = s
	if succeeded := m.ok(g.ours.Launch(s.Stream), allowed...); succeeded || m.faulted() {
		m.launched(g, s, succeeded)
	}
}

func (m *machine) launchForeign(g *graph, s *stream) {
	m.raw(func(d cuda.Driver) error { return d.StreamWaitEvent(s.raw, g.ready) })
	m.followPool(s, g.pool)
	m.raw(func(d cuda.Driver) error {
		m.queue(s, func() error { return d.GraphLaunch(g.exec, s.raw) })
		return nil
	})
	m.launched(g, s, true)
}

// launched models a launch. One that failed may have queued any of its pieces.
func (m *machine) launched(g *graph, s *stream, succeeded bool) {
	a := m.accessed(s)
	g.ready = a.event
	m.debts.add(owner{raw: s.raw}, a) // the graph may be keeping a freed buffer of that stream
	if g.ours != nil {
		g.pool.latest = nil
		if succeeded {
			g.pool.latest, a.launch = g, g.pool
			g.pool.launches++
		}
		g.validAt = g.pool.launches
	}
	if g.kept != nil {
		g.kept.used(a)
	}
	if g.pool.ordered {
		g.pool.overwrite(g, a)
	}
	for _, u := range g.uses {
		b := u.buffer
		if a.write = u.write; succeeded {
			b.past = b.past.add(a, u.write)
		} else {
			b.past = append(b.past, a)
		}
		if u.write {
			b.content = u.content
			if !succeeded || b.freed && b.ordered() {
				b.content = content{}
			}
		}
	}
}

func (m *machine) destroy(a args) {
	g := m.graphs[a[0]]
	if m.graphs[a[0]] = nil; g.ours != nil {
		m.must(g.ours.Close())
		m.stale.graphs = append(m.stale.graphs, g.ours)
		return
	}
	m.must(g.foreign.Close())
	m.raw(func(d cuda.Driver) error { return d.GraphExecDestroy(g.exec) })
}
