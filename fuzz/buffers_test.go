package fuzz

import (
	"errors"
	"slices"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

// A buffer's model outlives its Free, since graphs may go on using it.
type buffer struct {
	alloc.Buffer
	pinned alloc.Pinned // the same memory, if it is pinned
	addr   cuda.DevicePtr
	pool   *pool // nil for pinned memory
	home   *stream
	graph  *graph // set if it is that graph's scratch or output
	born   int    // the step

	elastic alloc.Elastic // the same, if it is elastic
	backed  []bool        // which of its units are

	content   content
	past      accesses
	transient bool
	freed     bool
	exported  bool
}

// content says that a buffer starts with size bytes of a seed's pattern.
type content struct {
	seed uint32
	size int64
}

func (b *buffer) inCapture() bool { return b.graph != nil && b.graph.open }
func (b *buffer) ordered() bool   { return b.pool != nil && b.pool.ordered }
func (b *buffer) managed() bool   { return b.pool != nil && b.pool.managed }
func (b *buffer) asleep() bool    { return b.pool != nil && b.pool.asleep }

// span is how much of the buffer kernels touch. On the simulated device only
// pinned and managed memory cost time by the byte.
func (b *buffer) span() int64 {
	if b.pool == nil || b.managed() {
		return min(b.Size(), kiB) &^ 3
	}
	return b.Size() &^ 3
}

func (m *machine) newContent(b *buffer) content {
	m.seeds += 1000
	return content{m.seeds, b.span()}
}

// admit judges an allocation from p, and models the buffer if there is one.
func (m *machine) admit(slot int, got alloc.Buffer, err error, size int64, s *stream, p *pool) *buffer {
	if p != nil && p.asleep {
		m.refused("allocating in a sleeping pool", err, alloc.ErrAsleep)
	}
	if err != nil && p != nil && p.asleep || !m.ok(err, alloc.ErrOutOfMemory) {
		return nil
	}
	// Unlike On, this does not tell the allocator of a use.
	b := &buffer{Buffer: got, addr: heap.Buffer(got).Addr(), pool: p, home: s, born: m.next}
	if got.Size() != size || b.addr%256 != 0 {
		m.failf("asked for %d bytes, got %d at %#x", size, got.Size(), b.addr)
	}
	for i, other := range m.buffers {
		if other != nil && b.addr < other.addr.Add(other.Size()) && other.addr < b.addr.Add(size) {
			m.failf("the new buffer overlaps the live b%d", i)
		}
	}
	m.checkNotHeld(b)
	m.buffers[slot] = b
	if p != nil {
		p.buffers, b.past = append(p.buffers, b), slices.Concat(p.launch, m.debts.of(s, p))
	}
	return b
}

// checkNotHeld fails if a new buffer has the addresses of one that a graph uses.
func (m *machine) checkNotHeld(b *buffer) {
	for i, g := range m.graphs {
		if g == nil || g.pool.holdsNothing || g.doom != nil {
			continue
		}
		for _, u := range g.uses {
			if g.holds(u.buffer) && b.addr < u.addr.Add(u.Size()) && u.addr < b.addr.Add(b.Size()) {
				m.failf("the new buffer overlaps a freed one that g%d uses", i)
			}
		}
	}
}

// admitOn is admit for a call that lets the stream choose the pool.
func (m *machine) admitOn(slot int, got alloc.Buffer, err error, size int64, s *stream) *buffer {
	if l := m.loan; l != nil && l.origin == s {
		return l.adopt(m.admit(slot, got, err, size, s, l.pool))
	}
	if s.graph == nil {
		return m.admit(slot, got, err, size, s, m.pools[0])
	}
	b := m.admit(slot, got, err, size, s, s.graph.pool)
	if b != nil {
		if b.graph = s.graph; !b.ordered() { // only an ordered pool gives it a block that eager work has used
			b.past = slices.Clone(b.pool.launch)
		}
		s.graph.use(use{buffer: b, write: true}).past = s.graph.debts.of(s, b.pool)
	}
	return b
}

func (m *machine) alloc(a args) {
	s, size := m.streams[a[1]], sizes.bytes(a[2])
	m.beforeAlloc(s, nil)
	got, err := s.Alloc(size)
	if b := m.admitOn(a[0], got, err, size, s); b != nil && m.way() != "unwritten" {
		m.write(b, s, m.way(), m.newContent(b))
	}
}

func (m *machine) writeNew(b *buffer, s *stream) {
	if b != nil {
		m.write(b, s, "", m.newContent(b))
	}
}

func (m *machine) allocIn(a args) {
	s, size, h := m.streams[a[1]], sizes.bytes(a[2]), m.handles[a[3]]
	if h.pool.ordered {
		m.allocOrdered(a[0], s, size, h)
		return
	}
	m.beforeAlloc(s, h.pool)
	got, err := h.eager.Alloc(s.Stream, size)
	m.writeNew(m.admit(a[0], got, err, size, s, h.pool), s)
}

func (m *machine) allocAligned(a args) {
	s, size, align := m.streams[a[1]], sizes.bytes(a[2]), alignments.bytes(a[3])
	m.beforeAlloc(s, nil)
	got, err := s.AllocAligned(size, align)
	b := m.admitOn(a[0], got, err, size, s)
	if b != nil && int64(b.addr)%align != 0 {
		m.failf("%#x is not aligned to %d", b.addr, align)
	}
	m.writeNew(b, s)
}

// allocScoped allocates twice in a scope, and keeps the second buffer.
func (m *machine) allocScoped(a args) {
	s, size := m.streams[a[1]], sizes.bytes(a[2])
	m.ok(s.Scope(func(scope *alloc.Scope) error {
		for _, keep := range []bool{false, true} {
			m.beforeAlloc(s, nil)
			got, err := s.Alloc(size)
			b := m.admitOn(a[0], got, err, size, s)
			if m.writeNew(b, s); keep {
				scope.Keep(got)
			} else if b != nil {
				m.forget(b)
			}
		}
		return nil
	}))
}

func (m *machine) allocAvailable(a args) {
	s := m.streams[a[1]]
	size, err := m.a.Available()
	if !m.ok(err) || size == 0 || size > capacities.bytes(m.capacity) {
		return
	}
	m.beforeAlloc(s, nil)
	got, err := s.Alloc(size)
	if m.ok(err) {
		if heap.Buffer(got).Spilled() && !m.faulted() {
			m.failf("a buffer of the available size has spilled")
		}
		m.writeNew(m.admitOn(a[0], got, nil, size, s), s)
	}
}

// allocExported has a new buffer written by a stream that the allocator does not
// know, as another process would after an import.
func (m *machine) allocExported(a args) {
	s, size, h := m.streams[a[1]], sizes.bytes(a[2]), m.handles[a[3]]
	m.beforeAlloc(s, h.pool)
	got, err := h.eager.Alloc(s.Stream, size)
	b := m.admit(a[0], got, err, size, s, h.pool)
	if b == nil || !m.ok(second(b.Export()), alloc.ErrUnsupported) {
		return
	}
	b.content = m.newContent(b)
	m.raw(func(d cuda.Driver) error {
		importer, err := d.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
		m.must(err)
		m.must(m.dev.Fill(importer, b.addr, b.content.size, b.content.seed))
		return errors.Join(d.StreamSynchronize(importer), d.StreamDestroy(importer))
	})
}

// pin writes from the host at once, as the owner of a new pinned buffer may.
func (m *machine) pin(a args) {
	size := pinnedSizes.bytes(a[1])
	got, err := m.a.AllocPinned(size)
	b := m.admit(a[0], testalloc.AsBuffer(got), err, size, nil, nil)
	if b == nil {
		return
	}
	b.pinned = got
	bytes, err := got.Bytes()
	m.must(err)
	b.content = m.newContent(b)
	copy(bytes, testdevice.Pattern(b.content.size, b.content.seed))
	if m.dev.Sim != nil {
		m.dev.Sim.Host(sim.Write(b.addr, size))
	}
}

func (m *machine) free(a args) {
	b := m.buffers[a[0]]
	if (m.way() == "checked" || m.way() == "hidden") && b.home != nil && !b.home.released && !b.home.stuck {
		m.read(b, b.home, m.way())
	}
	if m.way() == "address" && b.pool != nil {
		m.must(m.a.FreeAddress(b.addr))
	} else {
		m.must(b.Free())
	}
	m.forget(b)
}

// relieve is an out-of-memory hook that frees a buffer each time.
func (m *machine) relieve(int64) {
	if i := slices.IndexFunc(m.buffers[:], func(b *buffer) bool { return b != nil && b.pool != nil }); i >= 0 {
		m.must(m.buffers[i].Free())
		m.forget(m.buffers[i])
	}
}

func (m *machine) forget(b *buffer) {
	b.freed, m.buffers[slices.Index(m.buffers[:], b)] = true, nil
	m.stale.buffers = append(m.stale.buffers, b.Buffer)
	m.noteDebts(b)
	// A graph that turns out to use the buffer follows its stream's work up to the free.
	if m.stall != nil && len(m.open) > 0 && b.home != nil && b.home.ID() == m.stall.stream.ID() {
		m.endStall(args{})
	}
	if b.ordered() { // the pool holds nothing of its own for a graph
		b.content = content{}
	}
	if b.inCapture() {
		b.graph.use(use{buffer: b}).scratch = true
	}
}

func (m *machine) lookup(a args) {
	b := m.buffers[a[0]]
	if b.pool == nil {
		return
	}
	for _, offset := range []int64{0, b.Size() / 2, b.Size() - 1} {
		if got, err := m.a.Lookup(b.addr.Add(offset)); err != nil || got != b.Buffer {
			m.failf("looking up byte %d of a buffer of %d: got one of %d and error %w", offset, b.Size(), got.Size(), err)
		}
	}
	m.must(b.SetLabel("looked up"))
}
