package fuzz

import (
	"slices"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
)

// A loan is lent work. To the model it is a graph that is launched once, and all of whose
// buffers are transient.
type loan struct {
	graph
	scope   *capture.Lent
	outputs []*buffer // the transient and the lasting
	// readers have the address of an output from before it became transient.
	readers map[*buffer]*stream
}

// lentSteps are those that run in lent work. Others are skipped.
var lentSteps = []string{
	"end-lend", "lent-transient", "lent-handed", "lent-lasting", "alloc", "alloc-aligned", "alloc-scoped", "alloc-in", "pin", "free", "fill", "check",
	"add", "done", "copy", "zero", "upload", "download", "lookup", "record", "wait", "await", "sync", "sync-device", "advance", "finish",
	"destroy", "limit-pool", "reserve-pool", "trim", "limit", "snapshot", "fail", "heal",
}

func (l *loan) adopt(b *buffer) *buffer {
	if b != nil {
		b.graph, b.transient = &l.graph, true
	}
	return b
}

func (m *machine) lend(a args) {
	s, h := m.streams[a[0]], m.handles[a[1]]
	l := &loan{graph: graph{pool: h.pool, origin: s, lent: true}, readers: map[*buffer]*stream{}}
	err := lendAndRecover(h.graphs, s.Stream, func(scope *capture.Lent) error {
		if h.pool.ordered || h.pool.asleep || s.undeclared {
			m.failf("an ordered or sleeping pool was lent, or one was lent to a stream with undeclared uses")
		}
		h.pool.launches++
		m.loan, l.scope, l.validAt, h.pool.latest = l, scope, h.pool.launches, &l.graph
		m.runSteps(&l.graph)
		switch l.how {
		case "panic":
			panic(errBody)
		case "error":
			return errBody
		}
		return nil
	})
	m.loan = nil
	switch {
	case l.scope != nil && l.how != "":
		m.refused("lent work that fails", err, errBody)
	case l.scope != nil:
		m.must(err)
	case h.pool.ordered || s.undeclared:
		m.refused("lending an ordered pool, or to a stream with undeclared uses", err, alloc.ErrUnsupported)
	case h.pool.asleep:
		m.refused("lending a sleeping pool", err, alloc.ErrAsleep)
	default:
		m.refused("lending that did not run its work", err)
		h.pool.latest = nil
	}
	for _, b := range m.buffers {
		output := slices.Contains(l.outputs, b)
		if b != nil && (output && err != nil || !output && b.graph == &l.graph) {
			m.forget(b)
		} else if s := l.readers[b]; s != nil {
			c := b.content
			s.seal()
			m.launchKernel(s, func() error { return m.dev.Check(s.raw, b.addr, c.size, c.seed) }, b.read(s, ""))
		}
	}
}

func lendAndRecover(pool *capture.Pool, s alloc.Stream, work func(*capture.Lent) error) (err error) {
	defer func() {
		if r := recover(); r == any(errBody) {
			err = errBody
		} else if r != nil {
			panic(r)
		}
	}()
	return pool.Lend(s, work)
}

func (m *machine) endLend(args) { m.loan.ending, m.loan.how = true, m.way() }

func (m *machine) lentTransient(a args) {
	b := m.buffers[a[0]]
	m.must(m.loan.scope.Transient(b.Buffer))
	m.loan.outputs = append(m.loan.outputs, b)
}

// lentHanded gives a stream the address of a buffer, and then makes the buffer transient. The
// stream reads it after the work has returned, with no further word to the allocator.
func (m *machine) lentHanded(a args) {
	if b, s := m.buffers[a[0]], m.streams[a[1]]; m.reach(b, s, "") {
		m.lentTransient(a)
		m.loan.readers[b] = s
	}
}

func (m *machine) lentLasting(a args) {
	l, size := m.loan, sizes.bytes(a[2])
	got, err := l.scope.AllocLasting(size)
	if b := m.admit(a[0], got, err, size, l.origin, l.pool); b != nil {
		l.outputs = append(l.outputs, b)
		m.writeNew(b, l.origin)
	}
}
