package fuzz

// A stream with alloc.UndeclaredUses follows PyTorch's rule: any stream may use its buffers
// with no call of On. Scripts then use them on hidden streams, which the allocator never hears
// of, with only the two waits that a right PyTorch program has:
//
//   - The owner stream waits for the undeclared uses of its freed buffers just before it next
//     allocates from the same pool. It does not wait before the free, or for another pool.
//   - A new buffer's first user waits for those uses too, and for the owner's own uses of those
//     buffers. A real program does so by waiting for the owner before the allocation call. So no
//     other wait of the owner's helps, whether the program made it or the allocator did.

import (
	"cmp"
	"slices"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
)

// undeclaredIn reports whether the streams of a slot have undeclared uses.
func (s script) undeclaredIn(slot int) bool { return s.has(undeclared) || s.has(mixed) && slot%2 == 0 }

// An owner is a stream and a pool. PyTorch gives a freed block only to its owner.
type owner struct {
	raw  cuda.Stream
	pool *pool // nil for all of the stream's pools
}

// debts are what each owner's next buffers must follow: the accesses to its freed buffers that
// were undeclared, or on the owner stream itself. Each line has only its latest.
type debts map[owner]accesses

func (d *debts) add(to owner, past ...access) {
	if *d == nil {
		*d = debts{}
	}
	for _, a := range past {
		owed := (*d)[to]
		i := slices.IndexFunc(owed, func(old access) bool { return old.line == a.line })
		switch a.write = true; { // so that readers wait for it too
		case !a.undeclared && a.raw != to.raw:
		case i < 0:
			(*d)[to] = append(owed, a)
		case a.tick > owed[i].tick:
			owed[i] = a
		}
	}
}

// of returns what a buffer that s allocates from p must follow.
func (d debts) of(s *stream, p *pool) accesses {
	if !s.undeclared {
		return nil
	}
	return slices.Concat(d[owner{s.raw, p}], d[owner{raw: s.raw}])
}

// undeclared reports whether b is of a stream with undeclared uses.
func (b *buffer) undeclared() bool { return b.home != nil && b.home.undeclared }

// hides reports whether a use of b on s, in one of the ways of reach, goes undeclared.
func (b *buffer) hides(s *stream, way string) bool {
	switch {
	case !b.undeclared() || way != "hidden" && way != "unnoted":
		return false
	case s.graph != nil: // a graph's inputs must show in its nodes, which is another promise
		return b.graph == s.graph
	}
	return !b.transient // only On can tell whether a transient output is still there
}

// noteDebts is told that b has been freed.
func (m *machine) noteDebts(b *buffer) {
	if !b.undeclared() || b.backed != nil { // an elastic buffer's memory goes to no later allocation
		return
	}
	to := owner{b.home.raw, b.pool}
	m.debts.add(to, b.past...)
	for _, g := range m.open {
		for _, u := range g.uses {
			if u.buffer == b {
				g.debts.add(to, u.past...)
			}
		}
	}
}

// beforeAlloc makes the owner's wait for an allocation on s. The pool is nil if s chooses it.
// A capturing stream cannot wait for eager work, so it leaves that to the graph's launch.
func (m *machine) beforeAlloc(s *stream, p *pool) {
	switch {
	case s.graph == nil:
		m.waitFor(s, m.debts.of(s, cmp.Or(p, m.pools[0])), true, nil)
	case p == nil:
		m.waitFor(s, s.graph.debts.of(s, s.graph.pool), true, nil)
	}
}

// hiddenBeside returns the hidden stream that goes with s. If s is capturing, so is the result.
func (m *machine) hiddenBeside(s *stream) *stream {
	if s.twin == nil {
		s.twin = &stream{raw: m.newHiddenStream(), hidden: true}
	}
	switch {
	case s.graph == nil:
		m.delayOnGPU(s.twin, 1)
	case s.twin.graph == nil:
		m.link(s.twin, s, true)
		s.graph.enter(s.twin)
	}
	return s.twin
}

func (m *machine) newHiddenStream() cuda.Stream {
	raw := m.newRawStream()
	m.cleanups = append(m.cleanups, func() error { return m.dev.Driver.StreamDestroy(raw) })
	return raw
}

// runner returns the stream that runs a kernel which a step puts on s.
func (m *machine) runner(b *buffer, s *stream, way string) *stream {
	if way == "hidden" && b.hides(s, way) {
		return m.hiddenBeside(s)
	}
	return s
}

// syncDevice is the program's own wait for the whole device. The way "context" is the one that
// the C interface offers, by cuCtxSynchronize.
func (m *machine) syncDevice(args) {
	wait := m.a.Synchronize
	if m.way() == "context" {
		wait = m.parts().Heap().Device.Synchronize
	}
	if m.way() == "context" && len(m.open) > 0 {
		m.refused("cuCtxSynchronize during a capture", wait(), alloc.ErrCapturing)
		return
	}
	if !m.ok(wait()) {
		return
	}
	for _, s := range m.streams {
		for ; s != nil; s = s.twin {
			m.host.follow(s.own.now())
		}
	}
}
