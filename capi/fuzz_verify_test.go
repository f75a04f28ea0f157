//go:build linux && cgo

package capi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/testing/ctable"
)

// count adds a buffer to its device's tallies, or removes it.
func (m *machine) count(b *buffer, sign int64) {
	if !b.counted() {
		return
	}
	stats := &m.devices[b.home.Device].stats
	class := &stats.Large
	if b.size <= miB {
		class = &stats.Small
	}
	for _, tally := range []*ctable.Tally{&stats.All, class} {
		for i, amount := range []int64{1, b.rounded(), b.size} {
			c := &tally[i]
			c.Current += sign * amount
			c.Peak, c.Added, c.Removed = max(c.Peak, c.Current), c.Added+max(sign*amount, 0), c.Removed-min(sign*amount, 0)
		}
	}
}

func (m *machine) tag(b *buffer, action string, tag uint64) {
	if d := &m.devices[b.home.Device]; m.history && !b.onHost {
		d.tagged = append(d.tagged, ctable.Event{Action: action, Tag: tag})
	}
}

func whollyOnHost(p cuda.DevicePtr) (is bool) {
	for _, a := range current.Load().Allocators() {
		if b, err := (*core.Allocator)(a).Heap().Lookup(p); err == nil {
			must(b.With(func(c *heap.Cache, i blocks.Index) error {
				is = c.SpilledOf(i) == c.At(i).Size
				return nil
			}))
		}
	}
	return is
}

func (m *machine) setHistory(args) bool {
	m.history = m.way() == "on"
	must(table.SetHistory(map[bool]int64{true: 1 << 12}[m.history]))
	for i := range m.devices {
		m.devices[i].tagged = nil
	}
	return true
}

func (m *machine) reset(a args) bool {
	stats := &m.devices[a[0]].stats
	call, change := table.ResetPeaks, func(c *ctable.Counter) { c.Peak = c.Current }
	if m.way() == "totals" {
		call, change, stats.Failures = table.ResetTotals, func(c *ctable.Counter) { c.Added, c.Removed = 0, 0 }, 0
	}
	must(call(a[0]))
	for _, tally := range []*ctable.Tally{&stats.All, &stats.Small, &stats.Large} {
		for i := range tally {
			change(&tally[i])
		}
	}
	return true
}

// verifyDevice consults the oracles that make no call of gpumem.
func (m *machine) verifyDevice() {
	if err := m.dev.Sim.Err(); err != nil {
		failf("%w", err)
	}
	same("wrong words in buffers", m.dev.WrongWords(), 0)
	if lines := m.warnings.take(); len(lines) > 0 {
		failf("logged: %s", strings.Join(lines, ""))
	}
}

// boundOf returns the most that a limit allows.
func boundOf(limit int64) int64 { return cmp.Or(limit, math.MaxInt64) }

// verifyBooks holds the counters to the model and to the device.
func (m *machine) verifyBooks() {
	for i := range devices {
		d := &m.devices[i]
		got, want := get(table.Stats(i)), &d.stats
		least, most := min(boundOf(d.limit), boundOf(d.defaultLimit)), boundOf(d.limit)
		if !slices.ContainsFunc(m.allPools, func(p *pool) bool { return p.device == i && p.apart() }) && !m.has(overGo) {
			most = least
		}
		if got.Reserved > max(most, want.Reserved) {
			failf("reserved bytes grew to %d, past the limit of %d", got.Reserved, most)
		}
		want.Reserved, want.Limit = got.Reserved, least%math.MaxInt64
		if got != *want {
			failf("the stats of device %d are wrong:\ngot  %v\nwant %v", i, got, *want)
		}
	}
	var reserved, onHost int64
	for _, a := range current.Load().Allocators() {
		if err := (*core.Allocator)(a).Check(); err != nil {
			failf("the allocator's books: %w", err)
		}
		reserved, onHost = reserved+a.Stats().Reserved, onHost+a.Stats().SpillReserved
	}
	same("host pages against the driver's", onHost, m.dev.Sim.Usage().HostPageBytes)
	if m.step.name != "share" { // an import keeps its pages
		same("reserved bytes against the devices'", reserved, m.dev.Sim.Usage().PhysicalBytes)
	}
	for p := range each(m.pools[:]) {
		// Asking empties the shelves, so most steps must not.
		if p.opens > 0 && (p.limit > 0 || slices.Contains([]string{"verify", "limit-pool", "wake", "the end"}, m.step.name) || len(m.done)%8 == 0) {
			usage := get(table.PoolUsage(p.id))
			same("a pool's live bytes", usage.Live, m.liveIn(p))
			if p.limit > 0 && usage.Reserved > max(p.limit, p.reserved, usage.Live) && m.step.name != "wake" && !m.has(unwatched) {
				failf("a pool grew to %d bytes, past its limit of %d", usage.Reserved, p.limit)
			}
			p.reserved = usage.Reserved
			same("a pool's limit on live bytes", usage.LiveLimit, p.liveLimit)
		}
	}
}

