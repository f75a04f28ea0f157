package fuzz

// The oracle of liveness. A stall holds one stream for ever, with freed memory behind the
// hold, and the script goes on without that stream. Each step that the allocator can serve
// without its memory or its work must return, and must leave no other stream waiting for
// it on the device. The other steps are skipped.

import (
	"context"
	"math"
	"slices"
	"time"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/snapshot"
)

type stall struct {
	stream *stream
	resume func()
}

// stallPatience is how long a step may take before it counts as waiting for the stream.
const stallPatience = 2 * time.Second

func (m *machine) beginStall(a args) {
	s := m.streams[a[0]]
	switch {
	case m.dev.Sim == nil || len(m.open) > 0 || m.armed:
		return
	// The driver's own calls wait for every stream: cuMemFree, unpinning, and mapping if strict.
	case m.has(noVirtual|plainOnly|fewAddresses|strict|noPinnedCache) || slices.ContainsFunc(m.pools, func(p *pool) bool { return p.plain }):
		return
	// A poisoned free, and a launch that overwrites a transient output, wait for its readers.
	case m.has(poison) || slices.ContainsFunc(m.pools, func(p *pool) bool {
		return slices.ContainsFunc(p.buffers, func(b *buffer) bool { return b.transient })
	}):
		return
	}
	m.beforeAlloc(s, nil)
	b, err := s.Alloc(sizes.bytes(a[1]))
	if !m.ok(err, alloc.ErrOutOfMemory) {
		return
	}
	m.beforeAlloc(s, nil) // again, since the out-of-memory hook may have freed a buffer meanwhile
	p, err := b.On(s.Stream)
	m.must(err)
	m.must(s.Sync(context.Background()))
	m.do(s, func() error {
		m.stall, s.stuck = &stall{s, m.dev.Sim.Hold(s.raw)}, true
		return m.dev.Fill(s.raw, p, b.Size()&^3, 0)
	})
	m.debts.add(owner{s.raw, m.pools[0]}, m.accessed(s))
	m.must(b.Free())
}

func (m *machine) endStall(args) {
	if m.stall != nil {
		m.stall.resume()
		m.stall.stream.stuck, m.stall = false, nil
	}
}

// watched runs a step. In a stall it judges whether that waited for the stuck stream.
func (m *machine) watched(step func()) {
	stall, name := m.stall, m.step.op.name
	if stall == nil || name == "capture" { // whose body has steps of its own
		step()
		return
	}
	var late atomic.Bool
	defer time.AfterFunc(stallPatience, func() {
		late.Store(true)
		stall.resume()
	}).Stop()
	step()
	if late.Load() {
		m.failf("%s waited on the host for a stuck stream that it did not need", name)
	}
	// Only these order streams unasked, and asking lets all of a stream's work run.
	if m.stall != nil && slices.Contains([]string{"alloc", "alloc-aligned", "alloc-in", "wake", "launch"}, name) {
		m.checkNobodyWaits(name)
	}
}

func (m *machine) checkNobodyWaits(after string) {
	for i, s := range m.streams {
		if !s.running() {
			continue
		}
		m.raw(func(d cuda.Driver) error {
			m.dev.Sim.Advance(s.raw, math.MaxInt)
			done, err := d.StreamQuery(s.raw)
			if err == nil && !done {
				m.failf("after %s, s%d waits on the device for a stuck stream that it does not need", after, i)
			}
			return err
		})
	}
}

// promisedInStall reports whether the current step needs nothing of the stuck stream.
func (m *machine) promisedInStall() bool {
	a := m.step.args
	switch m.step.op.name {
	case "alloc", "alloc-aligned":
		s := m.streams[a[1]]
		if s.graph != nil {
			return m.unlimited(s.graph.pool) && m.enoughElsewhere(sizes.bytes(a[2]), s, true)
		}
		return m.enoughElsewhere(sizes.bytes(a[2]), s, false)
	case "alloc-in":
		p := m.handles[a[3]].pool
		return m.unlimited(p) && m.enoughElsewhere(sizes.bytes(a[2]), m.streams[a[1]], true)
	case "wake":
		return m.unlimited(m.handles[a[0]].pool) && m.enoughElsewhere(m.handles[a[0]].pool.size, nil, true)
	case "pool", "graph-pool":
		return !inWholeSegments(m.way())
	case "trim", "limit":
		return !m.freedBehindWholeDevice()
	case "close":
		ctx, cancel := context.WithTimeout(context.Background(), time.Millisecond)
		defer cancel()
		m.refused("closing with a stuck stream", m.a.CloseContext(ctx), context.DeadlineExceeded, alloc.ErrBusy)
		return false
	// These take memory in amounts that the model does not know.
	case "alloc-elastic", "alloc-elastic-in", "back", "budget", "lend", "alloc-scoped", "alloc-available", "alloc-exported", "lasting", "reserve", "reserve-pool", "intrude":
		return false
	// These wait for streams that may have used the memory, or for all.
	case "sync-device", "sleep", "sleep-all", "wake-all", "reseat", "reseat-under-work", "trim-pinned", "pin-own":
		return false
	}
	return !slices.Contains([]string{"stall", "fail", "transient"}, m.step.op.name)
}

