//go:build linux && cgo

package capi

import (
	"slices"

	"github.com/gpumem/gpumem/internal/testing/ctable"
)

type pool struct {
	id     uint64
	name   string
	kind   ctable.PoolKind
	device int
	opens  int
	// named is set if the pool stands in for another in a capture that nobody announced.
	named *pool

	buffers          []*buffer // all that it has had
	limit, liveLimit int64
	reserved         int64 // as it was last seen
	asleep           bool
	rewound          bool   // it has had a checkpoint, so its graphs keep nothing in place
	latest           *graph // a scratch pool's last launch or lent work
	// The program orders the launches of a graph pool with all accesses to the pool.
	accesses, launched []access
}

var poolKinds = map[string]ctable.PoolKind{
	"eager": ctable.EagerPool, "plain": ctable.PlainPool, "graph": ctable.GraphPool,
	"sleepable": ctable.SleepablePool, "read-only": ctable.ReadOnlyPool, "scratch": ctable.ScratchPool,
}

// number returns the id of p, or 0 for the default pool.
func (p *pool) number() uint64 {
	if p == nil {
		return 0
	}
	return p.id
}

// apart reports whether the default limit leaves p out. It covers the default pool, which is nil.
func (p *pool) apart() bool {
	return p != nil && (p.kind != ctable.GraphPool && p.kind != ctable.ScratchPool || p.named.apart())
}

func (p *pool) launches() []access {
	if p == nil {
		return nil
	}
	return p.launched
}

// liveIn returns the bytes that count towards a pool's limit.
func (m *machine) liveIn(p *pool) (bytes int64) {
	for b := range each(m.buffers[:]) {
		if (b.counted() || b.elastic && !b.unbacked) && b.pool != nil && (b.pool == p || b.pool.named == p) {
			bytes += b.rounded()
		}
	}
	return bytes
}

// openPool opens a pool on the device of a stream. Each slot has its own name.
func (m *machine) openPool(a args) bool {
	s, p := pick(m.streams[:], a[1], nil), m.pools[a[0]]
	if s == nil {
		return false
	}
	if slot := vacant(m.pools[:], a[0]); slot != nil {
		p = &pool{kind: poolKinds[m.way()], device: s.Device}
		*slot = p
		p.name = aPool[slices.Index(m.pools[:], p)]
		m.allPools = append(m.allPools, p)
	}
	var id uint64
	m.ok(func() (err error) {
		id, err = table.PoolOpen(p.device, p.name, p.kind)
		return err
	})
	if p.opens++; p.opens == 1 {
		p.id = m.newID(id)
	}
	same("the id of a pool that is opened again", id, p.id)
	return true
}

func (m *machine) closePool(a args) bool {
	p := pick(m.pools[:], a[0], func(p *pool) bool { return m.work == nil || m.work.pool != p })
	if p != nil {
		m.dropOpen(p)
	}
	return p != nil
}

func (m *machine) dropOpen(p *pool) {
	m.last(func() error { return table.PoolClose(p.id) })
	if p.opens--; p.opens > 0 {
		return
	}
	vacate(m.pools[:], p)
	m.stale = append(m.stale, p.id)
	for g := range each(m.graphs[:]) {
		if g.pool == p && !g.open {
			m.forgetGraph(g)
		}
	}
}

func (m *machine) limitPool(a args) bool {
	p := pick(m.pools[:], a[0], nil)
	if p == nil {
		return false
	}
	if m.way() != "live" {
		m.verifyBooks() // which notes what the pool has reserved
	}
	bytes, set := bytesOf(m.step.word(1)), table.PoolSetLimit
	limit, liveLimit := bytes, int64(0)
	if m.way() == "live" {
		set, limit, liveLimit = table.PoolSetLiveLimit, 0, bytes
	}
	m.ok(func() error { return set(p.id, bytes) })
	p.limit, p.liveLimit = limit, liveLimit
	return true
}

func (m *machine) sleep(a args) bool {
	p := pick(m.pools[:], a[0], func(p *pool) bool { return p.kind >= ctable.SleepablePool && !p.asleep })
	if p == nil || m.anyOpen() {
		return false
	}
	for g := range each(m.graphs[:]) {
		if g.kind != "recorded" {
			m.await(g.launches)
		}
	}
	keep := m.way() == "keep"
	if p.kind == ctable.ReadOnlyPool {
		must(table.PoolMarkChanged(p.id, 0))
	}
	m.ok(func() error { return table.PoolSleep(p.id, keep) })
	p.asleep, p.latest = true, nil
	for _, b := range p.buffers {
		b.filled = b.filled && keep && !b.freed
	}
	return true
}

func (m *machine) wake(a args) bool {
	p := pick(m.pools[:], a[0], func(p *pool) bool { return p.asleep })
	if p != nil && m.ok(func() error { return table.PoolWake(p.id) }, m.ifShort(p.device, p, p.footprint())...) {
		p.asleep = false
	}
	return p != nil
}

type checkpoint struct {
	id      uint64
	pool    *pool
	buffers []*buffer
}

func (m *machine) save(a args) bool {
	p := pick(m.pools[:], a[1], func(p *pool) bool { return p.kind == ctable.GraphPool })
	if p == nil || m.anyOpen() {
		return false
	}
	if old := m.checkpoints[a[0]]; old != nil {
		must(table.CheckpointDrop(old.id))
		m.stale = append(m.stale, old.id)
	}
	m.await(p.launched) // which did not call use for their inputs
	c := &checkpoint{pool: p}
	m.ok(func() (err error) {
		c.id, err = table.CheckpointSave(p.id)
		return err
	})
	m.newID(c.id)
	c.buffers = slices.DeleteFunc(slices.Clone(p.buffers), func(b *buffer) bool { return b.freed })
	m.checkpoints[a[0]], p.rewound = c, true
	return true
}

func (m *machine) restore(a args) bool {
	c := pick(m.checkpoints[:], a[0], func(c *checkpoint) bool { return c.pool.opens > 0 })
	if c == nil {
		return false
	}
	room := len(m.buffers)
	for b := range each(m.buffers[:]) {
		if b.pool != c.pool {
			room--
		}
	}
	if room < len(c.buffers) {
		return false
	}
	allowed := m.besideCaptures()
	if m.anyOpen() || pick(m.graphs[:], 0, func(g *graph) bool { return g.pool != c.pool }) != nil || m.letGo {
		allowed = append(allowed, ctable.Busy)
	}
	if !m.ok(func() error { return table.CheckpointRestore(c.id) }, allowed...) {
		return true
	}
	// A live buffer that is just like a noted one stands for it.
	missing := slices.Clone(c.buffers)
	for b := range each(m.buffers[:]) {
		if i := slices.IndexFunc(missing, func(old *buffer) bool { return old.addr == b.addr && old.size == b.size }); i >= 0 {
			missing = slices.Delete(missing, i, i+1)
		} else if b.pool == c.pool {
			m.forget(b)
		}
	}
	for _, old := range missing {
		m.admit(slices.Index(m.buffers[:], nil), &buffer{addr: old.addr, size: old.size, home: old.home, pool: old.pool, seed: m.nextSerial(), homeless: true})
	}
	return true
}