// checkDefaultLimit holds the default pool's live buffers to that limit, or to what was reserved when it was set.
func (m *machine) checkDefaultLimit(ordinal int) {
	var live int64
	for b := range each(m.buffers[:]) {
		if b.home.Device == ordinal && b.pool == nil && b.graph == nil && !b.elastic {
			live += b.size
		}
	}
	live -= get(table.SpillStats(ordinal)).Spilled
	if d := &m.devices[ordinal]; live > max(boundOf(d.defaultLimit), d.reservedAtLimit) {
		failf("the default pool has %d live bytes, past its limit of %d", live, d.defaultLimit)
	}
}

// verifyAll also asks about each buffer and pool, and for snapshots.
func (m *machine) verifyAll(args) bool {
	m.verifyBooks()
	snapshots := [devices]ctable.Snapshot{get(table.Snapshot(0)), get(table.Snapshot(1))}
	for i, snap := range snapshots {
		same("the bytes of a snapshot's segments", snap.SegmentBytes, m.devices[i].stats.Reserved)
		same("the bytes of a snapshot's blocks", snap.BlockBytes, snap.SegmentBytes)
		// A stitched buffer has an event for each block, and a failed request may have some too.
		got := slices.Compact(slices.DeleteFunc(snap.Tagged, func(e ctable.Event) bool { return !slices.Contains(m.devices[i].tagged, e) }))
		if !slices.Equal(got, m.devices[i].tagged) {
			failf("the history's tags are wrong:\ngot  %v\nwant %v", got, m.devices[i].tagged)
		}
	}
	for i, a := range current.Load().Allocators() {
		if ordinal := (*core.Allocator)(a).Heap().Device.Ordinal; int(ordinal) < devices && m.over == nil && !m.anyElastic() {
			same(fmt.Sprint("the core's live bytes on device ", i), a.Stats().Live, m.devices[ordinal].stats.All[2].Current)
		}
	}
	for b := range each(m.buffers[:]) {
		size, device, err := table.Lookup(b.addr)
		if b.ofGo.Size() > 0 {
			refused("lookup of Go's buffer", err, ctable.UnknownAddress)
			continue
		}
		must(err)
		same("a buffer's size and device", [2]int64{size, int64(device)}, [2]int64{b.rounded(), int64(b.home.Device)})
	}
	for p := range each(m.pools[:]) {
		var want []cuda.DevicePtr
		for b := range each(m.buffers[:]) {
			if b.pool == p {
				want = append(want, b.addr)
			}
		}
		if slices.Sort(want); !slices.Equal(get(table.PoolBuffers(p.id)), want) {
			failf("a pool's buffers: got %x, want %x", get(table.PoolBuffers(p.id)), want)
		}
		if free, usage := get(table.PoolFreeBlocks(p.id)), get(table.PoolUsage(p.id)); free > 0 && usage.Reserved == 0 && !p.asleep && m.step.name != "sleep-all" && p.kind != ctable.ScratchPool {
			failf("a pool that holds nothing has %d free blocks", free)
		}
		id, opens, err := table.PoolFind(p.device, p.name)
		must(err)
		same("a pool's id and opens", [2]uint64{id, uint64(opens)}, [2]uint64{p.id, uint64(p.opens)})
	}
	return true
}

func (m *machine) anyElastic() bool {
	return pick(m.buffers[:], 0, func(b *buffer) bool { return b.elastic }) != nil
}

// slack bounds what a buffer can strand: the rest of a page at each end, or of a plain segment.
const slack = 20 * miB

// footprint bounds the memory of a pool that gives none back.
func (p *pool) footprint() (bytes int64) {
	for _, b := range p.buffers {
		bytes += b.size + slack
	}
	return bytes
}

