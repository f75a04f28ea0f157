package graph

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/graph/launch"
	"github.com/gpumem/gpumem/internal/graph/nodes"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/history"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// Capture is an open capture. Once that has ended, its methods fail.
type Capture struct {
	*footprint
	stream  heap.Stream     // the lease that it began on
	ctx     context.Context // ends its waits for memory; nil if it is foreign
	overdue atomic.Bool

	// These belong to the capturing goroutine, and are used only if we begin and end the
	// driver's capture ourselves.
	inDriver bool  // the driver's capture is open
	broken   error // why a Split failed

	// reading is held while the nodes so far are read, and while provisional holds end. In the
	// lock order it comes after the heap's lock and before the arenas'.
	reading sync.Mutex
	reader  nodes.Reader
	leaving []heap.Block // dropped from the ledger, but not yet let go in their caches

	// asking keeps our cuStreamEndCapture from running while frontier queries the driver,
	// which could crash: see operands.go.
	asking  sync.RWMutex
	askable bool // we have begun the driver's capture, and not ended it

	// These are guarded by the set's lock.
	ended    bool
	driverID uint64  // the driver's number for the open piece
	allRead  bool    // a piece has ended and the next has not begun, so no node is unread
	parts    []*part // the origin stream's part is first
	lasting  []heap.Buffer
}

// begin registers an open capture.
func (p *Pool) begin(s heap.Stream, role heap.Role) (c *Capture, err error) {
	caller := history.Caller()
	defer s.Heap().Device.ExpectCapture()()
	err = p.Handle().Exclusive(func(_ *heap.State, pool *heap.Pool) error {
		set, h, origin := p.common.set, pool.Heap(), s.Entry()
		set.mu.Lock()
		defer set.mu.Unlock()
		switch {
		case h != s.Heap():
			return fault.ErrOtherAllocator
		case pool.Role == heap.CallerOrdered && role == heap.Recorded:
			return errOrdered
		case !pool.Awake():
			return fault.ErrAsleep
		case set.announced(origin) || set.joined[origin] != nil:
			return fmt.Errorf("%w: the stream has a capture already", fault.ErrCapturing)
		}
		p.common.captured.Store(true)
		pool.KeepMappings()
		f := &footprint{
			common: p.common, role: cmp.Or(pool.Role, role), began: time.Now(), caller: caller, origin: origin,
			use: p.handle.Acquire(pools.Capture), needs: []*heap.Pool{pool}, member: &launch.Member{Order: &p.common.order},
		}
		c = &Capture{footprint: f, stream: s, reader: nodes.Reader{Device: h.Device}}
		c.partOf(origin)
		if c.foreign() {
			origin.CountCapture(1)
		}
		set.add(f, c)
		set.open = append(slices.Clip(set.open), c)
		h.Device.CountCapture(1)
		return nil
	})
	if err == nil {
		c.log(snapshot.BeginCapture, c.origin)
		c.sealOthers()
	}
	return c, err
}

// sealOthers records an event after the work so far of each other stream. Raw driver calls may
// fork any of them into the capture, and no event can be recorded on it after that. Errors are
// ignored, since a stream that cannot be sealed now is only slower to give up its memory.
func (c *Capture) sealOthers() {
	for _, fence := range c.set.heap.Device.Fences() {
		if fence.Line != c.origin.Line || c.foreign() {
			_ = fence.Seal()
		}
	}
}

// foreign reports whether other code begins and ends the driver's capture.
func (c *Capture) foreign() bool { return c.role != heap.Recorded }

func (*Capture) busy() bool { return true }

// Launches implements [heap.Launcher].
func (*Capture) Launches() timeline.Fences { return nil }

func (c *Capture) describe(g *snapshot.Graph) { g.Capturing, g.Overdue = true, c.overdue.Load() }

func (c *Capture) zero() bool { return c == nil || c.footprint == nil }

// whileOpen runs f under the set's lock, unless the capture has ended.
func (c *Capture) whileOpen(f func() error) error {
	if c.zero() {
		return errZero
	}
	if err := c.set.heap.Err(); err != nil {
		return err
	}
	c.set.mu.Lock()
	defer c.set.mu.Unlock()
	if c.ended {
		return fmt.Errorf("%w: the capture has ended", fault.ErrOutsideCapture)
	}
	return f()
}

// checkOpen returns an error if the capture has ended.
func (c *Capture) checkOpen() error { return c.whileOpen(func() error { return nil }) }

