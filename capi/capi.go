//go:build linux

// Package capi is gpumem's C interface, which gpumem.h declares and documents.
//
// C programs get the interface from libgpumem.so. A Go program that links a C library must not load
// libgpumem.so, which contains a second Go runtime. Instead the program calls [Open] and passes
// [Interface.Table] to the C library. Go and C then allocate from one cache.
//
// The package needs cgo and Linux.
package capi

// #cgo CFLAGS: -std=gnu11 -Wall -Wextra -Wno-unused-parameter
// #include "table.h"
import "C"

import (
	"fmt"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capi/internal/service"
	"github.com/gpumem/gpumem/capi/internal/shelf"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/nvml"
	"github.com/gpumem/gpumem/cuda/sim"
)

// ErrLeaked is matched by the error of a Close that found buffers which C never freed.
var ErrLeaked = service.ErrLeaked

// The functions in the C table take no context argument, so a process has only one service at a time.
var (
	current atomic.Pointer[service.Service]
	opensMu sync.Mutex // guards opens, and changes of current
	opens   int

	room = (*shelf.Room)(unsafe.Pointer(&C.gpumem_shelves))
)

func init() { service.Listening = (*atomic.Int32)(unsafe.Pointer(&C.gpumem_listening)) }

// Interface is the C interface, open over a Go program's allocators.
type Interface struct {
	service *service.Service
	closed  atomic.Bool
}

// Open opens the C interface over the given allocators, one for each device that C may use. If the interface is
// open already, the error is [alloc.ErrBusy].
func Open(allocators ...*alloc.Allocator) (*Interface, error) {
	opensMu.Lock()
	defer opensMu.Unlock()
	if opens > 0 {
		return nil, fmt.Errorf("%w: the C interface is open already", alloc.ErrBusy)
	}
	s, err := service.Over(allocators)
	if err != nil {
		return nil, err
	}
	opens = 1
	current.Store(s)
	return &Interface{service: s}, nil
}

// Table returns the table of C functions, a const gpumem_api *. The table lies in C's memory and never moves. A
// C library may call the table's open and close, which then only change the count of opens.
func (*Interface) Table() unsafe.Pointer { return unsafe.Pointer(C.gpumem_get_api(C.GPUMEM_VERSION)) }

// Lend lets C allocate on a stream that you have leased, and returns the handle to
// give it. Call [Interface.TakeBack] before you release the stream.
func (i *Interface) Lend(s alloc.Stream) (cuda.Stream, error) { return i.service.Lend(s) }

// TakeBack undoes [Interface.Lend]. The buffers that C allocated stay valid.
func (i *Interface) TakeBack(s alloc.Stream) error { return i.service.TakeBack(s) }

// Close undoes Open. Once C has also closed each of its opens, C's buffers, pools and streams are given back to
// the allocators, which stay open. While C has a capture open, Close changes nothing and returns
// [alloc.ErrBusy].
func (i *Interface) Close() error {
	if i.closed.Swap(true) {
		return alloc.ErrClosed
	}
	closed, err := dropOpen()
	i.closed.Store(closed)
	return err
}

// addOpen implements the table's open. Only the first open starts a service.
func addOpen(simulated sim.Config) error {
	opensMu.Lock()
	defer opensMu.Unlock()
	if opens == 0 {
		driver, err := driverFor(simulated)
		if err != nil {
			return err
		}
		s, err := service.Open(driver, room)
		if err != nil {
			return err
		}
		if showDriver(driver); simulated.Devices == 0 {
			s.Monitor = monitor
		}
		current.Store(s)
	}
	opens++
	return nil
}

// monitor starts NVML at its first use, and leaves it running. It returns nil if NVML is not available.
var monitor = sync.OnceValue(func() cuda.Monitor {
	if m, err := nvml.Open(); err == nil {
		return m
	}
	return nil
})

// showDriver gives C the real driver's cuStreamIsCapturing and cuStreamGetId, so that C can identify a stream
// without entering Go. Any other driver, such as the simulated one, can be asked only through Go.
func showDriver(driver cuda.Driver) {
	var isCapturing, getID uintptr
	if inC, ok := driver.(interface{ StreamQuestions() (uintptr, uintptr) }); ok {
		isCapturing, getID = inC.StreamQuestions()
	}
	C.gpumem_set_stream_questions(C.uintptr_t(isCapturing), C.uintptr_t(getID))
}

func driverFor(simulated sim.Config) (cuda.Driver, error) {
	const mostDevices = 1024
	switch {
	case simulated.Devices < 0 || simulated.Devices > mostDevices || simulated.Memory < 0:
		return nil, fmt.Errorf("%w: %d simulated devices of %d bytes", alloc.ErrInvalid, simulated.Devices, simulated.Memory)
	case simulated.Devices > 0:
		return sim.New(simulated), nil
	}
	return cuda.Load()
}

func dropOpen() (dropped bool, err error) {
	opensMu.Lock()
	defer opensMu.Unlock()
	switch opens {
	case 0:
		return true, errNotOpen
	case 1:
		if dropped, err = current.Load().Close(); !dropped {
			return false, err
		}
		current.Store(nil)
	}
	opens--
	return true, err
}
