package fuzz

import (
	"bytes"
	"context"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/transfer"
)

// mostStaged bounds the bytes that go to or from a Go slice.
const mostStaged = 4 * kiB

// transfer makes a call of package transfer, which notes its uses by itself, and
// reports whether it succeeded.
func (m *machine) transfer(s *stream, call func() error, uses ...use) (ok bool) {
	m.inOrder(s, func() { ok = m.ok(call()) }, uses)
	if !ok && s.graph != nil { // nobody knows what the graph now holds
		s.graph.ending, s.graph.doom = true, errBody
	}
	return ok
}

func usable(s *stream, buffers ...*buffer) bool {
	for _, b := range buffers {
		if ok, _ := b.mayUse(s); !ok || b.span() == 0 {
			return false
		}
	}
	return true
}

// leaves models what a call has written, which is unknown if it failed.
func (b *buffer) leaves(s *stream, c content, succeeded bool) {
	if *b.contentOn(s) = c; !succeeded {
		*b.contentOn(s) = content{}
	}
}

func parts[D transfer.Memory](dst D, src *buffer, spans []transfer.Span) transfer.Group {
	if src.pool == nil {
		return transfer.Parts(dst, src.pinned, spans)
	}
	return transfer.Parts(dst, src.Buffer, spans)
}

// copy is one copy, or a batch that also has small ones after the half that is
// modelled.
func (m *machine) copy(a args) {
	dst, src, s := m.buffers[a[0]], m.buffers[a[1]], m.streams[a[2]]
	if dst == src || !usable(s, dst, src) {
		return
	}
	size, c := min(dst.span(), src.span()), src.observe(s)
	spans := []transfer.Span{{Size: size}}
	if m.way() != "" && size >= 256 {
		spans[0].Size = size / 2 &^ 3
		for i := range int64(5) {
			spans = append(spans, transfer.Span{Dst: size - 8*i - 3, Src: i, Size: 3})
		}
	}
	group := parts(dst.Buffer, src, spans)
	if dst.pool == nil {
		group = parts(dst.pinned, src, spans)
	}
	method := map[string]transfer.Method{"driver-batch": transfer.DriverBatch, "singles": transfer.Singles}[m.way()]
	ok := m.transfer(s, func() error { return second(method.Batch(s.Stream, group)) }, src.read(s, ""), dst.written(s, ""))
	dst.leaves(s, content{c.seed, min(c.size, spans[0].Size)}, ok)
}

func (m *machine) view(b *buffer, size int64) alloc.Buffer {
	view, err := b.Slice(0, size)
	m.must(err)
	return view
}

func (m *machine) zero(a args) {
	if b, s := m.buffers[a[0]], m.streams[a[1]]; b.pool != nil && usable(s, b) {
		ok := m.transfer(s, func() error { return second(transfer.Fill(s.Stream, b.Buffer, byte(0))) }, b.written(s, ""))
		b.leaves(s, content{}, ok)
	}
}

func (m *machine) upload(a args) {
	b, s := m.buffers[a[0]], m.streams[a[1]]
	if b.pool == nil || !usable(s, b) {
		return
	}
	c := m.newContent(b)
	c.size = min(c.size, mostStaged)
	data := testdevice.Pattern(c.size, c.seed)
	b.leaves(s, c, m.transfer(s, func() error {
		defer clear(data) // the slice is ours again
		return second(transfer.Upload(context.Background(), s.Stream, m.view(b, c.size), data))
	}, b.written(s, "")))
}

func (m *machine) download(a args) {
	b, s := m.buffers[a[0]], m.streams[a[1]]
	if b.pool == nil || !usable(s, b) {
		return
	}
	got := make([]byte, min(b.content.size, mostStaged))
	ok := m.transfer(s, func() error {
		return transfer.Download(context.Background(), s.Stream, got, m.view(b, int64(len(got))))
	}, b.read(s, ""))
	if ok && !bytes.Equal(got, testdevice.Pattern(int64(len(got)), b.content.seed)) {
		m.failf("Download gave wrong bytes")
	}
}
