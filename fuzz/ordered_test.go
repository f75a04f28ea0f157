package fuzz

import (
	"slices"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
)

// In a pool whose caller orders the launches, a launch may write to any buffer that was not
// live throughout its capture. The program orders it with all accesses to the pool.

func (m *machine) allocOrdered(slot int, s *stream, size int64, h *handle) {
	if s.graph == nil { // poison writes to the new buffer
		m.waitFor(s, h.pool.launch, true, nil)
	}
	if s.graph != nil && s.graph.pool == h.pool {
		m.beforeAlloc(s, nil)
		got, err := h.graphs.Alloc(s.Stream, size)
		m.writeNew(m.admitOn(slot, got, err, size, s), s)
		return
	}
	m.beforeAlloc(s, h.pool)
	got, err := h.graphs.Alloc(s.Stream, size)
	b := m.admit(slot, got, err, size, s, h.pool)
	if b != nil && s.graph == nil && !s.undeclared {
		b.past = append(b.past, m.accessed(s))
	}
	m.writeNew(b, s)
}

// followPool makes s wait for all accesses to p, if its caller orders the launches.
func (m *machine) followPool(s *stream, p *pool) {
	if !p.ordered {
		return
	}
	m.waitFor(s, p.launch, true, nil)
	for _, b := range p.buffers {
		m.waitFor(s, b.past, true, nil)
	}
}

// overwrite models what a launch does to the buffers that it does not know of.
func (p *pool) overwrite(g *graph, launch access) {
	p.launch = p.launch.add(launch, true)
	for _, b := range p.buffers {
		if b.born >= g.born {
			b.past, b.content = b.past.add(launch, true), content{}
		}
	}
}

func (m *machine) graphHandle(p *pool) *capture.Pool {
	for _, h := range m.handles {
		if h != nil && h.pool == p {
			return h.graphs
		}
	}
	return nil
}

// reseat frees a buffer, and gets it back at its place with the same bytes.
func (m *machine) reseat(a args) { m.reseatFor(a, nil) }

// reseatUnderWork is reseat with a kernel over the free place on the buffer's own stream, as a
// launch would have. Another stream then writes the new buffer, and only the allocator orders the two.
func (m *machine) reseatUnderWork(a args) {
	writer := m.streams[a[2]]
	if home := m.buffers[a[0]].home; home.released || home.undeclared || writer.undeclared {
		writer = nil
	}
	m.reseatFor(a, writer)
}

func (m *machine) reseatFor(a args, writer *stream) {
	old := m.buffers[a[0]]
	p, content := m.graphHandle(old.pool), old.content
	if p == nil || old.asleep() || len(m.open) > 0 {
		return
	}
	place, err := p.PlaceOf(old.Buffer)
	m.must(err)
	m.must(old.Free())
	m.forget(old)
	if !old.home.released && !m.has(poison) { // this may split the free block, or change its class
		if between, err := p.Alloc(old.home.Stream, sizes.bytes(a[1])); m.ok(err, alloc.ErrOutOfMemory) {
			m.must(between.Free())
		}
	}
	var allowed []error
	if slices.ContainsFunc(m.graphs[:], func(g *graph) bool { return g != nil && g.pool != old.pool }) {
		allowed = append(allowed, alloc.ErrBusy)
	}
	if home := old.home; writer != nil {
		home.seal()
		m.launchKernel(home, func() error { return m.dev.Check(home.raw, old.addr, content.size, content.seed) }, old.read(home, ""))
		defer m.raw(func(d cuda.Driver) error { return d.StreamSynchronize(home.raw) }) // no graph keeps the memory for it
	}
	got, err := p.AllocAt(place)
	if !m.ok(err, allowed...) {
		return
	}
	b := m.admit(a[0], got, nil, old.Size(), old.home, old.pool)
	if b.addr != old.addr {
		m.failf("AllocAt moved a buffer from %#x to %#x", old.addr, b.addr)
	}
	if b.content = content; writer != nil {
		m.writeNew(b, writer)
	}
}

func (m *machine) releaseInputs(a args) {
	h := m.handles[a[0]]
	m.must(h.graphs.ReleaseInputs())
	h.pool.holdsNothing = true
}
