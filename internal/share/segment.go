package share

import (
	"context"
	"fmt"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/snapshot"
)

// withBuffer runs f on the record of a live buffer, under the heap's lock and its cache's.
func withBuffer(b heap.Buffer, f func(*heap.State, *heap.Cache, blocks.Index) error) error {
	if b.Heap() == nil || b.Size() == 0 {
		return fmt.Errorf("%w: an empty buffer cannot be shared", fault.ErrInvalid)
	}
	return b.Heap().Exclusive(func(st *heap.State) error {
		return b.With(func(c *heap.Cache, i blocks.Index) error { return f(st, c, i) })
	})
}

// ExportSegment returns the IPC handle of a buffer's segment, and its offset there.
func ExportSegment(b heap.Buffer) (handle cuda.IPCHandle, offset int64, err error) {
	var past timeline.Fence
	err = withBuffer(b, func(st *heap.State, c *heap.Cache, i blocks.Index) error {
		if c.Kind != snapshot.Plain || c.Role.HasTenant() {
			return fmt.Errorf("%w: only buffers of a plain eager pool can be shared by IPC; use ExportPages for others", fault.ErrUnsupported)
		}
		base, device := st.SegmentStart(c.At(i).Addr), b.Heap().Device
		offset, past = int64(b.Addr()-base), c.Past(i)
		handle, err = timeline.Call(device, func() (cuda.IPCHandle, error) { return device.Driver.IpcGetMemHandle(base) })
		return err
	})
	if err == nil { // the importer cannot wait for earlier work on this memory, so we do
		err = past.Wait(context.Background())
	}
	return handle, offset, err
}

// OpenSegment opens a segment that another process exported.
func (s *Imports) OpenSegment(handle cuda.IPCHandle) (*Import, error) {
	m, device := &Import{set: s}, s.heap.Device
	return m, s.heap.Exclusive(func(st *heap.State) (err error) {
		st.Unlocked(func() {
			m.Base, err = timeline.Call(device, func() (cuda.DevicePtr, error) { return device.Driver.IpcOpenMemHandle(handle) })
		})
		if err != nil {
			return fmt.Errorf("gpumem: open an IPC handle: %w", err)
		}
		s.open[m] = struct{}{}
		return nil
	})
}