// freedBehindWholeDevice reports whether some freed memory may wait for all of the device's
// work, which includes the stuck stream's.
func (m *machine) freedBehindWholeDevice() bool {
	return m.hiddenLaunches || slices.ContainsFunc(m.a.Snapshot().Segments, func(s snapshot.Segment) bool {
		return slices.Contains(m.undeclared, s.Stream) && slices.ContainsFunc(s.Blocks, func(b snapshot.Block) bool { return b.State != snapshot.Live })
	})
}

// beforeEnd ends a stall unless there is surely room for the private pages of g's outputs.
func (m *machine) beforeEnd(g *graph) {
	if m.stall == nil {
		return
	}
	var outputs int64
	for _, b := range m.buffers {
		if b != nil && b.graph == g {
			outputs += b.Size() + 2*pages.UnitSize
		}
	}
	if !m.unlimited(g.pool) || !m.enoughElsewhere(outputs, nil, true) {
		m.endStall(args{})
	}
}

func (m *machine) unlimited(p *pool) bool {
	return !slices.ContainsFunc(m.a.Stats().Pools, func(s snapshot.PoolStats) bool { return s.ID == p.id && s.Limit > 0 })
}

func largestPage(snap *snapshot.Snapshot) int64 {
	largest := uint64(pages.UnitSize)
	for _, segment := range snap.Segments {
		for i := 1; i < len(segment.PageBounds); i++ {
			largest = max(largest, segment.PageBounds[i]-segment.PageBounds[i-1])
		}
	}
	return int64(largest)
}

// room returns how much the allocator may still grow.
func (m *machine) room(snap *snapshot.Snapshot) int64 {
	room := snap.Device.Free
	if m.has(headroom) {
		room -= 20 * miB
	}
	if m.limit > 0 {
		room = min(room, m.limit-snap.All().Reserved())
	}
	return room
}

// enoughElsewhere reports whether a request on s, which may be nil, can be served without the
// stuck stream, in a way that an allocator must prefer. If needsPages, only whole pages will do.
func (m *machine) enoughElsewhere(size int64, s *stream, needsPages bool) bool {
	snap := m.a.Snapshot()
	room := m.room(snap)
	// Only whole pages can be stitched, so the units at each end of a hole may be of no use.
	need, margin := pages.RoundUp(size, pages.UnitSize)+pages.UnitSize, 2*(largestPage(snap)-pages.UnitSize)
	if needsPages {
		need += pages.UsualPageSize // a graph's window takes that much at a time
		margin += 2 * pages.UnitSize
	}
	if room >= need {
		return true
	}
	// idle has the default pool's whole free units, and rest all other freed memory.
	idle, rest := map[snapshot.StreamID]int64{}, int64(0)
	for _, segment := range snap.Segments {
		// Memory of a stream with undeclared uses waits for every stream, and so for the stuck one.
		stuck := segment.Stream == m.stall.stream.ID() || slices.Contains(m.undeclared, segment.Stream)
		for _, b := range segment.Blocks {
			units := int64((b.Addr+uint64(b.Size))&^(pages.UnitSize-1)) - pages.RoundUp(int64(b.Addr), pages.UnitSize)
			switch {
			case b.State == snapshot.Idle && segment.Kind == snapshot.Mapped && segment.Pool == 0 && !stuck && units > margin:
				idle[segment.Stream] += units - margin
				rest += b.Size - (units - margin)
			case b.State != snapshot.Live:
				rest += b.Size
			}
		}
	}
	total := min(room, 0)
	for _, bytes := range idle {
		total += bytes
	}
	// Nobody can tell a stuck stream from a busy one. But a wait on the host can end with whichever
	// finishes, and a wait on the device is for the fewest streams that suffice.
	for _, other := range m.streams {
		if other.running() && other.way != "collectives" && idle[other.ID()]+min(room, 0) >= need {
			if s == nil || s.graph != nil || rest+total-idle[other.ID()]+max(room, 0) < size {
				return true
			}
		}
	}
	m.dev.Sim.Finish()
	return len(m.open) == 0 && total+max(room, 0) >= need
}
