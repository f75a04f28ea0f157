package graph

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/graph/launch"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/blocks"
)

// A graph holds the buffers that it uses, so that their memory is not reused while it lives. This file
// handles the buffers that the user tells a capture about. operands.go finds the others.

// hold holds a block for the life of the graph. The caller holds the cache's lock and the
// set's, as for keep.
func (c *Capture) hold(cache *heap.Cache, i blocks.Index) {
	if c.ledger.hold(heap.Block{Cache: cache, Index: i}) {
		c.before.Add(cache.BeforeFirstUse(i, false))
		c.need(cache.Pool)
	}
}

func (c *Capture) need(p *heap.Pool) {
	if !slices.Contains(c.needs, p) {
		c.needs = append(c.needs, p)
		if p.Heap() != c.set.heap {
			p.Heap().NotePeersGraph()
		}
	}
}

// owns reports whether a cache, which may be a peer's, is one that the capture has made.
func (c *Capture) owns(cache *heap.Cache) bool { return cache.Pool == c.pool && cache.Graph == c.id }

// keep holds a block that the graph is known to use, or returns an error if the graph is not
// allowed to use it.
func (c *Capture) keep(cache *heap.Cache, i blocks.Index) error {
	switch source, transient := cache.Guard(i).(*launch.Member); {
	case c.owns(cache) || c.shares(cache):
		return nil
	case cache.Role == heap.Lent:
		return fmt.Errorf("%w: no graph can use a buffer of lent work; allocate it with AllocLasting", fault.ErrTransient)
	case cache.Capturing():
		return fmt.Errorf("%w: the buffer is of another open capture", fault.ErrOutsideCapture)
	case !transient:
	case cache.Pool == c.pool || c.foreign(): // we could not order this graph's reads before the next overwrite
		return fmt.Errorf("%w: no other graph of its pool can use it, nor one that other code launches", fault.ErrTransient)
	case !slices.Contains(c.reads, source):
		c.reads = append(c.reads, source)
	}
	c.hold(cache, i)
	return nil
}

// onBuffer runs f on a live buffer's record, under its cache's lock and the set's, while
// the capture is open.
func (c *Capture) onBuffer(b heap.Buffer, f func(*heap.Cache, blocks.Index) error) error {
	if err := c.checkOpen(); err != nil {
		return err
	}
	if h := b.Heap(); h != nil && h != c.set.heap {
		return fault.ErrOtherAllocator
	}
	return c.onAnyBuffer(b, f)
}

// onAnyBuffer is onBuffer for a buffer of any allocator.
func (c *Capture) onAnyBuffer(b heap.Buffer, f func(*heap.Cache, blocks.Index) error) error {
	return b.With(func(cache *heap.Cache, i blocks.Index) error {
		return c.whileOpen(func() error { return f(cache, i) })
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
		if !slices.Contains(c.declared, p) {
			c.declared = append(c.declared, p)
		}
		c.set.locked(func() { c.need(p) })
		return c.onLive(p.Caches(), c.keep)
	})
}

// onLive is onBuffer for each live buffer of some caches. The caller holds the heap's lock.
func (c *Capture) onLive(caches []*heap.Cache, f func(*heap.Cache, blocks.Index) error) (err error) {
	for _, cache := range caches {
		cache.Exclusive(func() {
			for i := range cache.LiveBlocks() {
				err = cmp.Or(err, c.whileOpen(func() error { return f(cache, i) }))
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
		cache.SetGuard(i, c.member)
		return nil
	})
}
