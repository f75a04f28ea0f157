package alloc

import (
	"fmt"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/share"
)

// Export describes a buffer to another process. It is plain data: send it in any
// encoding.
type Export struct {
	// Handle is that of the whole plain segment, which the other process can then
	// reach, neighbouring buffers included.
	Handle       cuda.IPCHandle
	Offset, Size int64
}

// Export shares a buffer of a pool with [PlainSegments] by CUDA IPC. The
// allocator cannot see the other process: keep the buffer until that has closed
// its [Import]. Export waits for the work of the memory's previous buffer.
func (b Buffer) Export() (Export, error) {
	handle, offset, err := share.ExportSegment(heap.Buffer(b))
	return Export{handle, offset, b.Size()}, err
}

// Import is another process's buffer.
type Import struct {
	Addr   cuda.DevicePtr
	Size   int64
	opened *share.Import
}

// Import opens a buffer that another process exported.
func (a *Allocator) Import(e Export) (*Import, error) {
	if e.Offset < 0 || e.Size < 0 {
		return nil, fmt.Errorf("%w: an export of %d bytes at offset %d", ErrInvalid, e.Size, e.Offset)
	}
	segment, err := a.inner().Imports().OpenSegment(e.Handle)
	if err != nil {
		return nil, err
	}
	return &Import{segment.Base.Add(e.Offset), e.Size, segment}, nil
}

// Close waits for the work queued on the allocator's streams, and unmaps the buffer.
func (m *Import) Close() error {
	if err := fault.Require("the import", m != nil && m.opened != nil); err != nil {
		return err
	}
	return m.opened.Close()
}
