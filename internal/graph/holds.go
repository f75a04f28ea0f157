package graph

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/blocks"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
)

// A block is a buffer's record in its cache, which lasts as long as it is held.
type block struct {
	cache *heap.Cache
	index blocks.Index
}

// holds are the blocks outside a capture's own caches that it keeps from reuse. A firm
// hold lasts as long as the graph. A provisional one is on a block that was freed during
// a piece, and lasts until the piece's nodes show whether it uses the block.
type holds struct {
	firm        map[block]bool // has a key for each hold of either kind
	provisional []block        // in order, including those that have since become firm
}

// holdProvisionally holds a block. The caller holds the set's lock and the cache's, as
// for holdFirmly and keep.
func (c *Capture) holdProvisionally(b block) {
	if _, held := c.firm[b]; !held {
		b.cache.Hold(b.index)
		c.firm[b] = false
		c.provisional = append(c.provisional, b)
	}
}

func (c *Capture) holdFirmly(b block) {
	firm, held := c.firm[b]
	if firm {
		return
	}
	if !held {
		b.cache.Hold(b.index)
	}
	c.firm[b] = true
	c.held = append(c.held, b)
	c.before.Add(b.cache.RunningPast(b.index))
	c.need(b.cache.Pool)
}

func (c *Capture) need(p *heap.Pool) {
	if !slices.Contains(c.needs, p) {
		c.needs = append(c.needs, p)
	}
}

// keep holds a block that the graph is known to use, if it may use it.
func (c *Capture) keep(cache *heap.Cache, i blocks.Index) error {
	switch source, transient := cache.Guard(i).(*launchOrder); {
	case cache.Graph == c.id || c.shares(cache):
		return nil
	case cache.Capturing():
		return fmt.Errorf("%w: the buffer is of another open capture", fault.ErrOutsideCapture)
	case !transient:
	case cache.Pool == c.pool || c.foreign: // nothing could put its reads before the next overwrite
		return fault.ErrTransient
	case !slices.Contains(c.reads, source):
		c.reads = append(c.reads, source)
	}
	c.holdFirmly(block{cache, i})
	return nil
}

// dropProvisional drops the holds that have not become firm. The caller holds the set's lock.
func (c *Capture) dropProvisional() {
	for _, b := range c.provisional {
		if !c.firm[b] {
			delete(c.firm, b)
			b.cache.LetGo(b.index, nil)
		}
	}
	c.provisional = nil
}

// Freeing implements [heap.Captures].
func (s *Set) Freeing(b heap.Buffer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = b.With(func(cache *heap.Cache, i blocks.Index) error { // the free itself reports a stale buffer
		for _, c := range s.open {
			c.noteFree(block{cache, i})
		}
		return nil
	})
}

// noteFree hears of a free during the capture. Its address may be in a node that
// we have not read yet, unless the buffer is younger than the piece: then On
// would have told us.
func (c *Capture) noteFree(b block) {
	if b.cache.Capturing() || c.shares(b.cache) {
		return
	}
	ownStreamCaptures := slices.ContainsFunc(c.parts, func(p *part) bool { return p.stream.Line == b.cache.Line && c.set.joined[p.stream] == p })
	switch {
	case ownStreamCaptures:
		c.holdFirmly(b)
	case c.identify() != nil || c.foreign && c.driverID == 0 || b.cache.At(b.index).Born < c.era:
		c.holdProvisionally(b)
	}
}

// keepAllFreed stands in for reading the nodes when there are none to read.
func (c *Capture) keepAllFreed() error {
	return c.whileOpen(func() error {
		for _, b := range c.provisional {
			b.cache.Exclusive(func() { c.holdFirmly(b) })
		}
		return nil
	})
}

// keepOperands holds every buffer whose address is in one of graph's nodes.
func (c *Capture) keepOperands(graph cuda.Graph) error {
	addresses, err := operandsOf(c.set.heap.Device, graph)
	if err != nil {
		return fmt.Errorf("read the graph's nodes: %w", err)
	}
	return c.withHeap(func(st *heap.State) (err error) {
		keep := func(cache *heap.Cache, i blocks.Index) { err = cmp.Or(err, c.keep(cache, i)) }
		for _, p := range addresses {
			heap.Locate(&st.Arenas, p, keep)
			c.set.host.Locate(p, keep)
		}
		return err
	})
}

// onBuffer runs f on a live buffer's record, while the capture is open.
func (c *Capture) onBuffer(b heap.Buffer, f func(*heap.Cache, blocks.Index) error) error {
	return c.whileOpen(func() error {
		if h := b.Heap(); h != nil && h != c.set.heap {
			return fault.ErrOtherAllocator
		}
		return b.With(f)
	})
}

// Keep declares that the graph uses a buffer.
func (c *Capture) Keep(b heap.Buffer) error { return c.onBuffer(b, c.keep) }

// KeepPool declares that the graph uses every buffer of a pool.
func (c *Capture) KeepPool(handle *heap.Handle) error {
	return c.withHeap(func(*heap.State) error {
		p, err := handle.PoolIn(c.set.heap)
		if err != nil {
			return err
		}
		c.declared = append(c.declared, p)
		return c.keepAll(p)
	})
}

// keepAll keeps a pool's live buffers. The caller holds the heap's lock and the set's.
func (c *Capture) keepAll(p *heap.Pool) (err error) {
	c.need(p)
	for _, cache := range p.Caches() {
		cache.Exclusive(func() {
			for i := range cache.LiveBlocks() {
				err = cmp.Or(err, c.keep(cache, i))
			}
		})
	}
	return err
}

// MarkTransient leaves an output of the capture on the pool's shared pages.
func (c *Capture) MarkTransient(b heap.Buffer) error {
	return c.onBuffer(b, func(cache *heap.Cache, i blocks.Index) error {
		if cache.Graph != c.id {
			return fmt.Errorf("%w: only a buffer allocated in this capture can be transient", fault.ErrInvalid)
		}
		cache.SetGuard(i, &c.order)
		return nil
	})
}
