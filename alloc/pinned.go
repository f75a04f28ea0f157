package alloc

import (
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/pinned"
)

// Pinned is page-locked host memory, or a view of some. Like a [Buffer] it is a
// small value that is freed explicitly.
type Pinned pinned.Buffer

func (p Pinned) memory() heap.Buffer { return pinned.Buffer(p).Memory() }

// AllocPinned returns size bytes of host memory that the device can reach,
// aligned to 256 and not zeroed.
func (a *Allocator) AllocPinned(size int64) (Pinned, error) {
	b, err := a.inner().Host().Alloc(size)
	return Pinned(b), err
}

// TrimPinned unpins idle host memory until at most keep bytes of it are cached,
// and returns how much it unpinned. The driver may wait for the device.
func (a *Allocator) TrimPinned(keep int64) (released int64, err error) {
	return a.inner().Host().Trim(keep)
}

// Size returns the length in bytes.
func (p Pinned) Size() int64 { return p.memory().Size() }

// Bytes returns the memory, which must not be touched after Free.
func (p Pinned) Bytes() ([]byte, error) {
	if err := p.memory().Check(); err != nil {
		return nil, err
	}
	return pinned.Buffer(p).Bytes(), nil
}

// On is as [Buffer.On].
func (p Pinned) On(s Stream) (cuda.DevicePtr, error) { return p.memory().On(heap.Stream(s)) }

// Slice returns a view of size bytes from offset.
func (p Pinned) Slice(offset, size int64) (Pinned, error) {
	view, err := pinned.Buffer(p).Slice(offset, size)
	return Pinned(view), err
}

// Free gives the memory back once the copies and graphs that use it are done. It
// does not wait.
func (p Pinned) Free() error { return p.memory().Free() }

// SetLabel is as [Buffer.SetLabel].
func (p Pinned) SetLabel(label string) error { return p.memory().SetLabel(label) }
