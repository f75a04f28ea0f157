package graph

// This file finds the buffers that a graph uses without the user saying so, by looking for
// their addresses in the graph's nodes.
//
// A buffer that is still live when a piece of the capture ends is found by reading that
// piece's nodes. A buffer that is freed earlier, by any goroutine, is held provisionally until
// the capturing goroutine's next call into the allocator, which reads the nodes so far. That
// call may be long in coming, and other streams need their memory back. So a buffer gets no
// hold if no node was added between its allocation and its free.
//
// cuStreamGetCaptureInfo can crash if another thread ends the stream's capture during the
// call. So we query only streams that are known to be in the capture, and other goroutines
// query only captures that we end ourselves.

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/graph/nodes"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/snapshot"
)

func (s *Set) openCaptures() []*Capture {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.open
}

// watchers returns the open captures that may use the heap's memory: its own, and those of its peers.
func (s *Set) watchers() []*Capture {
	all := s.openCaptures()
	for other := range sets.Range {
		if peer := other.(*Set); peer.heap.Device.Capturing() && peer.heap.Device.Reaches(s.heap.Device) {
			all = slices.Concat(all, peer.openCaptures())
		}
	}
	return all
}

// frontier asks the driver for the capture's frontier. Any stream may have joined the capture
// by raw driver calls without our knowing. So if a stream is capturing and we cannot tell in
// which capture, frontier returns the zero Frontier.
func (c *Capture) frontier() nodes.Frontier {
	c.asking.RLock()
	defer c.asking.RUnlock()
	if !c.askable && !c.foreign() {
		return nodes.Frontier{}
	}
	s, own, known := c.set, []cuda.Stream{c.origin.Line.Raw}, true
	capturing := s.heap.Leases.Capturing()
	s.locked(func() {
		for _, raw := range capturing {
			if c.has(raw) && raw != own[0] {
				own = append(own, raw)
			}
			known = known && slices.ContainsFunc(s.open, func(other *Capture) bool { return other.has(raw) })
		}
	})
	if !known {
		return nodes.Frontier{}
	}
	return nodes.FrontierOf(s.heap.Device, own)
}

// has reports whether a stream is known to be in the capture. The caller holds the set's lock.
func (c *Capture) has(raw cuda.Stream) bool {
	return slices.ContainsFunc(c.parts, func(p *part) bool {
		return p.stream.Line.Raw == raw && (c.foreign() || c.set.joined[p.stream] == p)
	})
}

// Allocated implements [heap.Captures].
func (s *Set) Allocated(b heap.Buffer) {
	for _, c := range s.watchers() {
		if c.foreign() {
			continue
		}
		now := c.frontier()
		_ = c.whileOpen(func() error { // an error means that the capture has ended, and can use no new buffer
			c.ledger.allocated(b, now)
			return nil
		})
	}
}

// Freeing implements [heap.Captures].
func (s *Set) Freeing(b heap.Buffer) {
	for _, c := range s.watchers() {
		var young bool
		c.set.locked(func() { young = c.ledger.young[b] })
		if young {
			now := c.frontier()
			c.set.locked(func() { c.ledger.observe(now) })
		}
		_ = c.onAnyBuffer(b, func(cache *heap.Cache, i blocks.Index) error { // the free itself reports a stale buffer
			switch {
			case cache.Capturing() || cache.Role == heap.Lent || c.shares(cache):
			case c.set != s && cache.Recycles():
			case slices.ContainsFunc(c.parts, func(p *part) bool { return p.stream.Line == cache.Line() && c.set.joined[p.stream] == p }):
				c.hold(cache, i) // the free is a part of the capture
			case !c.allRead:
				c.ledger.freeing(b, heap.Block{Cache: cache, Index: i})
			}
			return nil
		})
	}
}

// MayLetGo implements [heap.Captures].
func (s *Set) MayLetGo() (may bool) {
	for _, c := range s.watchers() {
		c.set.locked(func() { may = may || c.ledger.doubted })
	}
	return may
}

// ReadNodes implements [heap.Part]. It runs during cache hits, so the only lock that it waits
// for is the set's.
func (p *part) ReadNodes() {
	c := p.capture
	if !c.reading.TryLock() {
		return
	}
	defer c.reading.Unlock()
	c.judgeDoubts()
	c.leaving = slices.DeleteFunc(c.leaving, func(b heap.Block) bool { return b.Cache.TryLetGo(b.Index) })
}

