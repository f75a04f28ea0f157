package fuzz

import (
	"context"
	"errors"
	"strings"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

type pool struct {
	floor    int64 // what it has reserved ahead
	id       pools.ID
	buffers  []*buffer // all that it ever had
	asleep   bool
	latest   *graph // whose transient outputs are valid
	launches int    // those of our graphs that succeeded
	plain    bool
	managed  bool
	// size is what it had reserved when it fell asleep.
	size int64
	// withAll means that it sleeps with the whole allocator, and mayKeepPages that some of its pages may stay.
	withAll, mayKeepPages bool

	// These are for a pool whose caller orders the launches.
	ordered, holdsNothing bool
	launch                accesses // its latest
}

// A handle has one of eager and graphs.
type handle struct {
	eitherPool
	eager  *alloc.Pool
	graphs *capture.Pool
	pool   *pool
}

type eitherPool interface {
	ID() pools.ID
	Close() error
	SetLimit(int64) error
	Stats() snapshot.PoolStats
	Sleep(context.Context, alloc.Contents) error
	Wake() error
	WakeContext(context.Context) error
}

var poolOptions = map[string][]alloc.PoolOption{
	"sleepable": {alloc.Sleepable()}, "plain": {alloc.PlainSegments()}, "limited": {alloc.PoolLimit(40 * miB)},
	"ordered": {capture.CallerOrdered()}, "ordered-plain": {capture.CallerOrdered(), alloc.PlainSegments()},
	"ordered-sleepable": {capture.CallerOrdered(), alloc.Sleepable()},
	"read-only":         {alloc.ReadOnly()}, "managed": {alloc.Managed(alloc.PreferDevice)},
}

func (m *machine) newEagerPool(a args) {
	p, err := m.a.NewPool("eager", poolOptions[m.way()]...)
	if m.ok(err) { // a managed one asks the driver
		m.handles[a[0]] = &handle{eitherPool: p, eager: p, pool: m.addPool(p.ID())}
	}
}

func (m *machine) newGraphPool(a args) {
	p, err := capture.NewPool(m.a, "graphs", poolOptions[m.way()]...)
	m.must(err)
	m.handles[a[0]] = &handle{eitherPool: p, graphs: p, pool: m.addPool(p.ID())}
}

func (m *machine) addPool(id pools.ID) *pool {
	if last := m.pools[len(m.pools)-1]; id <= last.id {
		m.failf("pool %v was made after pool %v", id, last.id)
	}
	way := m.way()
	m.pools = append(m.pools, &pool{
		id: id, plain: inWholeSegments(way), ordered: strings.HasPrefix(way, "ordered"), managed: way == "managed",
	})
	return m.pools[len(m.pools)-1]
}

func inWholeSegments(way string) bool { return strings.HasSuffix(way, "plain") || way == "managed" }

func (m *machine) eagerHandle(p *pool) *alloc.Pool {
	for _, h := range m.handles {
		if h != nil && h.pool == p {
			return h.eager
		}
	}
	return nil
}

func (m *machine) share(a args) {
	h := *m.handles[a[1]]
	var err error
	if h.eager != nil {
		h.eager, err = h.eager.Share()
		h.eitherPool = h.eager
	} else {
		h.graphs, err = h.graphs.Share()
		h.eitherPool = h.graphs
	}
	m.must(err)
	m.handles[a[0]] = &h
}

func (m *machine) closePool(a args) {
	h := m.handles[a[0]]
	m.must(h.Close())
	m.handles[a[0]], m.stale.handles = nil, append(m.stale.handles, h)
}

func (m *machine) limitPool(a args) { m.must(m.handles[a[0]].SetLimit(totals.bytes(a[1]))) }

func (m *machine) reservePool(a args) {
	h := m.handles[a[0]]
	if err := h.graphs.Reserve(totals.bytes(a[1])); h.pool.asleep {
		m.refused("reserving in a sleeping pool", err, alloc.ErrAsleep)
	} else if m.ok(err, alloc.ErrOutOfMemory) {
		h.pool.floor = totals.bytes(a[1])
	}
}

// mostKept bounds the bytes that a sleep copies, since the host's are real.
const mostKept = 5 * miB

func (m *machine) sleep(a args) {
	h := m.handles[a[0]]
	stats := h.Stats()
	keep := m.way() == "keep" && (savedBytes(h.pool, stats) <= mostKept || m.dev.Sim == nil)
	err := h.Sleep(context.Background(), alloc.Contents(keep))
	switch {
	case h.pool.asleep:
		m.refused("a second Sleep", err, alloc.ErrAsleep)
	case stats.Captures > 0:
		m.refused("Sleep during a capture", err, alloc.ErrBusy, alloc.ErrUnsupported)
	case len(m.open) > 0 && errors.Is(err, alloc.ErrBusy): // another pool's capture may use it
	case m.ok(err, alloc.ErrUnsupported):
		h.pool.fallAsleep(keep, stats.Reserved)
	}
}

func (m *machine) wake(a args) {
	h, allowed := m.handles[a[0]], []error{alloc.ErrOutOfMemory}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	wake := func() error { return h.WakeContext(ctx) }
	switch m.way() {
	case "":
		wake = h.Wake
	case "cancelled":
		cancel()
		allowed = append(allowed, context.Canceled)
	}
	if m.ok(wake(), allowed...) {
		h.pool.asleep = false
	}
}

func (m *machine) trim(a args) {
	before := m.a.Stats().Reserved
	released, err := m.a.Trim(totals.bytes(a[0]))
	fell := before - m.a.Stats().Reserved
	if m.injected > 0 { // it may make good a pool's reservation, which a fault left short
		fell = max(fell, 0)
	}
	if m.ok(err) && released != fell {
		m.failf("Trim says that it released %d bytes, but reserved fell by %d", released, fell)
	}
}

func (m *machine) trimPinned(args) {
	_, err := m.a.TrimPinned(0)
	m.ok(err)
}

func (m *machine) setLimit(a args) {
	limit := totals.bytes(a[0])
	if limit == 0 && m.dev.Sim == nil { // the GPU is shared
		limit = capacities.bytes(m.capacity)
	}
	if err := m.a.SetLimit(limit); len(m.undeclared) > 0 { // it may wait for the device, and a fault can end that wait
		m.ok(err)
	} else {
		m.must(err)
	}
	m.limit = limit
}

func (m *machine) reserve(a args) {
	total := totals.bytes(a[0])
	if m.ok(m.a.Reserve(total), alloc.ErrOutOfMemory) && m.a.Stats().Reserved < total&^(2*miB-1) { // a limit may cut the last unit off
		m.failf("after Reserve(%d) only %d bytes are reserved", total, m.a.Stats().Reserved)
	}
}

func (m *machine) snapshot(args) {
	switch m.way() {
	case "history":
		m.must(m.a.SetHistory(16))
	case "stacks":
		m.must(m.a.SetStacks(alloc.AllStacks))
	case "quiet":
		m.must(m.a.SetHistory(0))
		m.must(m.a.SetStacks(alloc.NoStacks))
		m.a.ResetPeaks()
	}
	snap := m.a.Snapshot()
	m.must(snap.Validate())
	if got, want := len(snap.Graphs), m.countGraphs(func(*graph) bool { return true }); got != want {
		m.failf("the snapshot has %d graphs and captures, want %d", got, want)
	}
}
