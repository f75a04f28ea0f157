//go:build linux && cgo

package capi

import (
	"errors"
	"slices"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/ctable"
)

type buffer struct {
	addr  cuda.DevicePtr
	size  int64
	home  *stream
	pool  *pool  // nil for the default pool
	graph *graph // the capture or lent work whose scratch or output it is
	ofGo  alloc.Buffer
	// seed is that of the only pattern that it ever holds. Later buffers have higher seeds.
	seed   uint32
	filled bool

	freed, transient  bool
	elastic, unbacked bool
	homeless          bool // its stream has been retired since
	shared            bool // it has been given to use
	onHost            bool // it has spilled whole, so the history leaves it out
	recycled          bool // its pool had to reuse it at once, so a peer's open capture does not keep it
}

func (b *buffer) rounded() int64  { return (b.size + 511) &^ 511 }
func (b *buffer) counted() bool   { return !b.elastic && b.ofGo.Size() == 0 }
func (b *buffer) asleep() bool    { return b.pool != nil && b.pool.asleep }
func (b *buffer) inCapture() bool { return b.graph != nil && b.graph.open && b.graph.kind != "lent" }

func (b *buffer) overlaps(other *buffer) bool {
	return b.addr < other.addr+cuda.DevicePtr(other.size) && other.addr < b.addr+cuda.DevicePtr(b.size)
}

func (m *machine) nextSerial() uint32 {
	m.serial++
	return m.serial
}

// makeRoom frees what a slot holds.
func (m *machine) makeRoom(slot int) {
	if b := m.buffers[slot]; b != nil {
		m.freeBuffer(b, "now")
	}
}

func (m *machine) alloc(a args) bool {
	s := pick(m.streams[:], a[1], nil)
	if s != nil {
		m.allocate(a[0], s, bytesOf(m.step.word(2)), nil, m.way())
	}
	return s != nil
}

func (m *machine) allocIn(a args) bool { return m.allocNamed(a, "filled") }

// allocAt asks for the address that was freed last, whoever had it and whatever its size was.
func (m *machine) allocAt(a args) bool {
	m.makeRoom(a[0])
	if len(m.freed) == 0 {
		return false
	}
	for b := range m.occupants {
		if b.freed && b.addr == m.freed[len(m.freed)-1] { // the graph's launches would share the new buffer
			return true
		}
	}
	if s := pick(m.streams[:], a[1], nil); s != nil && m.pools[a[3]] == nil {
		m.allocate(a[0], s, bytesOf(m.step.word(2)), nil, "at")
	} else {
		m.allocNamed(a, "at")
	}
	return true
}

// revive frees a buffer of a graph pool and asks for its address, where nothing can be in the way.
func (m *machine) revive(a args) bool {
	b := pick(m.buffers[:], a[0], func(b *buffer) bool {
		return b.pool != nil && b.pool.kind == ctable.GraphPool && b.pool.opens > 0 && m.idle(b.home) && !b.homeless && !b.shared
	})
	if b == nil || m.letGo || pick(m.graphs[:], 0, nil) != nil {
		return false
	}
	slot := slices.Index(m.buffers[:], b)
	m.allocate(slot, b.home, b.size, b.pool, "again")
	return true
}

func (m *machine) allocNamed(a args, way string) bool {
	p := pick(m.pools[:], a[3], nil)
	s := pick(m.streams[:], a[1], func(s *stream) bool {
		switch g := s.graph; {
		case p == nil || s.Device != p.device:
			return false
		case p.kind == ctable.ScratchPool:
			return m.work != nil && m.work.pool == p && m.work.origin == s
		case p.kind == ctable.GraphPool:
			return m.idle(s) || g != nil && g.pool == p
		}
		return true
	})
	if s != nil {
		m.allocate(a[0], s, bytesOf(m.step.word(2)), p, way)
	}
	return s != nil
}

