package trace

import (
	"cmp"
	"errors"
	"math"
	"slices"

	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// ErrNoHistory is the error for a snapshot that has no allocation or free to replay.
var ErrNoHistory = errors.New("the snapshot has no history: before taking it, call Allocator.SetHistory, or torch.cuda.memory._record_memory_history in PyTorch")

// Original describes the run that a history came from.
type Original struct {
	// PyTorch is set if the snapshot was in PyTorch's format.
	PyTorch bool
	// PeakReserved is the most bytes that its allocator held during the history.
	PeakReserved int64
	// EarlierBuffers counts the buffers that were already live when the history began. The trace starts by
	// allocating them.
	EarlierBuffers int
	// EarlierGraphs is set if graphs were captured before the history began. Their
	// scratch and launches are not in the trace.
	EarlierGraphs bool
	// Unserved is nonzero only if the run ended with a failed request, which the trace makes too. It is how much
	// that request raises the trace's peak of live bytes above the run's own.
	Unserved int64
}

// FromSnapshot returns the trace of a snapshot's history, which may start mid-run.
//
// PyTorch records no captures, so each run of allocations from a private pool on one stream becomes a capture.
// PyTorch records no waits either, and its streams have undeclared uses, so the memory that a replay of its
// history reserves is an upper bound.
//
// If a request failed and no later request was served, the trace makes that request too, and frees its buffer
// at once. Failures that the program recovered from are left out.
func FromSnapshot(s *snapshot.Snapshot) (*Trace, Original, error) {
	failure := lastEvent(s, snapshot.OutOfMemory)
	if failure < lastEvent(s, snapshot.Alloc) {
		failure = 0
	}
	return convert(s, failure)
}

// lastEvent returns the position in the history, counted from 1, of the last event of one kind, or 0 if there
// is none.
func lastEvent(s *snapshot.Snapshot, action snapshot.Action) int {
	for i, e := range slices.Backward(s.History) {
		if e.Action == action {
			return i + 1
		}
	}
	return 0
}

// convert implements FromSnapshot. retried is the position of the failed request that the trace should make
// again, or 0 for none.
func convert(s *snapshot.Snapshot, retried int) (*Trace, Original, error) {
	if retried == 0 && lastEvent(s, snapshot.Alloc) == 0 && lastEvent(s, snapshot.Free) == 0 {
		return nil, Original{}, ErrNoHistory
	}
	c := &converter{
		snap: s, live: map[uint64]*pastBuffer{}, graphs: map[uint64]*pastCapture{}, captured: map[pools.ID]bool{}, lent: map[pools.ID]*pastCapture{},
		inferred: map[pools.ID][]*pastCapture{}, grown: map[pools.ID]int64{}, sites: map[uint64]snapshot.SiteID{}, retried: retried,
	}
	for i, e := range s.History {
		c.now = i + 1
		c.event(e)
		if _, endsStep := slices.BinarySearch(s.Steps, c.now); endsStep {
			c.add(line{kind: opStep})
		}
	}
	c.finish()
	t, err := schedule(c)
	pyTorch := slices.ContainsFunc(s.Pools, func(p snapshot.Pool) bool { return p.Torch != nil })
	original := Original{PyTorch: pyTorch, PeakReserved: peakReserved(s), EarlierBuffers: len(c.earlier), EarlierGraphs: c.earlierGraphs}
	if err == nil {
		if t.past.pyTorch = pyTorch; t.past.servedPeak >= 0 {
			original.Unserved = t.peakLive - t.past.servedPeak
		}
	}
	return t, original, err
}

// peakReserved undoes the history from the final segments.
func peakReserved(s *snapshot.Snapshot) int64 {
	reserved := s.All().Reserved()
	peak := reserved
	for _, e := range slices.Backward(s.History) {
		_, added := e.Change()
		reserved -= added
		peak = max(peak, reserved)
	}
	return peak
}

// converter turns events into steps: it gives buffers ids in place of their reused
// addresses, and finds the capture that each event belongs to.
type converter struct {
	snap           *snapshot.Snapshot
	earlier, steps []step
	earlierGraphs  bool

	now     int // the number of the event at hand
	retried int // the number of the failure whose request is made again, or 0

	buffers  uint64
	sites    map[uint64]snapshot.SiteID // by buffer
	live     map[uint64]*pastBuffer     // by address
	graphs   map[uint64]*pastCapture    // by GraphID
	open     []*pastCapture
	lent     map[pools.ID]*pastCapture
	captured map[pools.ID]bool
	// inferred holds, by pool, the captures that were inferred from allocations. No event destroys their graphs.
	// grown is what each pool has reserved since the history began.
	inferred map[pools.ID][]*pastCapture
	grown    map[pools.ID]int64
}

type pastBuffer struct {
	id      uint64
	capture *pastCapture // the one that allocated it, or nil
	// unsized is set while the size of a buffer from before the history is unknown. earlier is the index of its
	// allocation in converter.earlier.
	unsized bool
	earlier int
	step    int // the index of its allocation in steps, if it is there
}

type pastCapture struct {
	pool   pools.ID
	stream snapshot.StreamID
	// inferred is set if the history has no event for its beginning.
	inferred, ended bool
	// lent is set if this is lent work rather than a capture, and so has no graph.
	lent bool
	// first and last are the indexes of its first and last steps.
	first, last int
	// graph is its number, once it is scheduled.
	graph uint64
}

// step is a line of the trace that the scheduler has yet to put in order.
type step struct {
	line
	// capture is the one that the line is a part of, or whose graph it names.
	capture *pastCapture
	// inside is set for a part of the capture, and ends for its last.
	inside, ends bool
}

func (c *converter) add(l line) { c.addStep(step{line: l}) }

func (c *converter) addStep(s step) {
	s.event = c.now
	c.steps = append(c.steps, s)
}

// noteSite records a buffer's site. A later site replaces an earlier one, since a buffer gets its label after
// it is allocated.
func (c *converter) noteSite(b *pastBuffer, site snapshot.SiteID) *pastBuffer {
	if site != 0 {
		c.sites[b.id] = site
	}
	return b
}

func (c *converter) addInside(in *pastCapture, l line) {
	l.stream, in.last = uint64(in.stream), len(c.steps)
	c.addStep(step{line: l, capture: in, inside: true})
}

func (c *converter) event(e snapshot.Event) {
	switch e.Action {
	case snapshot.Alloc:
		c.alloc(e)
	case snapshot.Free:
		c.touch(opFree, c.noteSite(c.buffer(e.Addr, e.Size, e.Stream), e.Site), e.Stream)
		delete(c.live, e.Addr)
	case snapshot.OutOfMemory:
		if c.now == c.retried && e.Size <= maxBuffer {
			e.Addr = math.MaxUint64 // the failed request got no address, so use one that no buffer has
			c.alloc(e)
			c.event(snapshot.Event{Action: snapshot.Free, Addr: e.Addr, Stream: e.Stream})
		}
	case snapshot.Use:
		c.touch(opUse, c.buffer(e.Addr, 0, e.Stream), e.Stream)
	case snapshot.Done:
		// A trace merges a capture's forked streams into one, so the use has not ended while the capture is open.
		if b := c.buffer(e.Addr, 0, e.Stream); b.capture == nil || b.capture.ended || b.capture.lent {
			c.touch(opDone, b, e.Stream)
		}
	case snapshot.Wait:
		c.add(line{kind: opWait, stream: uint64(e.Stream), object: e.Addr})
	case snapshot.BeginCapture:
		c.graphs[e.Addr] = c.begin(e, opCapture, false)
	case snapshot.EndCapture:
		if c.graphs[e.Addr] == nil {
			c.graphs[e.Addr] = c.openIn(e)
		}
		c.end(c.graphs[e.Addr])
	case snapshot.BeginLend:
		c.lent[e.Pool] = c.begin(e, opLend, false)
	case snapshot.EndLend:
		c.endLend(e)
	case snapshot.Lasting: // a lasting buffer lies outside the scratch, so the trace takes it from the default pool
		if b := c.live[e.Addr]; b != nil && b.capture != nil && b.capture.lent {
			b.capture, c.steps[b.step].capture, c.steps[b.step].inside = nil, nil, false
		}
	case snapshot.Launch:
		c.onGraph(opLaunch, e)
	case snapshot.DestroyGraph:
		c.onGraph(opDestroy, e)
		delete(c.graphs, e.Addr)
	case snapshot.ClosePool:
		if c.captured[e.Pool] {
			c.add(line{kind: opClose, object: uint64(e.Pool)})
		}
	case snapshot.Reserve:
		c.grown[e.Pool] += e.Size
	case snapshot.Release:
		c.release(e)
	case snapshot.Trim:
		if e.Size > 0 {
			c.add(line{kind: opEmptyTo, size: uint64(e.Size)})
		} else {
			c.add(line{kind: opEmpty})
		}
	case snapshot.Sync:
		c.add(line{kind: opSyncStream, stream: uint64(e.Stream)})
	}
}

func (c *converter) alloc(e snapshot.Event) {
	if old := c.live[e.Addr]; old != nil { // its free was not recorded
		c.touch(opFree, old, e.Stream)
	}
	in := c.openIn(e)
	if i := slices.IndexFunc(c.open, func(o *pastCapture) bool { return o.inferred && o != in }); i >= 0 {
		c.end(c.open[i])
	}
	if pool, _ := c.snap.FindPool(e.Pool); in == nil && pool.Kind == snapshot.GraphPool {
		in = c.begin(e, opCapture, true)
		c.inferred[e.Pool] = append(c.inferred[e.Pool], in)
	}
	l := line{kind: opAlloc, object: c.buffers, size: uint64(e.Size), stream: uint64(e.Stream)}
	c.live[e.Addr] = c.noteSite(&pastBuffer{id: l.object, capture: in, step: len(c.steps)}, e.Site)
	c.buffers++
	if in != nil {
		c.addInside(in, l)
	} else {
		c.add(l)
	}
}

// release destroys a private pool's graphs once the pool has given all its memory back. That is the only sign
// of their end in PyTorch's history.
func (c *converter) release(e snapshot.Event) {
	if c.grown[e.Pool] -= e.Size; c.grown[e.Pool] > 0 {
		return
	}
	for _, of := range c.inferred[e.Pool] {
		c.end(of)
		c.addStep(step{line: line{kind: opDestroy}, capture: of})
	}
	delete(c.inferred, e.Pool)
}

// buffer returns the buffer at an address. If the history did not allocate the buffer, it is older than the
// history, and only its free or the final segments give its size and stream.
func (c *converter) buffer(addr uint64, size int64, stream snapshot.StreamID) *pastBuffer {
	b := c.live[addr]
	if b == nil {
		b = &pastBuffer{id: c.buffers, unsized: true, earlier: len(c.earlier)}
		c.buffers++
		c.live[addr], c.earlier = b, append(c.earlier, step{line: line{kind: opAlloc, object: b.id}})
	}
	if b.unsized && size > 0 {
		c.earlier[b.earlier].size, c.earlier[b.earlier].stream, b.unsized = uint64(size), uint64(stream), false
	}
	return b
}

func (c *converter) touch(k kind, b *pastBuffer, stream snapshot.StreamID) {
	l := line{kind: k, object: b.id, stream: uint64(stream)}
	switch in := b.capture; {
	case in == nil || in.ended:
		c.add(l)
	case in.lent: // unlike a capture, lent work keeps its streams apart
		c.addStep(step{line: l, capture: in, inside: true})
	default:
		c.addInside(in, l)
	}
}

// openIn returns the open capture into e's pool. It prefers the capture of e's own stream, and otherwise
// returns one that the stream may have been forked from.
func (c *converter) openIn(e snapshot.Event) (found *pastCapture) {
	for _, open := range c.open {
		if open.pool == e.Pool && (found == nil && !open.lent || open.stream == e.Stream) {
			found = open
		}
	}
	return found
}

func (c *converter) begin(e snapshot.Event, k kind, inferred bool) *pastCapture {
	in := &pastCapture{pool: e.Pool, stream: e.Stream, inferred: inferred, lent: k == opLend, first: len(c.steps)}
	c.open, c.captured[e.Pool] = append(c.open, in), true
	c.addInside(in, line{kind: k, object: uint64(e.Pool)})
	return in
}

// endLend ends lent work. Lent work that began before the history has been mistaken for a capture so far, and
// is corrected here.
func (c *converter) endLend(e snapshot.Event) {
	in := c.lent[e.Pool]
	if in == nil {
		if in = c.openIn(e); in == nil || !in.inferred {
			return
		}
		in.inferred, in.lent, c.steps[in.first].kind = false, true, opLend
		c.inferred[e.Pool] = slices.DeleteFunc(c.inferred[e.Pool], func(other *pastCapture) bool { return other == in })
	}
	c.end(in)
	delete(c.lent, e.Pool)
}

// end ends a capture here or, if it was inferred, at its last step.
func (c *converter) end(in *pastCapture) {
	if in == nil || in.ended {
		return
	}
	if !in.inferred {
		c.addInside(in, line{kind: opEnd})
	}
	c.steps[in.last].ends, in.ended = true, true
	c.open = slices.DeleteFunc(c.open, func(open *pastCapture) bool { return open == in })
}

func (c *converter) onGraph(k kind, e snapshot.Event) {
	if of := c.graphs[e.Addr]; of != nil {
		c.end(of)
		c.addStep(step{line: line{kind: k, stream: uint64(e.Stream)}, capture: of})
	} else {
		c.earlierGraphs = true
	}
}

// finish adds what only the final state shows.
func (c *converter) finish() {
	for len(c.open) > 0 {
		c.end(c.open[0])
	}
	for b := range c.snap.All().Buffers() {
		if b.State == snapshot.Live {
			c.noteSite(c.buffer(b.Addr, cmp.Or(b.Requested, b.Size), b.Stream), b.Site)
		}
	}
	for _, g := range c.snap.Graphs {
		c.earlierGraphs = c.earlierGraphs || (c.graphs[uint64(g.ID)] == nil && !g.Capturing)
	}
	for id, memory := range c.snap.All().ByPool() {
		pool, _ := c.snap.FindPool(id)
		c.earlierGraphs = c.earlierGraphs || (pool.Torch != nil && pool.Kind == snapshot.GraphPool && !c.captured[id] && memory.Reserved() > 0)
	}
}
