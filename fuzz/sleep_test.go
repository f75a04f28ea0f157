package fuzz

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// asleepSteps are those that run while the whole allocator sleeps. Others are skipped.
var asleepSteps = []string{
	"wake-all", "free", "check", "lookup", "destroy", "give-back", "pool", "graph-pool", "share", "close-pool", "limit-pool",
	"trim", "trim-pinned", "limit", "snapshot", "fail", "heal", "lease", "release", "sync", "sync-device", "close",
}

// savedBytes returns about how much a sleep of the pool would copy.
func savedBytes(p *pool, stats snapshot.PoolStats) int64 {
	if p.ordered {
		return stats.Reserved
	}
	return stats.Live + stats.Held
}

func (p *pool) fallAsleep(keep bool, reserved int64) {
	p.asleep, p.latest, p.size = true, nil, reserved
	for _, b := range p.buffers {
		if !keep || b.transient {
			b.content = content{}
		}
	}
}

func (m *machine) statsOf(p *pool) (stats snapshot.PoolStats) {
	for _, each := range m.a.Stats().Pools {
		if each.ID == p.id {
			stats = each
		}
	}
	return stats
}

func (m *machine) exportPages(a args) {
	b := m.buffers[a[0]]
	if m.dev.Sim != nil && b.pool != nil && !b.inCapture() {
		if pages, err := b.ExportPages(); m.ok(err, alloc.ErrUnsupported, alloc.ErrAsleep) {
			m.must(pages.Close())
			b.exported = true
		}
		b.pool.mayKeepPages = true
	}
}

func (m *machine) sleepAll(args) {
	most := map[string]int64{"keep": mostKept, "keep-much": 48 * miB}[m.way()]
	var discard []pools.ID
	before := map[*pool]int64{}
	for _, p := range m.pools {
		stats := m.statsOf(p)
		if before[p] = stats.Reserved; savedBytes(p, stats) > most && m.dev.Sim != nil {
			discard = append(discard, p.id)
		}
	}
	slept, err := m.a.Sleep(context.Background(), discard...)
	if len(m.open) > 0 {
		m.refused("Sleep during a capture", err, alloc.ErrCapturing)
		return
	}
	if m.has(integrated) && errors.Is(err, alloc.ErrOutOfMemory) || !m.ok(err) { // there, the copy needs the device's own memory
		return
	}
	m.asleep = true
	m.same("reserved bytes against what stayed", m.a.Stats().Reserved, slept.Plain+slept.Shared+slept.Registered)
	mayStay := m.has(noVirtual|plainOnly|fewAddresses) || slices.ContainsFunc(m.pools, func(p *pool) bool { return p.plain || p.mayKeepPages })
	if !mayStay && slept.Plain+slept.Shared > 0 {
		m.failf("memory stayed for no reason: %+v", slept)
	}
	for _, p := range m.pools {
		if !p.asleep && m.statsOf(p).Asleep {
			p.fallAsleep(!slices.Contains(discard, p.id), before[p])
			p.withAll, p.mayKeepPages = true, p.mayKeepPages || slept.Plain+slept.Shared+slept.Registered > 0
		}
	}
	for _, b := range m.buffers {
		if b != nil && b.exported && b.content.size > 0 { // as the importer may
			m.raw(func(d cuda.Driver) error {
				if err := m.dev.Check(cuda.StreamLegacy, b.addr, b.content.size, b.content.seed); err != nil {
					return err
				}
				return d.StreamSynchronize(cuda.StreamLegacy)
			})
		}
	}
	m.checkAllRefused()
}

func (m *machine) checkAllRefused() {
	for _, s := range m.streams {
		if !s.running() {
			continue
		}
		m.refused("allocating in sleep", second(s.Alloc(256)), alloc.ErrAsleep)
		for _, g := range m.graphs {
			if g != nil && g.ours != nil {
				m.refused("a launch in sleep", g.ours.Launch(s.Stream), alloc.ErrAsleep)
			}
		}
	}
}

func (m *machine) hasHandle(p *pool) bool {
	return slices.ContainsFunc(m.handles[:], func(h *handle) bool { return h != nil && h.pool == p })
}

func (m *machine) wakeAll(args) {
	if m.asleep {
		m.checkAllRefused()
	}
	if m.way() == "beside-trims" && m.dev.Sim != nil && !m.armed {
		// A wake drops the heap's lock for its copies, so another thread can get in.
		m.dev.Sim.SetHook(func(method string) {
			if method == "MemcpyAsync" {
				var other sync.WaitGroup
				other.Go(func() { _, _ = m.a.Trim(0) }) // the next step finds a failed device
				other.Wait()
			}
		})
		defer m.dev.Sim.SetHook(m.beforeCall)
	}
	m.tryWakeAll(m.way() == "leave", alloc.ErrOutOfMemory)
}

// tryWakeAll may leave asleep the pools that slept alone.
func (m *machine) tryWakeAll(leaving bool, allowed ...error) {
	var leave []pools.ID
	for _, p := range m.pools {
		if leaving && p.asleep && !p.withAll {
			leave = append(leave, p.id)
		}
	}
	if !m.ok(m.a.Wake(context.Background(), leave...), allowed...) {
		return
	}
	m.asleep = false
	for _, p := range m.pools {
		p.asleep = p.asleep && !p.withAll && (leaving || !m.hasHandle(p))
		p.withAll = false
	}
}

// wakeForGood needs no more room than there was before the sleep.
func (m *machine) wakeForGood() {
	if m.asleep {
		m.must(m.a.SetLimit(0))
		m.limit = 0
		m.tryWakeAll(true)
	}
}
