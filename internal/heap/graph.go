package heap

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/streams"
	"github.com/gpumem/gpumem/internal/window"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// A graph goes capturing → live → closed, or capturing → closed if that fails.
// Its window stays until its last launch has finished and its outputs are freed.
type phase uint8

const (
	capturing phase = iota
	live
	closed
)

// Graph is a capture and, once that has ended, what it made.
type Graph struct {
	heap     *Heap
	pool     *Pool
	id       snapshot.GraphID
	name     atomic.String
	began    time.Time
	caller   snapshot.Frame
	origin   *stream
	external bool // other code captures and launches it
	use      *pools.Ref

	overdue   atomic.Bool
	shut      atomic.Bool  // Close has been called
	users     atomic.Int32 // 1 while it is open, plus 1 for each launch in progress
	launching atomic.Bool  // its launch has the pool's turn
	launches  atomic.Int64
	last      streams.Fence // after its latest launch; guarded by pool.orderMu
	turnOver  sync.Mutex    // makes an announced capture end once; taken before mu

	// These belong to the goroutine that captures.
	inDriver bool  // the driver's capture is open
	broken   error // why a Split failed

	// These are guarded by the heap's lock. Once the graph is live, a launch
	// reads pieces, needs and reads without it, and before belongs to the pool's turn.
	phase           phase
	driverID        uint64 // the driver's number for the open piece
	era             uint32
	parts           []*part // the origin's first
	caches          []*cache
	window          *window.Window // made by the first allocation
	holds           map[hold]bool  // true if firm
	firm, undecided []hold         // holds in order
	declared        []*Pool
	lasting         []Buffer
	needs           []*Pool        // those that must be awake for a launch
	reads           []*Pool        // those whose transient outputs it uses
	before          streams.Fences // what the next launch must follow
	pieces          []piece
}

type piece struct {
	exec cuda.GraphExec
	then func(Stream) error // eager work before the next piece, or nil
}

// launchOrder puts a pool's launches in one order, since they share scratch.
type launchOrder struct {
	// turn is held for the whole of a launch, eager work included. Nothing but
	// another launch from the pool ever waits for it.
	turn     sync.Mutex
	launcher atomic.Pointer[stream] // set during a launch's eager work
	read     streams.Fences         // after the readers that no launch follows yet; guarded by turn

	orderMu sync.Mutex // a leaf; guards the fields below
	latest  streams.Fence
	readers []*streams.Timeline // streams that have used a transient output since then
}

func (o *launchOrder) runEager(work func(Stream) error, s Stream) error {
	o.launcher.Store(s.state)
	defer o.launcher.Store(nil)
	return work(s)
}

func (o *launchOrder) addReader(line *streams.Timeline) {
	o.orderMu.Lock()
	defer o.orderMu.Unlock()
	if !slices.Contains(o.readers, line) {
		o.readers = append(slices.DeleteFunc(o.readers, (*streams.Timeline).Gone), line)
	}
}

// ID returns the graph's number.
func (g *Graph) ID() snapshot.GraphID { return g.id }

// lastLaunch returns a fence after the graph's launches so far.
func (g *Graph) lastLaunch() streams.Fence {
	if g.external && g.users.Load() > 0 {
		return g.origin.line.Now()
	}
	g.pool.orderMu.Lock()
	defer g.pool.orderMu.Unlock()
	return g.last
}

var errGraphClosed = fmt.Errorf("%w: the graph", fault.ErrClosed)

// Launch queues the graph on s, after the pool's earlier launches.
func (g *Graph) Launch(s Stream) error {
	if err := s.running("launch a graph"); err != nil {
		return err
	}
	st, p := s.state, g.pool
	if st.heap != g.heap {
		return g.heap.errStranger()
	}
	if p.launcher.Load() == st {
		return fmt.Errorf("%w: a graph's eager work cannot launch from the same pool", fault.ErrBusy)
	}
	for n := g.users.Load(); n == 0 || !g.users.CompareAndSwap(n, n+1); n = g.users.Load() {
		if n == 0 {
			return errGraphClosed
		}
	}
	defer g.unuse()
	p.turn.Lock()
	defer p.turn.Unlock()
	g.launching.Store(true)
	defer g.launching.Store(false)
	if g.heap.closing.Load() { // Close may have missed this launch, so await its decision
		if err := g.heap.lock(); err != nil {
			return err
		}
		g.heap.mu.Unlock()
	}
	if g.shut.Load() {
		return errGraphClosed
	}
	for _, needed := range g.needs {
		if !needed.account.Awake() {
			return fmt.Errorf("%w: the graph uses pool %q", fault.ErrAsleep, needed.name)
		}
	}
	if err := g.follow(st.line); err != nil {
		return fmt.Errorf("gpumem: order a launch of %q: %w", g.name.Load(), err)
	}
	defer g.launched(st) // also if only some pieces were queued
	for _, piece := range g.pieces {
		err := g.heap.device.Launch(piece.exec, st.line.Raw)
		if err == nil && piece.then != nil {
			err = cmp.Or(p.runEager(piece.then, s), s.running("go on with a launch"))
		}
		if err != nil {
			return fmt.Errorf("gpumem: launch %q: %w", g.name.Load(), err)
		}
	}
	return nil
}

