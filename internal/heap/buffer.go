package heap

import (
	"cmp"
	"fmt"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/arena"
	"github.com/gpumem/gpumem/internal/blocks"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/history"
	"github.com/gpumem/gpumem/snapshot"
)

// Buffer is an allocation or a view of one. At four words it stays in registers.
type Buffer struct {
	cache *cache // nil for the empty buffer
	ref   arena.Ref
	addr  cuda.DevicePtr
	size  int64
}

// Size returns the length in bytes.
func (b Buffer) Size() int64 { return b.size }

// Addr returns the address with no check and no note of a use.
func (b Buffer) Addr() cuda.DevicePtr { return b.addr }

// Heap returns the buffer's heap, or nil for the empty buffer.
func (b Buffer) Heap() *Heap {
	if b.cache == nil {
		return nil
	}
	return b.cache.heap
}

// Identity is equal for a buffer and all its views.
type Identity struct {
	cache *cache
	ref   arena.Ref
}

// Identity returns the buffer's identity.
func (b Buffer) Identity() Identity { return Identity{b.cache, b.ref &^ arena.View} }

// Slice returns a view of size bytes from offset.
func (b Buffer) Slice(offset, size int64) (Buffer, error) {
	if offset < 0 || size < 0 || offset > b.size || size > b.size-offset {
		return Buffer{}, fmt.Errorf("%w: %d bytes at offset %d of %d", fault.ErrBounds, size, offset, b.size)
	}
	if b.cache == nil {
		return b, nil
	}
	return Buffer{b.cache, b.ref | arena.View, b.addr.Add(offset), size}, nil
}

// with runs f on the buffer's record, with its cache locked.
func (b Buffer) with(f func(c *cache, i blocks.Index) error) error {
	c := b.cache
	if c == nil {
		return nil
	}
	c.Lock()
	defer c.Unlock()
	if err := c.heap.Err(); err != nil {
		return err
	}
	if c.Block(b.ref) == nil {
		return fault.ErrFreed
	}
	return f(c, b.ref.Index())
}

// Check returns an error unless the buffer is live.
func (b Buffer) Check() error { return b.with(func(*cache, blocks.Index) error { return nil }) }

// On returns the address, and notes that s uses the buffer.
func (b Buffer) On(s Stream) (cuda.DevicePtr, error) {
	if c := b.cache; c != nil && c.direct == s.state && s.quiet() && c.Check(b.ref) {
		return b.addr, nil
	}
	if err := b.use(s); err != nil {
		return 0, err
	}
	return b.addr, nil
}

func (b Buffer) use(s Stream) error {
	p, err := s.route()
	if err != nil || b.cache == nil {
		return err
	}
	if b.cache.heap != s.state.heap {
		return fault.ErrOtherAllocator
	}
	if p != nil {
		return p.graph.noteUse(b, p.lane)
	}
	return b.with(func(c *cache, i blocks.Index) error {
		switch {
		case c.inCapture:
			return fmt.Errorf("%w: the buffer's capture has not ended", fault.ErrOutsideCapture)
		case !c.Account.Awake():
			return fault.ErrAsleep
		}
		if c.Transient(i) {
			c.pool.addReader(s.state.line)
		}
		return c.Use(i, s.state.line)
	})
}

// Free frees the buffer in stream order.
func (b Buffer) Free() error {
	if c := b.cache; c != nil && b.ref&arena.View == 0 && c.freesQuietly() {
		return c.Free(b.ref)
	}
	return b.free()
}

// freesQuietly reports whether a free concerns the arena alone.
func (c *cache) freesQuietly() bool { return c.stream != nil && c.heap.device.Alerts.Load() == 0 }

func (b Buffer) free() error {
	if b.cache == nil {
		return nil
	}
	if b.ref&arena.View != 0 {
		return cmp.Or(b.Check(), fault.ErrView)
	}
	h := b.cache.heap
	if b.cache == h.host.cache {
		defer h.host.enforceCap()
	}
	var captures []*Graph
	if h.device.Capturing() {
		h.mu.Lock()
		defer h.mu.Unlock()
		captures = h.captures
	}
	return b.with(func(c *cache, i blocks.Index) error {
		for _, g := range captures {
			g.noteFree(c, i)
		}
		if h.config.Poison {
			c.poisonFreed(i)
		}
		c.End(i, c.At(i))
		return nil
	})
}

// SetLabel names the buffer in snapshots.
func (b Buffer) SetLabel(label string) error {
	return b.with(func(c *cache, i blocks.Index) error {
		site := c.heap.arenas.Sites.Labelled(snapshot.SiteID(c.At(i).Site), label)
		if site == 0 {
			return fmt.Errorf("%w: more than %d distinct labels and stacks", fault.ErrUnsupported, history.MaxSites)
		}
		c.At(i).Site = uint32(site)
		return nil
	})
}
