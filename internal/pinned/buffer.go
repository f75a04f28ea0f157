package pinned

import (
	"github.com/gpumem/gpumem/internal/heap"
)

// Buffer is pinned memory, or a view of some. Only this package can make one, so no
// conversion can pass device memory off as something that the host may touch.
type Buffer struct {
	memory   heap.Buffer
	readOnly bool
}

// ReadOnly reports whether the device may only read the memory.
func (b Buffer) ReadOnly() bool { return b.readOnly }

// Memory returns the buffer as streams and graphs see it.
func (b Buffer) Memory() heap.Buffer { return b.memory }

// Slice returns a view of size bytes from offset.
func (b Buffer) Slice(offset, size int64) (Buffer, error) {
	view, err := b.memory.Slice(offset, size)
	return Buffer{view, b.readOnly}, err
}

// Bytes returns the memory, with no check that it is still live.
func (b Buffer) Bytes() []byte { return b.memory.HostView() }