// follow makes line wait for all that must come before a launch. On the stream of
// the pool's previous launch that is usually nothing.
func (g *Graph) follow(line *streams.Timeline) error {
	p := g.pool
	p.orderMu.Lock()
	latest := p.latest
	for _, reader := range p.readers {
		p.read.Add(reader.Now())
	}
	p.readers = slices.Delete(p.readers, 0, len(p.readers))
	p.orderMu.Unlock()
	if err := cmp.Or(latest.Order(line), p.read.Order(line), g.before.Order(line)); err != nil {
		return err
	}
	p.read, g.before = p.read[:0], g.before[:0]
	return nil
}

func (g *Graph) launched(st *stream) {
	fence := st.line.Now()
	// Otherwise the event is recorded only if another stream needs it. Should
	// recording fail now, that stream tries again.
	if st.line.Collectives || st.line.MayBeCapturing() {
		_ = fence.Seal()
	}
	g.pool.orderMu.Lock()
	g.pool.latest, g.last = fence, fence
	g.pool.orderMu.Unlock()
	for _, p := range g.reads {
		p.addReader(st.line)
	}
	g.launches.Inc()
	g.log(snapshot.Launch, st)
}

// Close destroys the graph. Launches that are queued still run.
func (g *Graph) Close() error {
	if err := g.heap.Err(); err != nil {
		return err
	}
	if g.users.Load() == 0 || g.shut.Swap(true) {
		return errGraphClosed
	}
	if g.external {
		g.pool.orderMu.Lock()
		g.last = g.origin.line.Now()
		g.pool.orderMu.Unlock()
	}
	g.unuse()
	return g.heap.device.Failure()
}

func (g *Graph) unuse() {
	if g.users.Dec() == 0 && g.heap.lock() == nil {
		defer g.heap.mu.Unlock()
		g.destroy()
	}
}

// destroy lets go of all that the graph has. The caller holds mu, which is dropped.
func (g *Graph) destroy() {
	h := g.heap
	g.phase, g.lasting = closed, nil
	g.log(snapshot.DestroyGraph, g.origin)
	// Work that the stream is given later must not keep the window.
	_ = g.lastLaunch().Seal()
	g.dropHolds(true)
	for _, c := range g.caches {
		c.list()
	}
	g.forgetIfEmpty()
	calls := g.detachPieces()
	h.outside++ // release may drop mu too
	g.pool.release(g.use)
	h.outside--
	h.unlocked(func() { h.undoAll(calls) })
}

// detachPieces returns the calls that destroy the graph in the driver.
func (g *Graph) detachPieces() (calls []func() error) {
	for _, piece := range g.pieces {
		calls = append(calls, func() error { return g.heap.device.Driver.GraphExecDestroy(piece.exec) })
	}
	g.pieces = nil
	return calls
}

func (g *Graph) forgetIfEmpty() {
	if len(g.caches) > 0 {
		return
	}
	if g.window != nil {
		g.window.Close()
		g.window = nil
	}
	delete(g.heap.graphs, g.id)
	delete(g.pool.graphs, g)
}

func (g *Graph) log(action snapshot.Action, st *stream) {
	g.heap.logEvent(snapshot.Event{Action: action, Addr: uint64(g.id), Pool: g.pool.account.Pool, Stream: st.line.ID})
}

func byID(a, b *Graph) int { return cmp.Compare(a.id, b.id) }

func sortedGraphs(set map[*Graph]struct{}) []*Graph { return slices.SortedFunc(maps.Keys(set), byID) }

// liveGraphs returns the graphs that are not closed, in order.
func (h *Heap) liveGraphs() []*Graph {
	graphs := slices.SortedFunc(maps.Values(h.graphs), byID)
	return slices.DeleteFunc(graphs, func(g *Graph) bool { return g.phase == closed })
}

// Discard closes every graph of the pool and frees every buffer in it.
func (p *Handle) Discard() error {
	if err := p.lock(); err != nil {
		return err
	}
	graphs := sortedGraphs(p.pool.graphs)
	var buffers []Buffer
	p.pool.eachCache(func(c *cache) {
		for i := range c.LiveBlocks() {
			buffers = append(buffers, c.buffer(i))
		}
	})
	p.unlock()
	// The caller may have freed and closed any of these already.
	for _, b := range buffers {
		_ = b.Free()
	}
	for _, g := range graphs {
		_ = g.Close()
	}
	return p.pool.heap.Err()
}
