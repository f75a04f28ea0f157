package fuzz

// A stream with alloc.UndeclaredUses follows PyTorch's rule: any stream may use its buffers
// with no call of On. Scripts then use them on hidden streams, which the allocator never hears
// of, with only the two waits that a right PyTorch program has:
//
//   - The owner stream waits for the undeclared uses of its freed buffers just before it next
//     allocates from the same pool. It does not wait before the free, or for another pool.
//   - A new buffer's first user waits for the owner's work from before the allocation call.
//     A wait that the allocator adds to the owner alone, during that call, therefore does not help.

import (
	"slices"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
)

// undeclaredIn reports whether the streams of a slot have undeclared uses.
func (s script) undeclaredIn(slot int) bool { return s.has(undeclared) || s.has(mixed) && slot%2 == 0 }

// An owner is a stream and a pool. PyTorch gives a freed block only to its owner.
type owner struct {
	raw  cuda.Stream
	pool *pool
}

// debts are the undeclared accesses to freed buffers that each owner has yet to wait for.
type debts map[owner]accesses

func (d *debts) add(b *buffer, past accesses) {
	if *d == nil {
		*d = debts{}
	}
	key := owner{b.home.raw, b.pool}
	for _, a := range past {
		if a.undeclared {
			a.write = true // so that every later access waits for it
			(*d)[key] = append((*d)[key], a)
		}
	}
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

func (b *buffer) hasUndeclaredAccess() bool {
	past := b.past
	if b.inCapture() {
		past = b.graph.use(use{buffer: b}).past
	}
	return slices.ContainsFunc(past, func(a access) bool { return a.undeclared })
}

// noteDebts is told that b has been freed.
func (m *machine) noteDebts(b *buffer) {
	switch {
	case !b.undeclared() || b.backed != nil: // an elastic buffer's memory goes to no later allocation
	case b.inCapture():
		b.graph.debts.add(b, b.graph.use(use{buffer: b}).past)
	default:
		m.debts.add(b, b.past)
	}
}

// beforeAlloc makes the program's waits for an allocation on s. The pool is nil if s chooses it.
func (m *machine) beforeAlloc(s *stream, p *pool) {
	if !s.undeclared {
		return
	}
	owed, key := m.debts, owner{s.raw, p}
	switch {
	case p == nil && s.graph != nil:
		owed, key.pool = s.graph.debts, s.graph.pool
	case p == nil:
		key.pool = m.pools[0]
	case s.graph != nil: // a capturing stream cannot wait for eager work, so the buffer's first user does
		s.birth = append(accesses{s.lastEager}, owed[key]...)
		return
	}
	m.waitFor(s, owed[key], true, nil)
	delete(owed, key)
	s.birth = accesses{m.workSoFar(s)}
}

// beforeCapture is told that s is about to begin a capture, or to join one.
func (m *machine) beforeCapture(s *stream) {
	if s.undeclared {
		s.lastEager = m.workSoFar(s)
	}
}

// workSoFar returns an access that stands for all the work of s, and conflicts with any other.
func (m *machine) workSoFar(s *stream) access {
	a := m.accessed(s)
	a.write = true
	return a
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
