package fuzz

// The steps in which the host touches memory that the device uses.

import (
	"bytes"
	"context"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/transfer"
)

func (m *machine) prefetch(a args) {
	m.ok(m.buffers[a[0]].Prefetch(m.streams[a[1]].Stream, alloc.Side(m.way() == "host")))
}

// hostRead reads a managed buffer that a stream has just written.
func (m *machine) hostRead(a args) {
	b := m.buffers[a[0]]
	if m.stall == nil && m.write(b, m.streams[a[1]], "", m.newContent(b)) {
		m.readOnHost(b)
	}
}

// hostReadResult launches a graph, and reads the managed buffers that it writes.
func (m *machine) hostReadResult(a args) {
	g := m.graphs[a[0]]
	launches := g.pool.launches
	m.launch(a)
	if g.ours == nil || g.pool.launches == launches || m.stall != nil || len(m.open) > 0 || m.faulted() {
		return
	}
	for _, u := range g.uses {
		if u.write && u.managed() && !u.freed {
			m.readOnHost(u.buffer)
		}
	}
}

func (m *machine) readOnHost(b *buffer) {
	memory, err := b.HostBytes(context.Background())
	if !m.ok(err) {
		return
	}
	if m.dev.Sim != nil {
		m.dev.Sim.Host(sim.Read(b.addr, b.content.size))
	}
	if !bytes.HasPrefix(memory, testdevice.Pattern(b.content.size, b.content.seed)) {
		m.failf("the host read wrong bytes in a managed buffer")
	}
}

// pinOwn pins a Go slice, copies it into a buffer, and overwrites it once it is unpinned.
func (m *machine) pinOwn(a args) {
	b, s, pin := m.buffers[a[0]], m.streams[a[1]], m.a.Pin
	if b.pool == nil || !usable(s, b) || len(m.open) > 0 {
		return
	}
	if m.way() == "read-only" {
		pin = m.a.PinReadOnly
	}
	c := m.newContent(b)
	c.size = min(c.size, mostStaged)
	data := testdevice.Pattern(c.size, c.seed)
	r, err := pin(data)
	if !m.ok(err, alloc.ErrUnsupported) {
		return
	}
	b.leaves(s, c, m.transfer(s, func() error { return second(transfer.Copy(s.Stream, m.view(b, c.size), r.Pinned())) }, b.written(s, "")))
	if !m.ok(r.Unpin(context.Background())) {
		m.raw(func(cuda.Driver) error { return r.Unpin(context.Background()) })
	}
	clear(data)
}