func (m *machine) allocate(slot int, s *stream, size int64, named *pool, way string) {
	m.makeRoom(slot)
	b := &buffer{size: size, home: s, pool: named, seed: m.nextSerial()}
	g := s.graph
	if g == nil && !m.idle(s) {
		g = m.work
	}
	if g != nil && (named == nil || named.kind == ctable.GraphPool || g.kind == "unannounced") {
		b.graph, b.pool = g, g.pool
		if g.kind == "unannounced" {
			b.pool = g.standInFor(m, named)
		}
	}
	if b.pool != nil && b.pool.asleep {
		refused("alloc in a sleeping pool", m.countFailure(s, second(table.Alloc(s.Stream, size, named.number(), 0))), ctable.Asleep, ctable.OutOfMemory)
		return
	}
	m.waitFor(s, m.orderOf(s).debts[b.owner()], true)
	tag, injected := uint64(b.seed), m.injected
	request := func() (err error) {
		switch {
		case way == "cached":
			b.addr, err = table.AllocCached(s.Stream, size, tag)
		case way == "at" || way == "again":
			b.addr = m.freed[len(m.freed)-1]
			err = table.AllocAt(s.Stream, size, named.number(), tag, b.addr)
		case way == "by-go" && s.kind == "lent" && g == nil:
			if b.ofGo, err = s.lease.Alloc(size); err == nil {
				if b.addr, err = b.ofGo.On(s.lease); err != nil {
					must(b.ofGo.Free())
				}
			}
			return err
		case b.seed%2 == 0: // as PyTorch and CuPy do
			asking := s.Stream
			asking.Flags |= ctable.AskBeforeSpill
			if b.addr, err = table.Alloc(asking, size, named.number(), tag); errors.Is(err, ctable.WouldSpill) {
				b.addr, err = table.AllocSpilling(asking, size, named.number(), tag, "here")
			}
		default:
			b.addr, err = table.Alloc(s.Stream, size, named.number(), tag)
		}
		m.inCall = false
		// A buffer whose first use could not be ordered was allocated, and freed again.
		if err != nil && get(table.Stats(s.Device)).All[0].Added > m.devices[s.Device].stats.All[0].Added && m.injected > injected {
			m.count(b, 1)
			m.count(b, -1)
		}
		return m.countFailure(s, err)
	}
	if named != nil && named.liveLimit > 0 && m.liveIn(named)+b.rounded() > named.liveLimit {
		refused("alloc past a limit on live bytes", request(), ctable.OutOfMemory)
		return
	}
	allowed := m.ifShort(s.Device, b.pool, size)
	switch way {
	case "at":
		allowed = []error{ctable.Invalid, ctable.Busy}
	case "again":
		allowed = nil
	}
	if !m.ok(request, allowed...) || b.addr == 0 && way == "cached" {
		return
	}
	m.admit(slot, b)
	if !b.pool.apart() {
		m.checkDefaultLimit(s.Device)
	}
	if b.onHost = whollyOnHost(b.addr); b.counted() {
		m.tag(b, "alloc", tag)
	}
	if s.graph != nil && b.graph != nil {
		g.set(b, slices.Clone(g.debts[b.owner()]))
	}
	if way != "unwritten" {
		m.touch(b, s, "declared", true)
	}
}

func (m *machine) countFailure(s *stream, err error) error {
	if errors.Is(err, ctable.OutOfMemory) {
		m.devices[s.Device].stats.Failures++
	}
	return err
}

// admit enters a new buffer in the model.
func (m *machine) admit(slot int, b *buffer) {
	if b.addr == 0 || b.addr%256 != 0 {
		failf("a buffer is at %#x", b.addr)
	}
	for other := range m.occupants {
		if b.overlaps(other) {
			failf("a new buffer at %#x overlaps one at %#x that is live, or that a graph keeps", b.addr, other.addr)
		}
	}
	m.buffers[slot] = b
	m.eager.set(b, slices.Clone(m.eager.debts[b.owner()]))
	if b.pool != nil {
		b.pool.buffers = append(b.pool.buffers, b)
	}
	m.count(b, 1)
}

// occupants yields the buffers that are live, and those that graphs keep in place.
func (m *machine) occupants(yield func(*buffer) bool) {
	all := slices.Collect(each(m.buffers[:]))
	for g := range each(m.graphs[:]) {
		for _, u := range g.uses {
			if u.freed && g.keeps(u.buffer) {
				all = append(all, u.buffer)
			}
		}
	}
	each(all)(yield)
}

func (m *machine) free(a args) bool {
	b := pick(m.buffers[:], a[0], nil)
	if b != nil {
		m.freeBuffer(b, m.way())
	}
	return b != nil
}

