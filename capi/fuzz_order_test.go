//go:build linux && cgo

package capi

import (
	"cmp"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

// An access is a kernel or a launch, with a raw event behind it that gpumem knows nothing of.
type access struct {
	on         *stream
	event      cuda.Event
	write      bool
	undeclared bool // gpumem was not told of it
}

// An owner is a stream and a pool. Under PyTorch's rule only its owner gets a freed block at once.
type owner struct {
	*stream
	*pool
}

func (b *buffer) owner() owner { return owner{cmp.Or(b.home.first, b.home), b.pool} }

// An order is what later accesses must follow, either outside captures or inside one.
type order struct {
	past map[*buffer][]access
	// debts has the accesses to each owner's freed buffers that were undeclared, or its own.
	// The users of its next buffers wait for those, and for nothing else.
	debts map[owner][]access
}

// orderOf returns the order that the next work on s is part of.
func (m *machine) orderOf(s *stream) *order {
	if s.graph != nil {
		return &s.graph.order
	}
	return &m.eager
}

func (o *order) set(b *buffer, past []access) {
	if o.past == nil {
		o.past, o.debts = map[*buffer][]access{}, map[owner][]access{}
	}
	o.past[b] = past
}

// note adds an access that has waited for all that it conflicts with.
func (o *order) note(b *buffer, a access) {
	if a.write {
		o.set(b, nil)
	}
	o.set(b, append(o.past[b], a))
}

// freed turns the accesses to b into its owner's debts.
func (o *order) freed(b *buffer) {
	for _, a := range o.past[b] {
		if to := b.owner(); b.home.undeclared() && (a.undeclared || a.on == b.home) {
			a.write, a.undeclared = true, true
			if !slices.Contains(o.debts[to], a) {
				o.debts[to] = append(o.debts[to], a)
			}
		}
	}
}

// waitFor makes s wait for those of past that conflict with a read or a write.
func (m *machine) waitFor(s *stream, past []access, write bool) {
	for _, old := range past {
		if old.on != s && (write || old.write) {
			m.raw(s.Device, func(d *sim.Driver) error { return d.StreamWaitEvent(s.Handle, old.event) })
		}
	}
}

// accessed returns the write that was just queued on s.
func (m *machine) accessed(s *stream) access {
	a := access{on: s, write: true}
	m.raw(s.Device, func(d *sim.Driver) error {
		a.event = get(d.EventCreate(cuda.EventDisableTiming))
		return d.EventRecord(a.event, s.Handle)
	})
	m.cleanups = append(m.cleanups, func() { m.raw(s.Device, func(d *sim.Driver) error { return d.EventDestroy(a.event) }) })
	return a
}

// await makes the host wait.
func (m *machine) await(past []access) {
	for _, a := range past {
		m.raw(a.on.Device, func(d *sim.Driver) error { return d.EventSynchronize(a.event) })
	}
}

// latest adds an access to a list that needs only each stream's last.
func latest(past []access, a access) []access {
	a.write = true
	return append(slices.DeleteFunc(past, func(old access) bool { return old.on == a.on }), a)
}
