//go:build linux && cgo

package onnxruntime

// #cgo CFLAGS: -std=gnu11 -fexceptions -Wall -Wextra -Wno-unused-parameter
// #cgo LDFLAGS: -ldl
// #include <stdlib.h>
// #include "table.h"
import "C"

import (
	"errors"
	"fmt"
	"log/slog"
	"math"
	"sync"
	"unsafe"

	ort "github.com/yalue/onnxruntime_go"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
)

// memory is what a table's functions call.
type memory interface {
	// alloc allocates for work on a stream or, if that is 0, on any.
	alloc(size int64, stream cuda.Stream) (cuda.DevicePtr, error)
	free(cuda.DevicePtr) error
}

// A table is an OrtAllocator. Its few bytes are never freed, since ONNX Runtime does not
// say when the last session has let go of it.
type table = C.gpumem_ort_table

// A place is a kind of memory, by ONNX Runtime's name, and its device.
type place struct {
	kind   string
	device cuda.Device
}

var (
	memories sync.Map // the memory of each open table
	// taken has the places that we have registered. ONNX Runtime would let a second
	// allocator replace the first, and then unregister it when the first is closed.
	taken sync.Map

	errClosed = fmt.Errorf("%w: the allocator that was registered with ONNX Runtime", alloc.ErrClosed)
)

//export gpumemOrtAlloc
func gpumemOrtAlloc(t *C.gpumem_ort_table, size C.size_t, stream C.uintptr_t, message *C.char) C.uintptr_t {
	p, err := cuda.DevicePtr(0), errClosed
	if m, open := memories.Load(t); open && size > 0 {
		p, err = m.(memory).alloc(int64(min(size, math.MaxInt64/2)), cuda.Stream(stream))
	}
	if err != nil {
		text := unsafe.Slice((*byte)(unsafe.Pointer(message)), C.GPUMEM_ORT_MESSAGE_SIZE)
		text[copy(text[:len(text)-1], err.Error())] = 0
	}
	return C.uintptr_t(p)
}

//export gpumemOrtFree
func gpumemOrtFree(t *C.gpumem_ort_table, address C.uintptr_t) {
	err := errClosed
	if m, open := memories.Load(t); open {
		err = m.(memory).free(cuda.DevicePtr(address))
	}
	if err != nil { // ONNX Runtime's Free has no result
		slog.Error("gpumem: cannot free a buffer of ONNX Runtime's", "error", err)
	}
}

func newTable(m memory) *table {
	t := C.gpumem_ort_new()
	memories.Store(t, m)
	return t
}

// A registration is a table in ONNX Runtime's environment.
type registration struct {
	table *table
	place place
}

func register(m memory, at place) (registration, error) {
	if !ort.IsInitialized() {
		return registration{}, fmt.Errorf("%w: call ort.InitializeEnvironment first", alloc.ErrInvalid)
	}
	if _, was := taken.LoadOrStore(at, nil); was {
		return registration{}, fmt.Errorf("%w: an allocator for %s device %d is registered already", alloc.ErrBusy, at.kind, at.device)
	}
	r, kind := registration{newTable(m), at}, C.CString(at.kind)
	defer C.free(unsafe.Pointer(kind))
	var err error
	if reason := C.gpumem_ort_bind(r.table, kind, C.int(at.device)); reason != nil {
		err = fmt.Errorf("%w: %s", alloc.ErrUnsupported, C.GoString(reason))
	} else {
		err = callWith(ort.RegisterAllocator, unsafe.Pointer(r.table))
	}
	if err != nil {
		memories.Delete(r.table)
		taken.Delete(at)
		return registration{}, fmt.Errorf("registering with ONNX Runtime: %w", err)
	}
	return r, nil
}

// callWith calls a function of the binding whose parameter points to a C type that no
// other package can name.
func callWith[Pointer any](f func(Pointer) error, p unsafe.Pointer) error {
	return f(*(*Pointer)(unsafe.Pointer(&p)))
}

// use makes a session allocate from the registered allocators.
func (r registration) use(options *ort.SessionOptions) error {
	if _, open := memories.Load(r.table); !open {
		return errClosed
	}
	if options == nil {
		return fmt.Errorf("%w: the session's options are nil", alloc.ErrInvalid)
	}
	// A memory pattern is one block for all of a run's tensors, which could share nothing with others.
	return errors.Join(options.AddSessionConfigEntry("session.use_env_allocators", "1"), options.SetMemPattern(false))
}

// close takes the table out of the environment, unless it has live buffers.
func (r registration) close(live int64) error {
	if live > 0 {
		return fmt.Errorf("%w: ONNX Runtime still has %d buffers: destroy its sessions and values first", alloc.ErrBusy, live)
	}
	if _, open := memories.LoadAndDelete(r.table); !open {
		return errClosed
	}
	defer taken.Delete(r.place)
	if !ort.IsInitialized() {
		return nil
	}
	return callWith(ort.UnregisterAllocator, r.table.memory_info)
}