func (m *machine) freeBuffer(b *buffer, way string) {
	switch tag := uint64(m.nextSerial()); {
	case b.ofGo.Size() > 0:
		refused("C's free of Go's buffer", table.Free(b.addr, 0), ctable.UnknownAddress)
		must(b.ofGo.Free())
	case way == "quickly":
		m.last(func() error {
			if table.FreeQuickly(b.addr); m.earlier != nil {
				m.earlier.Allocators() // as a goroutine that was slow to run would, it looks for work that was left for later
			}
			return nil
		})
	default:
		m.ok(func() error { return table.Free(b.addr, tag) })
		if b.counted() {
			m.tag(b, "free_requested", tag)
		}
	}
	m.forget(b)
}

// forget takes a buffer out of the model.
func (m *machine) forget(b *buffer) {
	b.freed = true
	vacate(m.buffers[:], b)
	m.freed = append(m.freed, b.addr)
	m.count(b, -1)
	m.eager.freed(b)
	ordered := b.pool != nil && b.pool.kind == ctable.GraphPool
	b.recycled = ordered && b.pool.rewound || b.graph != nil && b.graph.kind == "unannounced"
	for g := range each(m.graphs[:]) {
		b.recycled = b.recycled || ordered && g.open && g.pool == b.pool
	}
	for g := range each(m.graphs[:]) {
		if g.open {
			g.freed(b)
			g.outlived = append(g.outlived, b)
			g.uses = slices.DeleteFunc(g.uses, func(u *use) bool { return u.buffer == b && b.graph == g })
		}
	}
}

// reaches reports whether a correct program could touch b on s now.
func (m *machine) reaches(s *stream, b *buffer) bool {
	g := s.graph
	switch {
	case b.asleep() || b.unbacked || b.inCapture() && b.graph != g:
		return false
	case s.Device != b.home.Device && (!m.devices[b.home.Device].peer || b.ofGo.Size() > 0 || g != nil && g.kind == "recorded"):
		return false
	case b.elastic || b.pool != nil && b.pool.kind == ctable.ScratchPool:
		if s.fleeting() || s.Device != b.home.Device {
			return false
		}
	}
	if g == nil || b.graph == g {
		return true
	}
	return !b.elastic && !b.transient && (b.graph == nil || b.graph.kind != "lent")
}

func (m *machine) fill(a args) bool  { return m.touchStep(a, true) }
func (m *machine) check(a args) bool { return m.touchStep(a, false) }

func (m *machine) touchStep(a args, write bool) bool {
	s := pick(m.streams[:], a[1], nil)
	b := pick(m.buffers[:], a[0], func(b *buffer) bool { return s != nil && m.reaches(s, b) })
	if b != nil {
		m.touch(b, s, m.way(), write)
	}
	return b != nil
}

// declare calls use if the rules ask for it, and reports whether the work may go ahead.
func (m *machine) declare(b *buffer, s *stream) bool {
	if s == b.home && !b.homeless && !b.transient {
		return true
	}
	b.shared = true
	call := func() error { return table.Use(b.addr, s.Stream) }
	if b.transient && !b.graph.open && b.pool.latest != b.graph {
		if b.graph.kind == "lent" && b.pool.latest != nil { // a sleep overwrites nothing
			refused("use of an overwritten output", call(), ctable.Transient)
		}
		return false
	}
	if b.home.graph != nil && !b.home.fleeting() && !b.inCapture() { // no event can be recorded there for the memory's last life
		return m.ok(call, ctable.Capture)
	}
	return m.ok(call)
}