// withHeap runs f under the heap's lock, unless the capture has ended. A capture ends
// under that lock.
func (c *Capture) withHeap(f func(*heap.State) error) error {
	if c.zero() {
		return errZero
	}
	return c.set.heap.Exclusive(func(st *heap.State) error {
		if err := c.checkOpen(); err != nil {
			return err
		}
		return f(st)
	})
}

// SetName names the capture, and the graph that it becomes.
func (c *Capture) SetName(name string) error {
	return c.whileOpen(func() error {
		c.name.Store(name)
		return nil
	})
}

// AllocLasting allocates from the graph's pool, but outside every window.
func (c *Capture) AllocLasting(request arena.Request) (heap.Buffer, error) {
	if err := c.checkOpen(); err != nil {
		return heap.Buffer{}, err
	}
	if c.role == heap.CallerOrdered {
		return heap.Buffer{}, errOrdered
	}
	b, err := c.stream.Allocate(c.pool, request)
	if err != nil {
		return heap.Buffer{}, err
	}
	err = c.onBuffer(b, func(cache *heap.Cache, i blocks.Index) error {
		c.lasting = append(c.lasting, b)
		return c.keep(cache, i)
	})
	if err != nil { // the capture has ended meanwhile
		b.Discard()
		return heap.Buffer{}, err
	}
	return b, nil
}

// finish ends the capture and hands its footprint to next. After an error the caller must call abort.
func (c *Capture) finish(next stage) error {
	if err := c.awaitFleeting(); err != nil {
		return err
	}
	return c.withHeap(func(st *heap.State) error {
		for _, p := range c.declared {
			if err := c.onLive(p.Caches(), c.keep); err != nil {
				return err
			}
		}
		err := c.whileOpen(func() error {
			if err := c.checkNCCL(); err != nil || !c.foreign() {
				return err
			}
			return c.before.Order(c.origin.Line) // its launches follow the stream's work so far
		})
		if err == nil {
			err = c.privatizeOutputs(st)
		}
		if err != nil {
			return err
		}
		c.member.Join()
		c.end(st)
		if c.holdsNothing {
			c.letGo(nil)
		}
		for _, p := range c.declared {
			st.AddKeeper(p, next)
		}
		c.use.Finish()
		c.stage = next
		return nil
	})
}

// awaitFleeting waits on the host for work that the graph's launches must follow, but that no
// event can cover. That is a fleeting stream's work since the last call that named the stream.
func (c *Capture) awaitFleeting() error {
	var before timeline.Fences
	c.set.locked(func() { before = slices.Clone(c.before) })
	before = slices.DeleteFunc(before, func(f timeline.Fence) bool { return f.Line == c.origin.Line || !f.NeedsWholeDevice() })
	return before.Wait(context.Background())
}

// end returns the capture's streams to eager work, and hands each stream the buffers that it
// allocated in the capture.
func (c *Capture) end(st *heap.State) {
	s := c.set
	var parts []*part
	s.locked(func() { c.ended, parts = true, c.parts })
	c.endPiece(true)
	for _, p := range parts {
		for _, cache := range p.caches {
			if c.shares(cache) {
				p.returnCache(cache)
			} else {
				st.EndCapture(cache, p.stream.Line)
			}
		}
	}
	s.locked(func() {
		c.parts = nil
		if c.foreign() {
			c.origin.CountCapture(-1)
		}
		s.open = slices.DeleteFunc(slices.Clone(s.open), func(other *Capture) bool { return other == c })
	})
	s.heap.Device.CountCapture(-1)
	c.log(snapshot.EndCapture, c.origin)
}

// endPiece takes the forked streams out of the capture and, after the last piece, the origin too. It
// also ends the provisional holds. All of a piece's work comes before the next piece's.
func (c *Capture) endPiece(last bool) {
	c.reading.Lock()
	defer c.reading.Unlock()
	c.reader = nodes.Reader{Device: c.reader.Device}
	var dropped []heap.Block
	c.set.locked(func() {
		c.driverID, c.allRead = 0, true
		for _, p := range c.parts {
			p.lane.Abandon(last)
			if p.stream != c.origin || last {
				p.leave()
			}
		}
		dropped = c.ledger.endPiece()
	})
	LetGo(append(c.leaving, dropped...), nil)
	c.leaving = nil
}

// abort unwinds a capture that failed, and frees its buffers.
func (c *Capture) abort() {
	c.set.heap.Inspect(func(st *heap.State) {
		var buffers []heap.Buffer
		for _, cache := range c.caches {
			buffers = append(buffers, cache.LiveBuffers()...)
		}
		for _, b := range buffers {
			b.Discard()
		}
		c.end(st)
		for _, b := range c.lasting {
			b.Discard()
		}
		c.destroy(st, nil)
	})
}
