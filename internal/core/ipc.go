package core

import (
	"cmp"
	"context"
	"fmt"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/blocks"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/streams"
)

// Export returns the IPC handle of a buffer's segment, and its offset there.
func Export(b heap.Buffer) (handle cuda.IPCHandle, offset int64, err error) {
	h := b.Heap()
	if h == nil {
		return handle, 0, fmt.Errorf("%w: an empty buffer cannot be shared", fault.ErrInvalid)
	}
	var past streams.Fence
	err = h.Exclusive(func(st *heap.State) error {
		return b.With(func(c *heap.Cache, i blocks.Index) error {
			if !c.Whole || c.Graph != 0 {
				return fmt.Errorf("%w: only buffers of a plain eager pool can be shared by IPC", fault.ErrUnsupported)
			}
			base := st.Arenas.Index.Find(c.At(i).Addr).Addr
			offset, past = int64(b.Addr()-base), c.Past(i)
			return h.Device.Do(func() (err error) {
				handle, err = h.Device.Driver.IpcGetMemHandle(base)
				return err
			})
		})
	})
	if err == nil { // the other process cannot be ordered after the block's previous life
		err = past.Wait(context.Background())
	}
	return handle, offset, err
}

// Import is another process's segment, open in this one.
type Import struct {
	owner *Allocator
	base  cuda.DevicePtr
}

// Import opens a segment until the Import or the allocator is closed.
func (a *Allocator) Import(handle cuda.IPCHandle) (*Import, error) {
	m, device := &Import{owner: a}, a.heap.Device
	return m, a.heap.Exclusive(func(st *heap.State) (err error) {
		st.Unlocked(func() {
			err = device.Do(func() (err error) {
				m.base, err = device.Driver.IpcOpenMemHandle(handle)
				return err
			})
		})
		if err != nil {
			return fmt.Errorf("gpumem: open an IPC handle: %w", err)
		}
		a.attachments[m] = m
		return nil
	})
}

// Base returns the segment's address in this process.
func (m *Import) Base() cuda.DevicePtr { return m.base }

// Detach closes the segment in the driver.
func (m *Import) Detach() error { return m.owner.heap.Device.Driver.IpcCloseMemHandle(m.base) }

// Close waits for every stream, since any may use the segment, and closes it.
func (m *Import) Close() error {
	a, h := m.owner, m.owner.heap
	return h.Exclusive(func(st *heap.State) (err error) {
		if a.attachments[m] == nil {
			return fault.ErrClosed
		}
		fences := append(h.Leases.Fences(), h.Device.Retired()...)
		st.Unlocked(func() { err = fences.Wait(context.Background()) })
		if err != nil || a.attachments[m] == nil {
			return cmp.Or(err, fault.ErrClosed)
		}
		delete(a.attachments, m)
		st.Unlocked(func() { h.Device.Undo(m.Detach) })
		return h.Device.Failure()
	})
}
