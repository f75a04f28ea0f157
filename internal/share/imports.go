// Package share lets other processes and other devices reach an allocator's memory.
//
//	segment.go   plain segments, by CUDA IPC handle
//	pages.go     the pages under any other buffer, by file descriptor
//	imports.go   the memory of other processes that is open in this one
//	peer.go      access for another device of this process
//
// Nothing here keeps an exported buffer alive, since we never hear from its importers.
package share

import (
	"cmp"
	"context"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
)

// Imports are the open imports of one allocator.
type Imports struct {
	heap *heap.Heap
	open map[*Import]struct{} // guarded by the heap's lock
}

// NewImports returns an empty set.
func NewImports(h *heap.Heap) *Imports { return &Imports{h, map[*Import]struct{}{}} }

// Import is another process's memory, open in this one until it or the allocator is closed.
type Import struct {
	// Base is the address of the segment or of the first page.
	Base cuda.DevicePtr

	set    *Imports
	mapped int64          // the bytes of its pages, or 0 for a segment
	undo   []func() error // the driver calls that close it, in order
}

// Close waits for every stream, since any may use the memory, and unmaps it.
func (m *Import) Close() error {
	h := m.set.heap
	isOpen := func() bool {
		_, open := m.set.open[m]
		return open
	}
	return h.Exclusive(func(st *heap.State) error {
		if !isOpen() {
			return fault.ErrClosed
		}
		if err := st.Await(context.Background(), h.AllWork()...); err != nil || !isOpen() {
			return cmp.Or(err, fault.ErrClosed)
		}
		delete(m.set.open, m)
		st.Unlocked(func() { h.Device.UndoAll(m.undo) })
		return h.Device.Failure()
	})
}

// Empty forgets every import, and returns the calls that close them in the driver. All
// work must have finished.
func (s *Imports) Empty(*heap.State) (undo []func() error) {
	for m := range s.open {
		undo = append(undo, m.undo...)
	}
	clear(s.open)
	return undo
}
