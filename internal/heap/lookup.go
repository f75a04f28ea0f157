package heap

import (
	"fmt"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
)

// Finder finds the buffers of one heap.
type Finder struct {
	heap *Heap
	// hints remember which cache last had a buffer in each unit of addresses, so
	// that a free by address can skip the heap's lock. A hint may be wrong, and is
	// never updated when memory moves: the cache itself has the last word.
	hints [1 << 13]atomic.Pointer[Cache]
}

// NewFinder returns a Finder for h.
func NewFinder(h *Heap) *Finder { return &Finder{heap: h} }

// Free frees the buffer that starts at p.
func (f *Finder) Free(p cuda.DevicePtr) error {
	hint := &f.hints[uint64(p)/pages.UnitSize%uint64(len(f.hints))]
	switch c := hint.Load(); {
	case c == nil:
	case c.FreesFast():
		if c.FreeAddress(p) {
			return nil
		}
	default: // captures must hear of it
		if b := startingAt(c, p); b.Size() > 0 {
			return b.Free()
		}
	}
	if p == 0 {
		return f.heap.Err()
	}
	b, c, err := f.search(p)
	if err != nil {
		return err
	}
	if b.Addr() != p {
		return fmt.Errorf("%w: %#x is %d bytes into a buffer", fault.ErrUnknownAddress, p, p-b.Addr())
	}
	hint.Store(c)
	return b.Free()
}

func startingAt(c *Cache, p cuda.DevicePtr) (b Buffer) {
	c.Exclusive(func() {
		if i := c.ByAddress(p); i != blocks.None {
			b = c.Buffer(i)
		}
	})
	return b
}

// Lookup returns the live buffer that contains p.
func (f *Finder) Lookup(p cuda.DevicePtr) (Buffer, error) {
	b, _, err := f.search(p)
	return b, err
}

// search asks the btree.
func (f *Finder) search(p cuda.DevicePtr) (b Buffer, owner *Cache, err error) {
	err = f.heap.Exclusive(func(st *State) error {
		st.Locate(p, func(c *Cache, i blocks.Index) {
			if c.At(i).State == blocks.Live {
				b, owner = c.Buffer(i), c
			}
		})
		return nil
	})
	if err == nil && p >= b.Addr().Add(b.Size()) {
		return Buffer{}, nil, fmt.Errorf("%w: %#x", fault.ErrUnknownAddress, p)
	}
	return b, owner, err
}
