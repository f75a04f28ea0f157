//go:build linux && cgo

package onnxruntime

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"

	ort "github.com/yalue/onnxruntime_go"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
)

// overrun is room after each buffer. Some of the CPU provider's kernels read a few bytes
// past the end, for which its own allocator leaves room too.
const overrun = 256

// Host serves the CPU provider from an allocator's pinned memory. It works on the
// simulated device too.
type Host struct {
	registration registration
	allocator    *alloc.Allocator

	mu   sync.Mutex
	live map[cuda.DevicePtr]alloc.Pinned
}

// RegisterHost offers a's pinned memory to the sessions that [Host.Configure] sets up.
// There can be one Host.
//
// The error is [alloc.ErrUnsupported] if ONNX Runtime was built with the CUDA provider.
// That takes CPU tensors to be pageable, and so reuses one while a copy from pinned
// memory would still be running.
func RegisterHost(a *alloc.Allocator) (*Host, error) {
	if _, err := a.AllocPinned(0); err != nil { // a is nil or closed
		return nil, err
	}
	if cudaOptions, err := ort.NewCUDAProviderOptions(); err == nil {
		return nil, errors.Join(
			fmt.Errorf("%w: pinned CPU tensors are unsafe beside the CUDA provider: use RegisterDevice", alloc.ErrUnsupported), cudaOptions.Destroy())
	}
	h := &Host{allocator: a, live: map[cuda.DevicePtr]alloc.Pinned{}}
	var err error
	if h.registration, err = register(h, place{kind: "Cpu"}); err != nil {
		return nil, err
	}
	return h, nil
}

// Configure makes a session with these options allocate from gpumem.
func (h *Host) Configure(options *ort.SessionOptions) error { return h.registration.use(options) }

func (h *Host) alloc(size int64, _ cuda.Stream) (cuda.DevicePtr, error) {
	b, err := h.allocator.AllocPinned(size + overrun)
	if err != nil {
		return 0, err
	}
	bytes, err := b.Bytes()
	if err != nil {
		return 0, errors.Join(err, b.Free())
	}
	p := cuda.DevicePtr(uintptr(unsafe.Pointer(&bytes[0])))
	h.mu.Lock()
	defer h.mu.Unlock()
	h.live[p] = b
	return p, nil
}

func (h *Host) free(p cuda.DevicePtr) error {
	h.mu.Lock()
	b, live := h.live[p]
	delete(h.live, p)
	h.mu.Unlock()
	if !live {
		return fmt.Errorf("%w: %#x", alloc.ErrUnknownAddress, p)
	}
	return b.Free()
}

// Close is as [Device.Close].
func (h *Host) Close() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.registration.close(int64(len(h.live)))
}
