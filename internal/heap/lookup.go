package heap

import (
	"fmt"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/arena"
	"github.com/gpumem/gpumem/internal/blocks"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/pages"
)

// hints remember which cache last had a buffer in each unit of addresses, so
// that a free by address can skip the heap's lock. A hint may be wrong, and is
// never updated when memory moves: the cache itself has the last word.
type hints [1 << 13]atomic.Pointer[Cache]

func (x *hints) at(p cuda.DevicePtr) *atomic.Pointer[Cache] {
	return &x[uint64(p)/pages.UnitSize%uint64(len(x))]
}

// FreeAddress frees the buffer that starts at p.
func (h *Heap) FreeAddress(p cuda.DevicePtr) error {
	hint := h.hints.at(p)
	switch c := hint.Load(); {
	case c == nil:
	case c.freesFast():
		if c.FreeAddress(p) {
			return nil
		}
	default: // captures must hear of it, but it still need not wait for the heap's lock
		var b Buffer
		c.Exclusive(func() {
			if i := c.ByAddress(p); i != blocks.None {
				b = c.Buffer(i)
			}
		})
		if b.cache != nil {
			return b.Free()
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
	err = h.Exclusive(func(st *State) error {
		Locate(&st.Arenas, p, func(c *Cache, i blocks.Index) {
			if c.At(i).State == blocks.Live {
				b = c.Buffer(i)
			}
		})
		return nil
	})
	if err == nil && p >= b.addr.Add(b.size) {
		return Buffer{}, fmt.Errorf("%w: %#x", fault.ErrUnknownAddress, p)
	}
	return b, err
}

// Locate calls found, with the cache locked, if a live or parked block of arenas
// contains p. The caller holds the lock that guards their index.
func Locate(arenas *arena.Shared, p cuda.DevicePtr, found func(*Cache, blocks.Index)) {
	s := arenas.Index.Find(p)
	if s == nil || s.Owner.Arena == nil {
		return
	}
	c := CacheOf(s.Owner.Arena)
	c.Exclusive(func() {
		if i := c.Locate(s, p); i != blocks.None {
			found(c, i)
		}
	})
}