// ifShort returns the error that a request for memory may give, unless there is room to spare.
func (m *machine) ifShort(ordinal int, p *pool, size int64) []error {
	needed, apart := size+slack, int64(0) // apart is the part of needed that the default limit leaves out
	kept := slices.Collect(m.occupants)
	for g := range each(m.graphs[:]) {
		kept = append(kept, g.outlived...)
	}
	for _, b := range kept {
		if b.home.Device == ordinal {
			needed += b.size + 4*miB
			if b.pool.apart() && !b.asleep() && !b.elastic {
				apart += b.size
			}
		}
	}
	for _, other := range m.allPools {
		fixed := other.kind == ctable.GraphPool || other.kind == ctable.ScratchPool || other.kind == ctable.PlainPool
		inUse := other.opens > 0 || other.id == 0 || slices.ContainsFunc(kept, func(b *buffer) bool { return b.pool == other })
		if other.device == ordinal && fixed && inUse {
			needed += other.footprint()
		}
	}
	if m.besideCaptures() != nil { // nothing that was freed need come back
		needed, apart = size+slack+m.dev.Sim.Usage().PhysicalBytes, 0
	}
	d := &m.devices[ordinal]
	if needed > min(m.capacity, boundOf(d.limit)) || !p.apart() && needed-apart > boundOf(d.defaultLimit) || p != nil && (p.limit > 0 || p.liveLimit > 0 && (m.step.name != "alloc-in" || p.kind == ctable.ScratchPool)) || m.armed && m.noMemory {
		return []error{ctable.OutOfMemory, alloc.ErrOutOfMemory}
	}
	return nil
}

func (m *machine) trim(a args) bool {
	ordinal := m.ordinal(a[0])
	m.ok(func() error {
		switch way := m.way(); {
		case way == "by-go" && m.over != nil:
			return second(m.devices[ordinal].ofGo.Trim(0))
		case way[0] == 'p':
			return table.Trim(ordinal, way)
		case way == "for" && m.pools[0] != nil:
			return table.TrimFor(m.pools[0].id)
		}
		return table.Trim(ordinal, "")
	})
	return true
}

func (m *machine) limit(a args) bool {
	return m.setLimit(m.ordinal(a[0]), table.SetLimit, &m.devices[m.ordinal(a[0])].limit)
}

// spill allows host pages, and sets a limit under which they will soon be needed.
func (m *machine) spill(a args) bool {
	must(table.SetSpill(128 * miB))
	return m.limit(a)
}

func (m *machine) limitDefault(a args) bool {
	return m.setLimit(m.ordinal(a[0]), table.SetDefaultLimit, &m.devices[m.ordinal(a[0])].defaultLimit)
}

func (m *machine) setLimit(ordinal int, set func(int, int64) error, inModel *int64) bool {
	bytes := bytesOf(m.step.word(1))
	m.verifyBooks() // which notes what is reserved
	m.last(func() error { return set(ordinal, bytes) })
	*inModel, m.devices[ordinal].reservedAtLimit = bytes, max(m.devices[ordinal].stats.Reserved, m.devices[ordinal].reservedAtLimit)
	return true
}

// misuse gives the table addresses and ids that name nothing any more. They must harm nothing.
func (m *machine) misuse(a args) bool {
	s := pick(m.streams[:], a[0], m.idle)
	if s == nil {
		return false
	}
	for _, p := range m.freed[max(0, len(m.freed)-4):] {
		if pick(m.buffers[:], 0, func(b *buffer) bool { return b.overlaps(&buffer{addr: p, size: 1}) }) == nil {
			refused("a second free", table.Free(p, 0), ctable.UnknownAddress)
			refused("use of a freed buffer", table.Use(p, s.Stream), ctable.UnknownAddress)
		}
	}
	for b := range each(m.buffers[:]) {
		refused("free of an address within a buffer", table.Free(b.addr+2, 0), ctable.UnknownAddress)
	}
	for _, id := range m.stale {
		table.GraphFinished(id)
		refused("alloc with a stale id", second(table.Alloc(s.Stream, 4, id, 0)), ctable.Closed)
		refused("pool_close with a stale id", table.PoolClose(id), ctable.Closed)
		refused("graph_launch with a stale id", table.GraphLaunch(id, s.Stream), ctable.Closed)
		refused("capture_end with a stale id", table.CaptureEnd(id, 0), ctable.Invalid)
		refused("checkpoint_restore with a stale id", table.CheckpointRestore(id), ctable.Invalid)
	}
	return true
}

// reopen closes the interface with everything as the script has left it, and opens it again.
func (m *machine) reopen(args) bool {
	announced := func(g *graph) bool { return g.open && g.kind == "announced" }
	if m.work != nil && m.work.kind != "Go's" || pick(m.graphs[:], 0, announced) != nil {
		refused("close during a capture or lent work", table.Close(), ctable.Busy)
		return true
	}
	if m.anyOpen() {
		return false
	}
	m.earlier = current.Load()
	m.close()
	m.open()
	return true
}

