package alloc

import (
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/heap"
)

// Buffer is device memory, or a view of some. It is a small value that may be
// copied and compared; every copy and view goes stale at [Buffer.Free]. The zero
// Buffer is empty. The garbage collector never frees one.
type Buffer heap.Buffer

// Size returns the length in bytes.
func (b Buffer) Size() int64 { return heap.Buffer(b).Size() }

// On returns the buffer's address for work that you are about to queue on s.
//
// It notes the use, so that the memory is not reused before that work has
// finished or, if s is capturing, while the graph lives. One call covers all
// work on s until Done or Free. On orders the reuse of memory and not
// data: to read what another stream wrote, also wait for an [Event].
func (b Buffer) On(s Stream) (cuda.DevicePtr, error) { return heap.Buffer(b).On(heap.Stream(s)) }

// Done ends the buffer's use on s: work that is queued on s from now on does not touch
// it, unless On is called again. Once the buffer's own stream has waited for a later
// event of s, directly or through other streams, it reuses the freed memory at once,
// however busy s is by then.
func (b Buffer) Done(s Stream) error { return heap.Buffer(b).Done(heap.Stream(s)) }

// Slice returns a view of size bytes from offset.
func (b Buffer) Slice(offset, size int64) (Buffer, error) {
	view, err := heap.Buffer(b).Slice(offset, size)
	return Buffer(view), err
}

// Free gives the memory back, after the work already queued on the buffer's own
// stream and on those given to On. It does not wait. A second Free is an error,
// and never frees anything else.
func (b Buffer) Free() error { return heap.Buffer(b).Free() }

// SetLabel names the buffer in snapshots and leak reports. Labels are kept for
// the allocator's life, so use them for kinds of buffer and not for request ids.
func (b Buffer) SetLabel(label string) error { return heap.Buffer(b).SetLabel(label) }
