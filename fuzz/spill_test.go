package fuzz

import (
	"strings"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/snapshot"
)

func (m *machine) setSpill(a args) {
	bytes := totals.bytes(a[0])
	if err := m.a.SetSpill(bytes); bytes > 0 && (m.has(noVirtual) || m.has(plainOnly) || m.has(integrated)) && m.dev.Sim != nil {
		m.refused("asking for spill where there can be none", err, alloc.ErrUnsupported)
	} else {
		m.ok(err, alloc.ErrUnsupported)
	}
}

func (m *machine) reviewSpills(args) { m.parts().Heap().ReviewSpills() }

// verifySpill holds the host pages to the device, to their limit and to the pools that may have them.
func (m *machine) verifySpill(stats snapshot.Stats) {
	before := m.spilling
	m.spilling = stats
	if m.dev.Sim != nil && !m.has(wsl) { // where a page takes memory only once it is mapped
		m.same("host pages against the driver's", stats.SpillReserved, m.dev.Sim.Usage().HostPageBytes)
	}
	waking := m.step.op == nil || strings.HasPrefix(m.step.op.name, "wake") || m.next == len(m.steps)
	if stats.SpillReserved > max(stats.SpillLimit, before.SpillReserved) && !waking {
		m.failf("host pages grew to %d bytes, past the limit of %d", stats.SpillReserved, stats.SpillLimit)
	}
	for _, p := range stats.Pools {
		if p.Spilled > 0 && p.Kind == snapshot.GraphPool {
			m.failf("a graph pool has %d bytes on the host", p.Spilled)
		}
		if p.Cached < 0 {
			m.failf("a pool has %d cached bytes", p.Cached)
		}
	}
}
