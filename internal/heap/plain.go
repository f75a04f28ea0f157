package heap

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/arena"
	"github.com/gpumem/gpumem/internal/blocks"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/internal/place"
	"github.com/gpumem/gpumem/internal/streams"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// plainPiece is the largest segment that any request may take. A larger one goes
// only to a request of like size, since it cannot be shared or released in part.
const plainPiece = 32 << 20

// plainClass returns the class that a whole segment takes to serve a request.
// Small blocks get only the smallest segments, since one of them would pin a
// larger one for good.
func plainClass(segment, request int64) blocks.Class {
	if segment > pages.UnitSize {
		return blocks.Large
	}
	return blocks.ClassOf(request)
}

// placePlain serves a request from a plain segment. The caller holds mu and c's lock.
func (h *Heap) placePlain(c *cache, request arena.Request, mayGrow bool) (Buffer, error) {
	if b := c.serve(request); b.cache != nil {
		return b, nil
	}
	size := pages.RoundUp(request.Padded(), pages.UnitSize)
	best, idle := -1, int64(0)
	for i, span := range h.idlePlain {
		idle += span.Size
		fits := span.Size >= size && span.Size <= max(4*size, plainPiece) && plainClass(span.Size, request.Padded()) == request.Class() && c.Account.Admit(span.Size) == nil
		if fits && (best < 0 || span.Size < h.idlePlain[best].Size) {
			best = i
		}
	}
	var span segments.Span
	switch {
	// What other pools have reserved must still fit once the rest is released.
	case best >= 0 && h.store.Admit(h.idlePlain[best].Size-idle, c.Account) == nil:
		span = h.idlePlain[best]
		h.idlePlain = slices.Delete(h.idlePlain, best, best+1)
	case !mayGrow:
		return Buffer{}, place.ErrMustGrow
	default:
		err := c.Account.Admit(size)
		if err == nil {
			h.evict(size - h.store.Spare(c.Account))
			span, err = h.store.AllocPlain(size, c.Account)
		}
		if err != nil {
			return Buffer{}, err
		}
	}
	c.Adopt(span, request.Class(), 0)
	return c.serve(request), nil
}

// freeIdlePlain frees unowned plain segments until at most keep bytes are
// reserved. The caller holds mu, which is dropped at times.
func (h *Heap) freeIdlePlain(keep int64) (released int64) {
	for len(h.idlePlain) > 0 && h.store.Reserved > keep {
		span := h.idlePlain[len(h.idlePlain)-1]
		h.idlePlain = h.idlePlain[:len(h.idlePlain)-1]
		h.store.FreePlain(span, h.unlocked)
		released += span.Size
	}
	return released
}

// Export returns the IPC handle of the buffer's segment, and its offset there.
func (b Buffer) Export() (handle cuda.IPCHandle, offset int64, err error) {
	if b.cache == nil {
		return handle, 0, fmt.Errorf("%w: an empty buffer cannot be shared", fault.ErrInvalid)
	}
	h := b.cache.heap
	var past streams.Fence
	h.mu.Lock()
	err = b.with(func(c *cache, i blocks.Index) error {
		if c.Kind != snapshot.Plain || c.graph != nil {
			return fmt.Errorf("%w: only buffers of a plain eager pool can be shared by IPC", fault.ErrUnsupported)
		}
		base := h.arenas.Index.Find(c.At(i).Addr).Addr
		offset, past = int64(b.addr-base), c.Past(i)
		return h.device.Do(func() (err error) {
			handle, err = h.device.Driver.IpcGetMemHandle(base)
			return err
		})
	})
	h.mu.Unlock()
	if err == nil { // the other process cannot be ordered after the block's previous life
		err = past.Wait(context.Background())
	}
	return handle, offset, err
}

// Import is another process's segment, open in this one.
type Import struct {
	heap *Heap
	base cuda.DevicePtr
}

// Import opens a segment until the Import or the heap is closed.
func (h *Heap) Import(handle cuda.IPCHandle) (_ *Import, err error) {
	if err := h.lock(); err != nil {
		return nil, err
	}
	defer h.mu.Unlock()
	m := &Import{heap: h}
	h.unlocked(func() {
		err = h.device.Do(func() (err error) {
			m.base, err = h.device.Driver.IpcOpenMemHandle(handle)
			return err
		})
	})
	if err != nil {
		return nil, fmt.Errorf("gpumem: open an IPC handle: %w", err)
	}
	h.attachments[m] = m
	return m, nil
}

// Base returns the segment's address in this process.
func (m *Import) Base() cuda.DevicePtr { return m.base }

// Detach closes the segment in the driver.
func (m *Import) Detach() error { return m.heap.device.Driver.IpcCloseMemHandle(m.base) }

// Close closes the segment.
func (m *Import) Close() error {
	h := m.heap
	if err := h.lock(); err != nil {
		return err
	}
	defer h.mu.Unlock()
	if h.attachments[m] == nil {
		return fault.ErrClosed
	}
	var err error
	fences := append(h.leases.fences(), h.device.Retired()...)
	if h.unlocked(func() { err = fences.Wait(context.Background()) }); err != nil || h.attachments[m] == nil {
		return cmp.Or(err, fault.ErrClosed)
	}
	delete(h.attachments, m)
	h.unlocked(func() { h.device.Undo(m.Detach) })
	return h.device.Failure()
}
