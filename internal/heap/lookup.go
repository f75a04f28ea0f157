package heap

import (
	"fmt"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
)

// A Finder maps each 2 MiB unit of addresses to the cache that last had a buffer start there.
// It finds a buffer by its address without a heap's lock, and can serve any number of heaps.
// Its entries are only hints, since it is not told when memory moves: the cache itself
// confirms each one.
type Finder struct {
	leaves [finderWidth]atomic.Pointer[[finderWidth]atomic.Pointer[Cache]]
}

// finderWidth is the size of each of the table's two levels. It gives every unit of a 47-bit
// address space its own entry.
const finderWidth = 1 << 13

// Near returns the cache that may have a buffer at p, or nil.
func (f *Finder) Near(p cuda.DevicePtr) *Cache {
	unit := uint64(p) / pages.UnitSize
	if leaf := f.leaves[unit/finderWidth%finderWidth].Load(); leaf != nil {
		return leaf[unit%finderWidth].Load()
	}
	return nil
}

// Remember notes where a buffer is.
func (f *Finder) Remember(b Buffer) {
	if f.Near(b.addr) != b.cache {
		unit := uint64(b.addr) / pages.UnitSize
		leaf := &f.leaves[unit/finderWidth%finderWidth]
		if leaf.Load() == nil {
			leaf.CompareAndSwap(nil, new([finderWidth]atomic.Pointer[Cache]))
		}
		leaf.Load()[unit%finderWidth].Store(b.cache)
	}
}

// Find returns the live buffer that starts at p, if the finder knows of it, or the zero Buffer.
func (f *Finder) Find(p cuda.DevicePtr) (b Buffer) {
	if c := f.Near(p); c != nil {
		c.Exclusive(func() {
			if i := c.ByAddress(p); i != blocks.None {
				b = c.Buffer(i)
			}
		})
	}
	return b
}

// FreeFast frees the buffer that starts at p if the fast path can, and reports whether it did.
func (f *Finder) FreeFast(p cuda.DevicePtr, how arena.Freeing) bool {
	c := f.Near(p)
	return c != nil && c.FreesFast() && c.FreeAddress(p, how)
}

// FreeAddress frees the buffer that starts at p.
func (h *Heap) FreeAddress(p cuda.DevicePtr) (err error) {
	if h.finder.FreeFast(p, arena.Freeing{}) {
		return nil
	}
	b := h.finder.Find(p)
	if b.cache == nil && p != 0 {
		b, err = h.Lookup(p)
	}
	switch {
	case p == 0:
		return h.Err()
	case err != nil:
		return err
	case b.addr != p:
		return fmt.Errorf("%w: %#x is %d bytes into a buffer", fault.ErrUnknownAddress, p, p-b.addr)
	}
	h.finder.Remember(b)
	return b.Free()
}

// Lookup returns the live buffer that contains p. It asks the btree.
func (h *Heap) Lookup(p cuda.DevicePtr) (b Buffer, err error) {
	err = h.Exclusive(func(st *State) error {
		st.Locate(p, func(c *Cache, i blocks.Index) {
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
