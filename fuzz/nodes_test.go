package fuzz

import (
	"errors"
	"os"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

// The nodes that libraries add to a capture, beside plain kernels.

func (m *machine) registerKernels() {
	m.dev.Sim.Register("packed", []int{4, 4, 4}, func(k *sim.Kernel) { k.Declare(sim.Write(cuda.DevicePtr(k.Arg(1)|k.Arg(2)<<32), 4)) })
	m.dev.Sim.Register("urgent", nil, func(k *sim.Kernel) {
		if k.Priority() >= 0 {
			k.Declare(sim.Read(0, 1)) // a bad access is a kernel's way to report
		}
	})
}

// touch writes to a buffer by a node that hides its address, or shows it in an odd place.
func (m *machine) touch(a args) {
	b, s, way := m.buffers[a[0]], m.streams[a[1]], m.way()
	switch {
	case b.span() == 0, way != "memory-operation" && m.dev.Sim == nil:
		return
	case way == "host-function" && b.pool != nil, way == "memory-operation" && (b.pool == nil || b.managed()):
		return
	case way == "conditional" && b.transient: // it must be noted
		return
	case !m.reach(b, s, "unnoted"):
		return
	}
	m.launchKernel(s, func() error {
		switch way {
		case "memory-operation":
			return m.dev.Driver.StreamWriteValue32(s.raw, b.addr, 1)
		case "packed":
			return m.dev.Sim.Launch(s.raw, "packed", 0, uint64(uint32(b.addr)), uint64(b.addr>>32))
		case "conditional":
			return m.dev.Sim.CaptureNode(s.raw, cuda.NodeConditional, sim.Write(b.addr, 4))
		}
		return m.dev.Sim.CaptureNode(s.raw, cuda.NodeHost, sim.Write(b.addr, 4))
	}, b.written(s, "unnoted"))
	*b.contentOn(s) = content{}
}

// weakFork forks a stream behind a kernel that reads a buffer, and has only begun.
func (m *machine) weakFork(a args) {
	s, from, b := m.streams[a[0]], m.streams[a[1]], m.buffers[a[2]]
	if m.dev.Sim == nil || !m.reach(b, from, "") { // only some GPUs have these edges
		return
	}
	begun, c := m.recordRaw(from), b.observe(from)
	attributes := sim.LaunchAttributes{LaunchCompletion: begun}
	if m.way() == "programmatic" {
		attributes = sim.LaunchAttributes{Programmatic: begun}
	}
	m.launchKernel(from, func() error {
		return errors.Join(m.dev.SetNextLaunch(from.raw, attributes), m.dev.Check(from.raw, b.addr, c.size, c.seed))
	}, b.read(from, ""))
	m.raw(func(d cuda.Driver) error { return d.StreamWaitEvent(s.raw, begun) })
	from.graph.enter(s)
	from.graph.hidden = true
}

// oddity adds a node that changes how its graph must be made.
func (m *machine) oddity(a args) {
	s, way := m.streams[a[0]], m.way()
	if m.dev.Sim == nil {
		return
	}
	m.launchKernel(s, func() error {
		switch {
		case way == "allocation":
			return m.dev.CaptureNode(s.raw, cuda.NodeMemAlloc)
		case way == "priority" && s.way == "urgent" && s.graph.origin.way != "urgent":
			return m.dev.Sim.Launch(s.raw, "urgent")
		case way == "nccl" && os.Getenv("NCCL_GRAPH_REGISTER") == "":
			s.graph.nccl = true
			return m.dev.Sim.EnqueueNamed(s.raw, "ncclDevKernel_Generic")
		}
		return nil
	})
}

// pagesChange reports whether the pages under a graph of p surely can change.
func (m *machine) pagesChange(p *pool) bool {
	return !p.plain && !p.ordered && !m.has(noVirtual|plainOnly)
}

// A keptPool is one of whose buffers a graph reads, through a table that each launch sets.
type keptPool struct {
	pool    *pool
	entry   cuda.DevicePtr
	current *buffer
}

func (m *machine) keepPool(a args) {
	s, h := m.streams[a[0]], m.handles[a[1]]
	g := s.graph
	if g.kept != nil || h.pool.asleep {
		return
	}
	m.must(g.scope.KeepPool(h.eager))
	m.launchKernel(s, func() error {
		g.kept = &keptPool{pool: h.pool, entry: m.tableEntry(0)}
		return m.dev.AddIndirect(s.raw, m.tableEntry(0), g.kept.entry, 4, 0)
	})
}

// swapIn points the graph's table at the pool's youngest written buffer, if there is one.
// The allocator is not told.
func (m *machine) swapIn(g *graph, s *stream) bool {
	k := g.kept
	for _, b := range slices.Backward(k.pool.buffers) {
		if b.freed || b.content.size == 0 || slices.ContainsFunc(g.uses, func(u *graphUse) bool { return u.buffer == b }) {
			continue
		}
		k.current = b
		m.waitFor(s, b.past, false, nil)
		m.raw(func(d cuda.Driver) error {
			if g.ready != 0 {
				m.must(d.StreamWaitEvent(s.raw, g.ready))
			}
			m.must(d.StreamWriteValue32(s.raw, k.entry, uint32(b.addr)))
			m.must(d.StreamWriteValue32(s.raw, k.entry+4, uint32(b.addr>>32)))
			return nil
		})
		g.ready = m.recordRaw(s)
		return true
	}
	return false
}

func (k *keptPool) used(launch access) { k.current.past = append(k.current.past, launch) }
