package heap

import (
	"fmt"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/blocks"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/pages"
)

// hints remember which cache last had a buffer in each unit of addresses, so
// that a free by address can skip the heap's lock. A hint may be wrong, and is
// never updated when memory moves: the cache itself has the last word.
type hints [1 << 13]atomic.Pointer[cache]

func (x *hints) at(p cuda.DevicePtr) *atomic.Pointer[cache] {
	return &x[uint64(p)/pages.UnitSize%uint64(len(x))]
}

// FreeAddress frees the buffer that starts at p.
func (h *Heap) FreeAddress(p cuda.DevicePtr) error {
	hint := h.hints.at(p)
	if c := hint.Load(); c != nil && c.freesQuietly() {
		c.Lock()
		i := c.ByAddress(p)
		if i != blocks.None {
			c.End(i, c.At(i))
		}
		c.Unlock()
		if i != blocks.None {
			return nil
		}
	}
	if p == 0 {
		return h.Err()
	}
	b, err := h.Lookup(p)
	if err != nil {
		return err
	}
	if b.addr != p {
		return fmt.Errorf("%w: %#x is %d bytes into a buffer", fault.ErrUnknownAddress, p, p-b.addr)
	}
	hint.Store(b.cache)
	return b.Free()
}

// Lookup returns the live device buffer that contains p.
func (h *Heap) Lookup(p cuda.DevicePtr) (b Buffer, err error) {
	if err := h.lock(); err != nil {
		return Buffer{}, err
	}
	defer h.mu.Unlock()
	h.locate(p, func(c *cache, i blocks.Index) {
		if c.At(i).State == blocks.Live && c != h.host.cache {
			b = c.buffer(i)
		}
	})
	if p >= b.addr.Add(b.size) {
		return Buffer{}, fmt.Errorf("%w: %#x", fault.ErrUnknownAddress, p)
	}
	return b, nil
}

// locate calls found, with the cache locked, if a live or parked block contains
// p. The caller holds mu.
func (h *Heap) locate(p cuda.DevicePtr, found func(*cache, blocks.Index)) {
	s := h.arenas.Index.Find(p)
	if s == nil || s.Owner.Arena == nil {
		return
	}
	c := cacheOf(s.Owner.Arena)
	c.Lock()
	defer c.Unlock()
	if i := c.Locate(s, p); i != blocks.None {
		found(c, i)
	}
}
