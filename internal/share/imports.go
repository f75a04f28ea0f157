// Package share lets other processes and other devices reach an allocator's memory.
//
//	segment.go   plain segments, by CUDA IPC handle
//	pages.go     the pages under any other buffer, by file descriptor
//	imports.go   the memory of other processes that is open in this one
//	window.go    where imported pages are mapped, and which imports share them
//	peer.go      access for another device of this process
//
// Nothing here keeps an exported buffer alive, because we never learn when its importers have
// finished with it.
package share

import (
	"cmp"
	"context"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// Imports are the open imports of one allocator.
type Imports struct {
	heap *heap.Heap
	// closing is a semaphore, held while closeSoon's goroutine closes a batch of files.
	closing chan struct{}

	// The heap's lock guards these.
	open      map[*Import]struct{}
	pages     map[pageID]*page
	windows   map[string][]*window // by exporter
	anonymous int                  // counts the imports whose exporter has no name
	// ballast is a small cuMemAlloc allocation, or 0. See [Imports.cheapenWaits].
	ballast cuda.DevicePtr
}

// NewImports returns an empty set.
func NewImports(h *heap.Heap) *Imports {
	return &Imports{heap: h, closing: make(chan struct{}, 1), open: map[*Import]struct{}{}, pages: map[pageID]*page{}, windows: map[string][]*window{}}
}

// Import is another process's memory, open in this one until it or the allocator is closed.
type Import struct {
	// Base is the address of the segment or of the first page.
	Base cuda.DevicePtr

	set      *Imports
	mappings []*mapping // of its pages, in order, or none for a segment
}

// Close waits for all streams, since any of them may use the memory. It then unmaps the pages that
// no other import needs.
func (m *Import) Close() error {
	defer m.set.awaitClosing()
	h := m.set.heap
	isOpen := func() bool {
		_, open := m.set.open[m]
		return open
	}
	return h.Exclusive(func(st *heap.State) error {
		if !isOpen() {
			return fault.ErrClosed
		}
		work := h.AllWork()
		m.set.cheapenWaits(work)
		if err := st.Await(context.Background(), work...); err != nil || !isOpen() {
			return cmp.Or(err, fault.ErrClosed)
		}
		undo := m.release()
		st.Unlocked(func() { h.Device.UndoAll(undo) })
		return h.Device.Failure()
	})
}

// cheapenWaits allocates the ballast when several calls of Close are likely to follow. Each Close
// waits for the whole device, by allocating and freeing a few bytes. That takes 70 µs if the driver
// must create a page for those bytes, but only 2 µs if the ballast keeps such a page alive.
func (s *Imports) cheapenWaits(work timeline.Fences) {
	if device := s.heap.Device; s.ballast == 0 && len(s.open) > 2 && slices.ContainsFunc(work, timeline.Fence.NeedsWholeDevice) {
		s.ballast, _ = timeline.Call(device, func() (cuda.DevicePtr, error) { return device.Driver.MemAlloc(256) }) // the waits work without it
	}
}

// release forgets an import. It unmaps the import's pages at once, before another import can take
// their addresses. It returns the driver calls that may wait for the device, for the caller to make
// without the heap's lock.
func (m *Import) release() (undo []func() error) {
	s, driver := m.set, m.set.heap.Device.Driver
	delete(s.open, m)
	s.letGo(m.mappings)
	if m.mappings == nil {
		undo = append(undo, func() error { return driver.IpcCloseMemHandle(m.Base) })
	}
	if ballast := s.ballast; ballast != 0 && len(s.open) == 0 {
		s.ballast = 0
		undo = append(undo, func() error { return driver.MemFree(ballast) })
	}
	return undo
}

// Empty releases every import, and returns the driver calls that are left to make. All
// work must have finished.
func (s *Imports) Empty(*heap.State) (undo []func() error) {
	s.awaitClosing()
	for m := range s.open {
		undo = append(undo, m.release()...)
	}
	return undo
}
