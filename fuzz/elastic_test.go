package fuzz

import (
	"context"
	"slices"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/internal/mem/pages"
)

// An elastic buffer is modelled as any other, so every kind of step can use it. Those steps
// touch all of a buffer, and so they pass over one that has a bare unit.

var (
	anElastic = slots("b", bufferSlots, func(m *machine, i int) bool { return m.buffers[i] != nil && m.buffers[i].backed != nil })
	// An extent is all of a buffer, or some of its units.
	extents = ways("all", "all", "first", "last", "middle", "tail")
)

func (b *buffer) bare() bool { return slices.Contains(b.backed, false) }

// memory returns the bytes that count as live.
func (b *buffer) memory() int64 {
	bytes := b.Size()
	for _, backed := range b.backed {
		if !backed {
			bytes -= alloc.ElasticUnit
		}
	}
	return bytes
}

// extent returns the first unit of an extent, and the one after its last.
func (b *buffer) extent(name string) (start, end int) {
	n := len(b.backed)
	run := map[string][2]int{"all": {0, n}, "first": {0, 1}, "last": {n - 1, n}, "middle": {n / 3, n - n/3}, "tail": {n / 2, n}}[name]
	return run[0], run[1]
}

func inBytes(units int) int64 { return int64(units) * alloc.ElasticUnit }

func (m *machine) allocElastic(a args) {
	m.admitElastic(a, m.pools[0], m.streams[a[1]].AllocElastic)
}

func (m *machine) allocElasticIn(a args) {
	h := m.handles[a[3]]
	m.admitElastic(a, h.pool, func(size int64) (alloc.Elastic, error) { return h.eager.AllocElastic(m.streams[a[1]].Stream, size) })
}

// admitElastic makes an elastic buffer, and tries to back all of it.
func (m *machine) admitElastic(a args, p *pool, allocate func(int64) (alloc.Elastic, error)) {
	s, size := m.streams[a[1]], sizes.bytes(a[2])
	e, err := allocate(size)
	if !m.ok(err, alloc.ErrUnsupported, alloc.ErrAsleep, alloc.ErrOutOfMemory) {
		return
	}
	b := m.admit(a[0], e.Buffer(), nil, pages.RoundUp(size, alloc.ElasticUnit), s, p)
	b.elastic, b.backed, b.past = e, make([]bool, pages.UnitsFor(size)), nil // its addresses have no past
	m.backUnits(b, s, 0, len(b.backed))
}

func (m *machine) back(a args) {
	b := m.buffers[a[0]]
	start, end := b.extent(m.way())
	m.backUnits(b, m.streams[a[1]], start, end)
}

func (m *machine) backUnits(b *buffer, s *stream, start, end int) {
	if b.undeclared() { // Back leaves it to the program to follow earlier accesses
		m.waitFor(s, b.past, true, nil)
	}
	err := b.elastic.Back(s.Stream, inBytes(start), inBytes(end-start))
	switch {
	case b.freed: // by the out-of-memory hook
		m.refused("backing a freed buffer", err, alloc.ErrFreed, alloc.ErrOutOfMemory)
		return
	case b.asleep():
		m.refused("backing in a sleeping pool", err, alloc.ErrAsleep)
		return
	case !m.ok(err, alloc.ErrOutOfMemory):
		return
	}
	// The new units are written with no wait for earlier accesses, which is Back's to make.
	for unit := start; unit < end; unit++ {
		if !b.backed[unit] {
			b.backed[unit] = true
			m.launchKernel(s, func() error { return m.dev.Fill(s.raw, b.addr.Add(inBytes(unit)), alloc.ElasticUnit, 0) })
		}
	}
	written := m.accessed(s)
	written.write = true
	b.past = append(b.past, written)
	m.same("an elastic buffer's backed bytes", b.elastic.Backed(), b.memory())
}

func (m *machine) giveBack(a args) {
	b := m.buffers[a[0]]
	for _, g := range m.open { // the driver refuses to instantiate a fill of addresses with no memory
		if slices.ContainsFunc(g.uses, func(u *graphUse) bool { return u.buffer == b && u.write }) {
			return
		}
	}
	start, end := b.extent(m.way())
	m.must(b.elastic.GiveBack(inBytes(start), inBytes(end-start)))
	clear(b.backed[start:end])
	b.content.size = min(b.content.size, inBytes(start))
}

// budget holds Budget to its promise: a cache can have all that it returns, and the warm-up's
// step then still fits.
func (m *machine) budget(a args) {
	s, size := m.streams[a[0]], sizes.bytes(a[1])
	if len(m.open) > 0 {
		return
	}
	step := func() error {
		b, err := s.Alloc(size)
		if err != nil {
			return err
		}
		return b.Free()
	}
	bytes, err := m.a.Budget(context.Background(), step)
	if !m.ok(err, alloc.ErrOutOfMemory) || bytes > capacities.bytes(m.capacity) || m.has(relief) {
		return
	}
	for _, b := range m.buffers {
		if b != nil && b.backed != nil && !b.asleep() {
			bytes -= b.memory()
		}
	}
	cache, err := s.AllocElastic(max(bytes, 1))
	if !m.ok(err, alloc.ErrUnsupported, alloc.ErrOutOfMemory) {
		return
	}
	if m.ok(cache.Grow(s.Stream, bytes)) && bytes > 0 {
		m.ok(step())
	}
	m.must(cache.Free())
}
