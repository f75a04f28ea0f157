package alloc

import (
	"context"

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

// Registration is memory of your own while it is pinned.
type Registration pinned.Registration

// Pin page-locks memory that you already have, such as a mapped file or a Go slice, so
// that the device can reach it with no staging copy. The memory must stay mapped until
// [Registration.Unpin] or the allocator's Close has returned. Two pinned ranges cannot
// share any aligned 256 bytes. On a device that would see the memory at another address,
// as under Windows, the error is [ErrUnsupported].
func (a *Allocator) Pin(memory []byte) (*Registration, error) {
	r, err := a.inner().Host().Register(memory, false)
	return (*Registration)(r), err
}

// PinReadOnly is Pin for memory that the device only reads, such as a file that is
// mapped without write access. Package transfer refuses it as a destination.
func (a *Allocator) PinReadOnly(memory []byte) (*Registration, error) {
	r, err := a.inner().Host().Register(memory, true)
	return (*Registration)(r), err
}

// Pinned returns all of the memory, as a view that is valid until Unpin.
func (r *Registration) Pinned() Pinned { return Pinned((*pinned.Registration)(r).Buffer()) }

// Unpin waits for the work that uses the memory, and then gives it back to you. ctx bounds
// that wait, but the driver may then wait for every stream. While a graph uses the memory,
// or any capture is open, the error is [ErrBusy].
func (r *Registration) Unpin(ctx context.Context) error { return (*pinned.Registration)(r).Unpin(ctx) }
