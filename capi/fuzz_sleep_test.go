//go:build linux && cgo

package capi

import (
	"slices"

	"github.com/gpumem/gpumem/internal/testing/ctable"
)

// sleepAll puts every device to sleep, does what a sleeping program may, and wakes them.
func (m *machine) sleepAll(a args) bool {
	var bytes int64
	for b := range m.occupants {
		bytes += b.size
	}
	if m.work != nil || bytes > 40*miB { // the host's bytes are real
		return false
	}
	var discard, leave []uint64
	for p := range each(m.pools[:]) {
		if p.asleep {
			leave = append(leave, p.id)
		}
	}
	discarded := m.pools[a[0]]
	if discarded != nil {
		discard = append(discard, discarded.id)
	}
	var slept ctable.Slept
	sleep := func() (err error) {
		slept, err = table.Sleep(discard...)
		return err
	}
	if m.anyOpen() {
		refused("sleep during a capture", sleep(), ctable.Capture)
		return true
	}
	if !m.ok(sleep, m.besideCaptures()...) {
		return true
	}
	m.verifyBooks()
	same("the devices' bytes against what stayed", m.dev.Sim.Usage().PhysicalBytes, slept.Plain+slept.Shared)
	for _, p := range m.allPools {
		p.latest = nil
		for _, b := range p.buffers {
			b.filled = b.filled && (p != discarded || p.asleep)
		}
	}
	for s := range each(m.streams[:]) {
		for b := range each(m.buffers[:]) { // a shelf may have such a size
			refused("alloc in sleep", second(table.Alloc(s.Stream, b.size, 0, 0)), ctable.Asleep)
		}
	}
	for g := range each(m.graphs[:]) {
		refused("a graph in sleep", table.GraphCheck(g.id), ctable.Asleep)
	}
	if b := m.buffers[a[1]]; b != nil {
		m.freeBuffer(b, "quickly")
	}
	switch m.way() {
	case "trim":
		m.ok(func() error { return table.Trim(0, "") })
	case "close-pool":
		if p := pick(m.pools[:], a[0]+1, func(p *pool) bool { return !p.asleep }); p != nil {
			m.dropOpen(p)
		}
	}
	m.verifyAll(args{})
	m.wakeAll(leave)
	return true
}

// wakeAll lifts the limits, if they were lowered below what was reserved.
func (m *machine) wakeAll(leave []uint64) {
	wake := func() error { return table.Wake(leave...) }
	if !m.ok(wake, ctable.OutOfMemory) {
		for i := range devices {
			d := &m.devices[i]
			must(table.SetLimit(i, 0))
			must(table.SetDefaultLimit(i, 0))
			d.limit, d.defaultLimit = 0, 0
		}
		m.ok(wake)
	}
	for p := range each(m.pools[:]) {
		p.reserved = get(table.PoolUsage(p.id)).Reserved
	}
	if !slices.ContainsFunc(m.allPools, func(p *pool) bool { return p.asleep }) {
		must(table.GraphCheck(0))
	}
}

// budget measures a warm-up of one buffer.
func (m *machine) budget(a args) bool {
	s := pick(m.streams[:], a[1], m.lasts)
	if s == nil || m.work != nil || m.besideCaptures() != nil || !m.ok(func() error { return table.BudgetBegin(s.Device) }) {
		return false
	}
	m.allocate(a[0], s, bytesOf(m.step.word(2)), nil, "filled")
	m.makeRoom(a[0])
	var bytes int64
	m.last(func() error { return table.BudgetEnd(s.Device, &bytes) }, ctable.OutOfMemory)
	refused("a second end of a budget", table.BudgetEnd(s.Device, nil), ctable.Invalid)
	if bytes < 0 || bytes > m.capacity {
		failf("a budget of %d bytes", bytes)
	}
	// An empty warm-up sets nothing aside, so that later steps have the room that the model expects.
	must(table.BudgetBegin(s.Device))
	must(table.BudgetEnd(s.Device, &bytes))
	m.devices[s.Device].budgeted = true
	return true
}
