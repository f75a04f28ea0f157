package fuzz

import (
	"context"
	"errors"
	"slices"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/snapshot"
)

// verify holds the allocator to the model and to the device, after every step.
func (m *machine) verify() {
	m.stopIfLost()
	m.exempt.Inc() // a snapshot asks the driver for the free memory
	defer m.exempt.Dec()
	stats := m.a.Stats()
	for _, p := range m.pools {
		m.verifyPool(p, stats.Pools)
	}
	pinned, _ := m.live(nil)
	m.same("pinned live bytes", stats.PinnedLive, pinned)
	m.same("leased streams", int64(stats.LeasedStreams), int64(m.countStreams(func(*stream) bool { return true })))
	if m.limit > 0 && stats.Reserved > max(m.limit, m.reserved) {
		m.failf("reserved bytes grew to %d, past the limit of %d", stats.Reserved, m.limit)
	}
	m.reserved = stats.Reserved
	m.verifySpill(stats)
	m.footings = append(m.footings, footing{stats.Tally, stats.Misses, stats.Stitches, len(m.done)})
	if m.dev.Sim != nil {
		if used := m.dev.Sim.Usage().PhysicalBytes + m.dev.Sim.Usage().ManagedBytes; used > stats.Reserved || !m.has(wsl) { // where a spare page takes no memory
			m.same("reserved bytes against the device's", stats.Reserved, used)
		}
		if capacity := m.parts().Heap().Device.Total; stats.Reserved > capacity && !m.has(wsl) { // the driver grants any amount of managed memory
			m.failf("%d bytes are reserved on a device of %d", stats.Reserved, capacity)
		}
		m.verifyDevice()
	}
	if err := m.parts().Check(); err != nil {
		m.failf("the allocator's books: %w", err)
	}
}

func (m *machine) same(what string, got, want int64) {
	if got != want {
		m.failf("%s: got %d, want %d", what, got, want)
	}
}

func (m *machine) live(p *pool) (bytes, buffers int64) {
	for _, b := range m.buffers {
		if b != nil && b.pool == p {
			bytes, buffers = bytes+b.memory(), buffers+1
		}
	}
	return bytes, buffers
}

func (m *machine) verifyPool(p *pool, all []snapshot.PoolStats) {
	var got snapshot.PoolStats // stays zero once the pool is gone
	if i := slices.IndexFunc(all, func(s snapshot.PoolStats) bool { return s.ID == p.id }); i >= 0 {
		got = all[i]
	}
	bytes, buffers := m.live(p)
	m.same("a pool's live bytes", got.Live, bytes)
	m.same("a pool's allocations less its frees", got.Allocs-got.Frees, buffers)
	if p == m.pools[0] {
		return
	}
	var handles int64
	for _, h := range m.handles {
		if h != nil && h.pool == p {
			handles++
		}
	}
	m.same("a pool's handles", int64(got.Handles), handles)
	m.same("a pool's captures", int64(got.Captures), int64(m.countGraphs(func(g *graph) bool { return g.pool == p && g.open })))
	m.same("a pool's graphs", int64(got.Graphs), int64(m.countGraphs(func(g *graph) bool { return g.pool == p && !g.open })))
	if handles > 0 && got.Asleep != p.asleep {
		m.failf("a pool's Asleep is %v", got.Asleep)
	}
	if p.asleep && !p.mayKeepPages {
		m.same("a sleeping pool's reserved bytes", got.Reserved, 0)
	}
}

func (m *machine) verifyDevice() {
	if m.dev.Sim != nil {
		if err := m.dev.Sim.Err(); err != nil {
			m.failf("%w", err)
		}
	}
	m.same("wrong words in buffers", m.dev.WrongWords(), 0)
}

// closeEarly makes Close find everything as the script left it.
func (m *machine) closeEarly(args) {
	if len(m.open) == 0 {
		m.next, m.untidy, m.closeBounded = len(m.steps), true, m.way() == "bounded"
	}
}

// tidy checks the bytes in every buffer and gives everything up. The allocator
// must then hold nothing, and be as good as new.
func (m *machine) tidy() {
	if m.untidy {
		return
	}
	m.heal(args{})
	m.beginStep()
	m.wakeForGood()
	s := m.anyRunning()
	for i, b := range m.buffers {
		if b != nil {
			m.read(b, s, "")
			m.must(m.buffers[i].Free())
			m.forget(b)
		}
	}
	for i, g := range m.graphs {
		if g != nil {
			m.destroy(args{i})
		}
	}
	for i, h := range m.handles {
		if h != nil {
			m.closePool(args{i})
		}
	}
	m.drain()
	m.verify()
	m.same("reserved bytes once all is freed and trimmed", m.a.Stats().Reserved, 0)
	m.same("host pages once all is freed and trimmed", m.a.Stats().SpillReserved, 0)
	if len(m.undeclared) > 0 { // Trim waits for the device to get memory back, but not to forget a pool that has none
		m.must(m.a.Synchronize())
		m.drain()
	}
	m.same("pools once all are closed", int64(len(m.a.Stats().Pools)), 1)

	m.limit = capacities.bytes(m.capacity)
	m.must(m.a.SetLimit(m.limit))
	b, err := s.Alloc(m.limit / 2)
	m.must(err)
	m.must(b.Free())
}

// drain trims until the allocator has seen all work finish. On a GPU the events
// that one trim records may still be pending when it asks about them.
func (m *machine) drain() {
	for range 4 {
		m.raw(cuda.Driver.CtxSynchronize)
		m.must(second(m.a.Trim(0)))
		if m.dev.Sim != nil {
			return
		}
	}
}

func (m *machine) closeAllocator() {
	m.beginStep()
	wantLeak := slices.ContainsFunc(m.buffers[:], func(b *buffer) bool { return b != nil && b.memory() > 0 })
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	if !m.closeBounded {
		ctx = context.Background()
	}
	err := m.a.CloseContext(ctx)
	if m.stuck || m.injected > 1 && m.parts().Heap().Device.Failure() != nil || m.armed && m.faulted() && err != nil {
		return // Close has returned, which is all that it can do
	}
	if _, leak := errors.AsType[*alloc.LeakError](err); leak != wantLeak || err != nil && !leak && !m.faulted() {
		m.failf("Close with live buffers %v: got error %w", wantLeak, err)
	}
	m.heal(args{})
	m.refused("a second Close", m.a.Close(), alloc.ErrClosed)
	for _, b := range m.buffers {
		if b != nil {
			m.refused("Free after Close", b.Free(), alloc.ErrClosed)
		}
	}
	for _, s := range m.streams {
		if s != nil {
			m.refused("Alloc after Close", second(s.Alloc(1)), alloc.ErrClosed)
			m.destroyAdopted(s)
		}
	}
	m.raw(func(d cuda.Driver) (err error) {
		for _, g := range m.graphs {
			if g != nil && g.foreign != nil {
				err = errors.Join(err, d.GraphExecDestroy(g.exec))
			}
		}
		for _, e := range m.rawEvents {
			err = errors.Join(err, d.EventDestroy(e))
		}
		for _, f := range m.cleanups {
			err = errors.Join(err, f())
		}
		return err
	})
	m.must(m.dev.Driver.DevicePrimaryCtxRelease(0))
	m.finish(args{})
	m.verifyDevice()
	if m.dev.Sim != nil {
		if err := m.dev.Sim.Leaks(); err != nil {
			m.failf("after Close: %w", err)
		}
	}
}