// judgeDoubts reads the new nodes if any hold depends on them. If the driver fails, the
// holds stay.
func (c *Capture) judgeDoubts() {
	var doubts []doubt
	c.set.locked(func() { doubts = c.ledger.doubts })
	if len(doubts) == 0 {
		return
	}
	if now := c.frontier(); !now.Open() || c.reader.ReadNew(now) != nil {
		return
	}
	named := make([]bool, len(doubts))
	for i, d := range doubts {
		named[i] = reaches(c.reader.Unread, d.Cache) || c.reader.Names(d.Span)
	}
	c.set.locked(func() { c.leaving = append(c.leaving, c.ledger.judge(named)...) })
}

func reaches(reach nodes.Reach, cache *heap.Cache) bool {
	return reach == nodes.AllMemory || reach == nodes.HostMemory && cache.Kind == snapshot.Pinned
}

// keepOperands holds every buffer that one of graph's nodes may use.
func (c *Capture) keepOperands(graph cuda.Graph) error {
	reader := nodes.Reader{Device: c.set.heap.Device, SeekNCCL: c.set.registration != nodes.Off}
	addresses, err := reader.ReadAll(graph)
	if err != nil {
		return fmt.Errorf("read the graph's nodes: %w", err)
	}
	keep := func(cache *heap.Cache, i blocks.Index) {
		err = cmp.Or(err, c.whileOpen(func() error { return c.keep(cache, i) }))
	}
	for other := range sets.Range {
		if peer := other.(*Set).heap; c.set.heap.Device.Reaches(peer.Device) {
			peer.Inspect(func(st *heap.State) {
				for _, p := range addresses {
					st.Locate(p, keep)
				}
				if reader.Unread == nodes.AllMemory {
					err = cmp.Or(err, c.keepLive(st.Caches()))
				}
			})
		}
	}
	return c.withHeap(func(st *heap.State) error {
		c.nccl = cmp.Or(c.nccl, reader.NCCL)
		for _, p := range addresses {
			st.Locate(p, keep)
			c.set.host.Locate(p, keep)
		}
		if err != nil || reader.Unread == nodes.Nothing {
			return err
		}
		caches := c.set.host.Caches()
		if reader.Unread == nodes.AllMemory {
			caches = append(caches, st.Caches()...)
		}
		return cmp.Or(c.keepLive(caches), c.keepFreed(reader.Unread))
	})
}

// keepLive holds every live buffer of caches, because a node that we cannot read may use any
// of them. It skips the buffers that no capture is allowed to use now.
func (c *Capture) keepLive(caches []*heap.Cache) error {
	return c.onLive(caches, func(cache *heap.Cache, i blocks.Index) error {
		if cache.Capturing() || cache.Role == heap.Lent || cache.Guard(i) != nil || !cache.Pool.Awake() {
			return nil
		}
		if cache.Pool.Heap() != c.set.heap && cache.Recycles() {
			return nil
		}
		return c.keep(cache, i)
	})
}

// keepFreed turns provisional holds into firm ones, for all the memory that reach covers.
func (c *Capture) keepFreed(reach nodes.Reach) (err error) {
	c.reading.Lock() // so that none is let go meanwhile
	defer c.reading.Unlock()
	var freed []heap.Block
	c.set.locked(func() { freed = c.ledger.provisional() })
	for _, b := range freed {
		if reaches(reach, b.Cache) {
			b.Cache.Exclusive(func() {
				err = cmp.Or(err, c.whileOpen(func() error {
					if b.Cache.Pool.Heap().Closed() == nil { // a peer may have closed since the free
						c.hold(b.Cache, b.Index)
					}
					return nil
				}))
			})
		}
	}
	return err
}

// checkNCCL refuses a graph in which NCCL may have registered pages that can change. NCCL
// passes most addresses through device memory, so any pool that the graph needs counts.
func (c *Capture) checkNCCL() error {
	if c.nccl == "" {
		return nil
	}
	if slices.ContainsFunc(c.ledger.held, func(b heap.Block) bool { return b.Cache.Role == heap.Elastic }) {
		return fmt.Errorf("%w: the graph has NCCL's kernel %.60q and uses an elastic buffer, whose pages can change after NCCL has registered them; "+
			"set %s=0 on every rank before the process starts", fault.ErrUnsupported, c.nccl, nodes.GraphRegister)
	}
	i := slices.IndexFunc(c.needs, func(p *heap.Pool) bool { return p.Sleepable && !p.Plain })
	if i < 0 {
		return nil
	}
	return fmt.Errorf("%w: the graph has NCCL's kernel %.60q and uses pool %q, whose pages can change after NCCL has registered them; "+
		"set %s=0 on every rank before the process starts, or make that pool with PlainSegments (in Python, plain=True)",
		fault.ErrUnsupported, c.nccl, c.needs[i].Name, nodes.GraphRegister)
}
