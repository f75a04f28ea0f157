package fuzz

// The oracle of other libraries' captures. The allocator can follow hidden streams by a context
// event, but that breaks every open capture, so it may use one only when memory is short. In
// a script with undeclared uses, a hidden stream is therefore captured during each step that
// has room to spare, and that capture must survive.

import (
	"slices"

	"github.com/gpumem/gpumem/cuda"
)

// besideCapture runs a step, under a hidden stream's capture if that must survive it.
func (m *machine) besideCapture(step func()) {
	if !m.has(undeclared|mixed) || !m.sparesCaptures() {
		step()
		return
	}
	if m.bystander == 0 {
		m.bystander = m.newHiddenStream()
	}
	name := m.step.op.name
	m.raw(func(d cuda.Driver) error { return d.StreamBeginCapture(m.bystander, cuda.CaptureGlobal) })
	var err error
	func() {
		defer func() { // also if the step ends the script
			err = m.tryRaw(func(d cuda.Driver) error {
				made, err := d.StreamEndCapture(m.bystander)
				if err != nil {
					return err
				}
				return d.GraphDestroy(made)
			})
		}()
		step()
	}()
	if m.stopIfLost(); err != nil {
		m.failf("%s broke a hidden stream's capture, with room to spare: %w", name, err)
	}
}

// sparesCaptures reports whether the current step has no reason to break a capture.
func (m *machine) sparesCaptures() bool {
	size := int64(1024 * miB) // more than any step takes
	switch m.step.op.name {
	case "capture", "lend": // whose bodies have steps of their own
		return false
	case "review-spills": // which may need a context event to let host pages go
		return m.spilling.SpillReserved == 0
	case "sync-device":
		return m.way() != "context"
	case "alloc", "alloc-in", "alloc-aligned", "alloc-exported", "lasting", "lent-lasting":
		size = sizes.bytes(m.step.args[2])
	case "alloc-scoped", "alloc-elastic", "alloc-elastic-in", "back", "wake", "wake-all", "reseat", "reseat-under-work", "reserve", "reserve-pool", "stall", "intrude":
	case "alloc-available", "budget": // which fill the device
		return false
	default:
		return true
	}
	if m.armed && m.how == "no-memory" || slices.ContainsFunc(m.pools, func(p *pool) bool { return !m.unlimited(p) }) {
		return false
	}
	if m.has(noVirtual | plainOnly) { // a pool's reservation then has no pages, and so looks like room
		for _, p := range m.pools {
			size += p.floor
		}
	}
	m.exempt.Inc() // a snapshot asks the driver for the free memory
	defer m.exempt.Dec()
	return m.room(m.a.Snapshot()) >= size+capacities.bytes(m.capacity)/4+32*miB
}
