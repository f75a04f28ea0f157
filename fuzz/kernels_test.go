package fuzz

import (
	"errors"
	"unsafe"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
)

// mayUse reports whether b can be used on s. If not, and the allocator is bound
// to say so, it also returns the error.
func (b *buffer) mayUse(s *stream) (bool, error) {
	switch {
	case b.inCapture() && b.graph != s.graph && b.ordered():
		return false, nil
	case b.inCapture() && b.graph != s.graph:
		return false, alloc.ErrOutsideCapture
	case b.asleep():
		return false, alloc.ErrAsleep
	case b.bare():
		return false, nil
	case !b.transient || b.inCapture():
		return true, nil
	case s.graph == nil && b.graph.overwritten():
		return false, alloc.ErrTransient
	case s.graph == nil:
		return b.pool.latest == b.graph, nil
	case b.graph.lent || s.graph.pool == b.pool || s.graph.foreign != nil:
		return false, alloc.ErrTransient
	}
	return true, nil
}

// reach tells the allocator of a use, in one of the ways that it accepts, and
// reports whether the use may go ahead.
func (m *machine) reach(b *buffer, s *stream, way string) bool {
	g, target := s.graph, b.Buffer
	if ok, want := b.mayUse(s); !ok {
		if want != nil {
			_, err := b.On(s.Stream)
			m.refused("On", err, want)
		}
		return false
	}
	outside := g != nil && g.holds(b)
	switch {
	case b.hides(s, way):
		return true
	case (way == "unnoted" || way == "child") && outside:
		g.unnoted = append(g.unnoted, b)
		return true
	case way == "pool-declared" && outside && m.eagerHandle(b.pool) != nil:
		return m.ok(g.scope.KeepPool(m.eagerHandle(b.pool)))
	case way == "declared" && outside:
		return m.ok(g.scope.Keep(target))
	case way == "view":
		target = m.view(b, b.span())
	}
	addr, err := target.On(s.Stream)
	if err == nil && addr != b.addr {
		m.failf("a buffer moved from %#x to %#x", b.addr, addr)
	}
	return m.ok(err)
}

// contentOn returns what the next work on s will find in b.
func (b *buffer) contentOn(s *stream) *content {
	if s.graph != nil {
		return &s.graph.use(use{buffer: b}).content
	}
	return &b.content
}

// observe is contentOn for work that depends on it.
func (b *buffer) observe(s *stream) content {
	if s.graph != nil {
		s.graph.assume(b)
	}
	return *b.contentOn(s)
}

func (m *machine) fill(a args) {
	b := m.buffers[a[0]]
	m.write(b, m.streams[a[1]], m.way(), m.newContent(b))
}

func (m *machine) write(b *buffer, s *stream, way string, c content) bool {
	if !m.reach(b, s, way) {
		return false
	}
	s = m.runner(b, s, way)
	m.launchKernel(s, m.kernelOn(s, way, func(raw cuda.Stream) error { return m.dev.Fill(raw, b.addr, c.size, c.seed) }), b.written(s, way))
	*b.contentOn(s) = c
	return true
}

func (m *machine) check(a args) { m.read(m.buffers[a[0]], m.streams[a[1]], m.way()) }

func (m *machine) read(b *buffer, s *stream, way string) {
	if m.reach(b, s, way) {
		s = m.runner(b, s, way)
		c := b.observe(s)
		m.launchKernel(s, m.kernelOn(s, way, func(raw cuda.Stream) error { return m.dev.Check(raw, b.addr, c.size, c.seed) }), b.read(s, way))
	}
}

// kernelOn returns a function that queues a kernel on s. In a capture, the way "child"
// puts the kernel in a graph of its own, which becomes one node of the capture.
func (m *machine) kernelOn(s *stream, way string, kernel func(cuda.Stream) error) func() error {
	if way != "child" || s.graph == nil {
		return func() error { return kernel(s.raw) }
	}
	return func() error {
		d := m.dev.Driver
		side, err := d.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
		m.must(err)
		m.must(d.StreamBeginCapture(side, cuda.CaptureRelaxed))
		m.must(kernel(side))
		child, err := d.StreamEndCapture(side)
		m.must(err)
		return errors.Join(m.dev.CaptureGraph(s.raw, child), d.GraphDestroy(child), d.StreamDestroy(side))
	}
}

// add derives one buffer from another. A source that is declared is reached
// through a table, so that its address is in no node of the graph.
func (m *machine) add(a args) {
	dst, src, s, way := m.buffers[a[0]], m.buffers[a[1]], m.streams[a[2]], m.way()
	if !m.reach(dst, s, "") || !m.reach(src, s, way) {
		return
	}
	c := src.observe(s)
	c = content{c.seed + 1, min(c.size, dst.span())}
	m.launchKernel(s, func() error {
		if way == "" || way == "unnoted" {
			return m.dev.Add(s.raw, dst.addr, src.addr, c.size, 1)
		}
		return m.dev.AddIndirect(s.raw, dst.addr, m.tableEntry(src.addr), c.size, 1)
	}, src.read(s, way), dst.written(s, ""))
	*dst.contentOn(s) = c
}

// A pointerTable is the unused rest of some pinned words, each written once.
type pointerTable []cuda.DevicePtr

const tableBytes = 4 * kiB

// tableEntry returns the address of a word that holds p. The caller is inside raw.
func (m *machine) tableEntry(p cuda.DevicePtr) cuda.DevicePtr {
	if len(m.table) == 0 {
		words, err := m.dev.Driver.MemHostAlloc(tableBytes)
		m.must(err)
		m.table = unsafe.Slice((*cuda.DevicePtr)(words), tableBytes/8)
		m.cleanups = append(m.cleanups, func() error {
			return errors.Join(m.dev.Driver.CtxSynchronize(), m.dev.Driver.MemFreeHost(words))
		})
	}
	entry := &m.table[0]
	*entry, m.table = p, m.table[1:]
	return cuda.DevicePtr(uintptr(unsafe.Pointer(entry)))
}

func (m *machine) endUse(a args) {
	m.ok(m.buffers[a[0]].Done(m.streams[a[1]].Stream))
	if m.loan != nil {
		delete(m.loan.readers, m.buffers[a[0]])
	}
}