// touch queues a kernel that fills b, or checks it if it is filled.
func (m *machine) touch(b *buffer, s *stream, way string, write bool) {
	g := s.graph
	undeclared := way != "declared" && b.home.undeclared() && !b.transient && !b.elastic && (g == nil || b.graph == g)
	if g != nil && g.kind == "unannounced" {
		undeclared = true // its launches call use
	} else if g != nil && s == g.origin && b.pool != g.pool && way != "declared" {
		undeclared = true // gpumem finds it in the graph
	}
	if undeclared && way == "hidden" && g == nil {
		s = m.hiddenOn(s.Device)
	}
	if !undeclared && !m.declare(b, s) {
		return
	}
	filled, order := &b.filled, m.orderOf(s)
	if g != nil {
		u := g.use(b)
		filled, write = &u.writes, write || !u.writes && !b.filled
		u.assumes = u.assumes || !write && !u.writes
	} else {
		write = write || !b.filled
		m.waitFor(s, b.pool.launches(), true)
	}
	m.waitFor(s, order.past[b], write)
	m.raw(s.Device, func(*sim.Driver) error {
		if write {
			*filled = true
			return m.dev.Fill(s.Handle, b.addr, b.size, b.seed)
		}
		return m.dev.Check(s.Handle, b.addr, b.size, b.seed)
	})
	a := m.accessed(s)
	a.write, a.undeclared = write, undeclared
	if order.note(b, a); g == nil && b.pool != nil {
		b.pool.accesses = latest(b.pool.accesses, a)
	}
}

// lasts reports whether s can serve elastic buffers and scratch pools.
func (m *machine) lasts(s *stream) bool { return m.idle(s) && !s.fleeting() }

func (m *machine) elastic(a args) bool {
	s := pick(m.streams[:], a[1], m.lasts)
	if s == nil {
		return false
	}
	m.makeRoom(a[0])
	b := &buffer{size: bytesOf(m.step.word(2)), home: s, seed: m.nextSerial(), elastic: true, unbacked: true}
	if p := m.pools[a[3]]; p != nil && p.device == s.Device && p.kind == ctable.EagerPool {
		b.pool = p
	}
	m.ok(func() (err error) {
		b.addr, err = table.ElasticAlloc(s.Stream, b.size, b.pool.number())
		return err
	})
	m.admit(a[0], b)
	return true
}

func (m *machine) back(a args) bool {
	b := pick(m.buffers[:], a[0], func(b *buffer) bool { return b.unbacked })
	s := pick(m.streams[:], a[1], func(s *stream) bool { return b != nil && m.lasts(s) && s.Device == b.home.Device })
	if s == nil {
		return false
	}
	allowed := append(m.ifShort(s.Device, b.pool, b.size), m.ifCapturing()...)
	if m.devices[s.Device].budgeted { // a budget keeps room for the buffers that were live at its end, also once they are freed
		allowed = append(allowed, ctable.OutOfMemory)
	}
	if m.ok(func() error { return table.ElasticBack(b.addr, s.Stream, 0, b.size) }, allowed...) {
		b.unbacked = false
		m.eager.set(b, []access{m.accessed(s)})
		m.touch(b, s, "declared", true)
	}
	return true
}

func (m *machine) giveBack(a args) bool {
	b := pick(m.buffers[:], a[0], func(b *buffer) bool { return b.elastic && !b.unbacked })
	if b != nil && m.ok(func() error { return table.ElasticGiveBack(b.addr, 0, b.size) }, m.besideCaptures()...) {
		b.unbacked, b.filled = true, false
	}
	return b != nil
}

// share reads a buffer through an import, or requires that the share of a freed one is refused.
func (m *machine) share(a args) bool {
	b := pick(m.buffers[:], a[0], func(b *buffer) bool { return b.counted() && b.filled && b.pool == nil })
	s := pick(m.streams[:], a[1], func(s *stream) bool { return b != nil && s.Device == b.home.Device })
	if s == nil || m.anyOpen() {
		return false
	}
	share, err := table.Share(b.addr)
	if errors.Is(err, ctable.Unsupported) && get(table.SpillStats(s.Device)).Spilled > 0 {
		return true
	}
	must(err)
	if m.way() == "freed" {
		slot := slices.Index(m.buffers[:], b)
		m.allocate(slot, s, b.size, nil, "filled")
		refused("the import of a freed buffer", second(table.ImportOpen(s.Device, share)), ctable.Other)
		return true
	}
	var p cuda.DevicePtr
	m.ok(func() (err error) {
		p, err = table.ImportOpen(s.Device, share)
		return err
	})
	m.waitFor(s, m.eager.past[b], false)
	m.raw(s.Device, func(*sim.Driver) error { return m.dev.Check(s.Handle, p, b.size, b.seed) })
	m.ok(func() error { return table.ImportClose(p) })
	return true
}