func (m *machine) close() {
	for b := range each(m.buffers[:]) {
		if b.ofGo.Size() > 0 {
			m.freeBuffer(b, "now")
		}
	}
	for s := range each(m.streams[:]) {
		switch s.kind {
		case "lent":
			m.retireStream(s, "destroy")
		case "created":
			vacate(m.streams[:], s)
		}
	}
	if m.over != nil && m.history {
		must(table.SetHistory(0))
	}
	if err := table.Close(); pick(m.buffers[:], 0, nil) != nil {
		refused("close with live buffers", err, ctable.Leaked)
	} else {
		must(err)
	}
	refused("a call after close", second(table.Stats(0)), ctable.Closed)
	for b := range each(m.buffers[:]) {
		m.forget(b)
	}
	for g := range each(m.graphs[:]) {
		m.forgetGraph(g)
	}
	for p := range each(m.pools[:]) {
		m.stale = append(m.stale, p.id)
	}
	for c := range each(m.checkpoints[:]) {
		m.stale = append(m.stale, c.id)
	}
	clear(m.pools[:])
	clear(m.checkpoints[:])
	m.allPools, m.history, m.unseenEnd = nil, false, false
	for i := range m.devices {
		d := &m.devices[i]
		d.peer, d.tagged, d.stats, d.limit, d.defaultLimit = false, nil, ctable.Stats{}, 0, 0
		if d.ofGo != nil {
			must(d.ofGo.SetLimit(0))
		}
	}
	if m.over == nil {
		same("device memory after close", m.dev.Sim.Usage().PhysicalBytes, 0)
	}
}

// tidy checks the bytes in every buffer and gives everything up. All the memory must then be
// there for the taking, and nothing may be left in the driver.
func (m *machine) tidy() {
	m.armed, m.step = false, step{op: &op{name: "the end"}}
	for g := range each(m.graphs[:]) {
		if g.open {
			m.endCapture(g, false)
		}
	}
	m.verifyAll(args{})
	for b := range each(m.buffers[:]) {
		if s := pick(m.streams[:], 0, func(s *stream) bool { return m.reaches(s, b) }); s != nil && b.filled {
			m.touch(b, s, "declared", false)
		}
		m.freeBuffer(b, "quickly")
	}
	for g := range each(m.graphs[:]) {
		if m.finishGraph(g); g.kind == "unannounced" { // it keeps its memory for as long as it runs
			m.await(g.launches)
		}
	}
	for p := range each(m.pools[:]) {
		for p.opens > 0 {
			m.dropOpen(p)
		}
	}
	if m.unseenEnd {
		m.dev.Sim.Finish()
	}
	for i := range devices {
		m.takeAll(i)
	}
	for s := range each(m.streams[:]) {
		m.retireStream(s, "unsaid")
	}
	m.verifyBooks()
	m.close()
	m.checkNothingLeft()
}

// checkNothingLeft closes what the program itself has, once the interface is closed.
func (m *machine) checkNothingLeft() {
	m.dev.Sim.Finish()
	for i, d := range m.devices {
		if d.ofGo != nil {
			must(d.ofGo.Close())
		}
		m.cleanups = append(m.cleanups, func() { must(m.dev.Sim.DevicePrimaryCtxRelease(cuda.Device(i))) })
	}
	for _, f := range m.cleanups {
		f()
	}
	m.verifyDevice()
	if err := m.dev.Sim.Leaks(); err != nil {
		failf("after close: %w", err)
	}
}

// takeAll allocates nearly the whole of a device on which nothing is live, and then trims it.
func (m *machine) takeAll(ordinal int) {
	must(errors.Join(table.SetLimit(ordinal, 0), table.SetDefaultLimit(ordinal, 0)))
	m.devices[ordinal].limit, m.devices[ordinal].defaultLimit = 0, 0
	on, size := ctable.Stream{Handle: m.newRawStream(ordinal), Device: ordinal}, min(m.capacity-8*miB, 256*miB)
	if ofGo := m.devices[ordinal].ofGo; ofGo != nil && len(m.done)%2 == 0 { // Go can have what C has freed
		must(second(table.Stats(ordinal))) // which ends the deferred calls
		s := get(ofGo.Stream(context.Background()))
		b, err := s.Alloc(size)
		if err != nil {
			failf("from Go, with nothing live: %w", err)
		}
		must(errors.Join(b.Free(), s.Release()))
	}
	p, err := table.Alloc(on, size, 0, 0)
	if err != nil {
		failf("with nothing live: %w", err)
	}
	b := &buffer{addr: p, size: size, home: &stream{Stream: on}}
	m.admit(0, b)
	m.touch(b, b.home, "declared", true)
	m.freeBuffer(b, "now")
	if m.devices[ordinal].peer { // a trim does not wait for another device's streams
		must(errors.Join(table.Synchronize(0), table.Synchronize(1)))
	}
	must(errors.Join(table.StreamRetire(on), table.Trim(ordinal, "")))
	m.destroyRaw(b.home)
	if left := get(table.Stats(ordinal)).Reserved; left > 0 {
		failf("%d bytes are reserved once all is freed and trimmed", left)
	}
}
