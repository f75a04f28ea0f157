package heap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"unsafe"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/history"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/snapshot"
)

// Buffer is an allocation or a view of one. At four words it stays in registers.
type Buffer struct {
	cache *Cache // nil for the empty buffer
	ref   arena.Ref
	addr  cuda.DevicePtr
	size  int64
}

// Size returns the length in bytes.
func (b Buffer) Size() int64 { return b.size }

// Addr returns the address. Unlike On, it neither checks the buffer nor notes a use.
func (b Buffer) Addr() cuda.DevicePtr { return b.addr }

// HostView returns the memory of a pinned or managed buffer, with no check that it is live.
func (b Buffer) HostView() []byte {
	// The memory never moves, so its address may be kept as a number.
	addr := uintptr(b.addr)
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&addr)), b.size)
}

// Record returns the index of the buffer's record in its cache.
func (b Buffer) Record() blocks.Index { return b.ref.Index() }

// Heap returns the buffer's heap, or nil for the empty buffer.
func (b Buffer) Heap() *Heap {
	if b.cache == nil {
		return nil
	}
	return b.cache.Pool.heap
}

// Pool returns the pool of a buffer that is not empty.
func (b Buffer) Pool() *Pool { return b.cache.Pool }

// Undeclared reports whether the buffer belongs to a stream that has undeclared uses.
func (b Buffer) Undeclared() bool {
	return b.cache != nil && b.cache.direct != nil && b.cache.direct.Line.Undeclared
}

// Identity returns a value that is equal for a buffer and all its views. It is only for
// comparisons and map keys.
func (b Buffer) Identity() Buffer { return Buffer{cache: b.cache, ref: b.ref &^ arena.View} }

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

// With runs f on the record of a live buffer, under its cache's lock. For the empty
// buffer it does nothing.
func (b Buffer) With(f func(c *Cache, i blocks.Index) error) (err error) {
	c := b.cache
	if c == nil {
		return nil
	}
	c.Exclusive(func() {
		switch err = c.Pool.heap.Err(); {
		case err != nil:
		case !c.IsLive(b.ref):
			err = fault.ErrFreed
		default:
			err = f(c, b.ref.Index())
		}
	})
	return err
}

// Check returns an error unless the buffer is live.
func (b Buffer) Check() error { return b.With(func(*Cache, blocks.Index) error { return nil }) }

// On returns the address, and notes that s uses the buffer.
func (b Buffer) On(s Stream) (cuda.DevicePtr, error) {
	if c := b.cache; c != nil && c.direct == s.state && s.fast() && c.Check(b.ref) {
		return b.addr, nil
	}
	err := s.Check()
	switch {
	case err != nil:
	case b.cache != nil && b.Heap() != s.state.heap:
		err = fault.ErrOtherAllocator
	default:
		err = b.Use(s)
	}
	if err != nil {
		return 0, err
	}
	return b.addr, nil
}

// Use notes that s, which may be another heap's, uses the buffer.
func (b Buffer) Use(s Stream) error {
	part, err := s.Route()
	switch {
	case err != nil || b.cache == nil:
		return err
	case part != nil:
		return part.Use(b)
	}
	var past timeline.Fence
	err = b.With(func(c *Cache, i blocks.Index) error {
		switch {
		case c.Capturing():
			return fmt.Errorf("%w: the buffer's capture has not ended", fault.ErrOutsideCapture)
		case c.Account.SleepState() > pages.Resting:
			return fault.ErrAsleep
		}
		if guard := c.Guard(i); guard != nil {
			if err := guard.Admit(s.state.Line); err != nil {
				return err
			}
		}
		past = c.BeforeFirstUse(i, false)
		return c.UseAfter(i, s.state.Line, past)
	})
	if errors.Is(err, fault.ErrCapturing) && past.NeedsWholeDevice() { // no event covers a fleeting stream's work
		if err = past.Wait(context.Background()); err == nil {
			return b.Use(s)
		}
	}
	return err
}

// Done notes that the later work of s does not touch the buffer.
func (b Buffer) Done(s Stream) error {
	part, err := s.Route()
	if err == nil && b.cache != nil && b.Heap() != s.state.heap {
		err = fault.ErrOtherAllocator
	}
	if err != nil {
		return err
	}
	return b.With(func(c *Cache, i blocks.Index) error {
		if part == nil { // in a capture, the graph's own edges say what follows the use
			c.EndUse(i, s.state.Line)
		}
		return nil
	})
}

// Free frees the buffer in stream order.
func (b Buffer) Free() error {
	if c := b.cache; c != nil && b.ref&arena.View == 0 && c.FreesFast() {
		return c.Free(b.ref)
	}
	return b.FreeTagged(0)
}

// FreesFast reports whether a free can take the fast path, which involves only the arena.
func (c *Cache) FreesFast() bool { return c.observer == nil && c.device.Calm() }

// FreeTagged is Free with no fast path, and with a tag for the history.
func (b Buffer) FreeTagged(tag uint64) error {
	if b.cache == nil {
		return nil
	}
	if b.ref&arena.View != 0 {
		return cmp.Or(b.Check(), fault.ErrView)
	}
	h := b.Heap()
	defer b.cache.tellObserver()
	if h.Device.Watched() {
		h.Captures.Freeing(b)
	}
	return b.With(func(c *Cache, i blocks.Index) error {
		if h.config.Poison {
			c.poisonFreed(i)
		}
		c.End(i, tag)
		return nil
	})
}

// Discard frees a buffer that no queued work uses, if it is still live. Unlike Free
// it works on a failed device, and tells no capture.
func (b Buffer) Discard() {
	if c := b.cache; c != nil {
		_ = c.Free(b.ref) // the user may have freed it already
		c.tellObserver()
	}
}

// SetLabel names the buffer in snapshots.
func (b Buffer) SetLabel(label string) error {
	return b.With(func(c *Cache, i blocks.Index) error {
		site := b.Heap().Sites.Labelled(snapshot.SiteID(c.At(i).Site), label)
		if site == 0 {
			return fmt.Errorf("%w: more than %d distinct labels and stacks", fault.ErrUnsupported, history.MaxSites)
		}
		c.SetSite(i, site)
		return nil
	})
}

// A Block names a buffer's record in its cache. Unlike a Buffer, it stays valid after the
// free, for as long as a graph holds it.
type Block struct {
	Cache *Cache
	Index blocks.Index
}
