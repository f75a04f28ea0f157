//go:build linux

package capi

// #include "table.h"
import "C"

import (
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"unsafe"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capi/internal/service"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/heap"
)

var errNotOpen = fmt.Errorf("%w: the C interface is not open", alloc.ErrClosed)

// statuses maps errors to statuses. The first entry that matches wins.
var statuses = []struct {
	status C.gpumem_status
	causes []error
}{
	{C.GPUMEM_ERROR_WOULD_SPILL, []error{heap.ErrWouldSpill}},
	{C.GPUMEM_ERROR_OUT_OF_MEMORY, []error{alloc.ErrOutOfMemory}},
	{C.GPUMEM_ERROR_INVALID, []error{alloc.ErrInvalid, alloc.ErrOtherAllocator, alloc.ErrBounds}},
	{C.GPUMEM_ERROR_UNKNOWN_ADDRESS, []error{alloc.ErrUnknownAddress, alloc.ErrFreed}},
	{C.GPUMEM_ERROR_CLOSED, []error{alloc.ErrClosed, alloc.ErrReleased}},
	{C.GPUMEM_ERROR_CAPTURE, []error{alloc.ErrCapturing, alloc.ErrOutsideCapture, alloc.ErrForeignCapture}},
	{C.GPUMEM_ERROR_BUSY, []error{alloc.ErrBusy}},
	{C.GPUMEM_ERROR_UNSUPPORTED, []error{alloc.ErrUnsupported}},
	{C.GPUMEM_ERROR_ASLEEP, []error{alloc.ErrAsleep}},
	{C.GPUMEM_ERROR_TRANSIENT, []error{alloc.ErrTransient}},
	{C.GPUMEM_ERROR_NO_DRIVER, []error{cuda.ErrNoDriver}},
	{C.GPUMEM_ERROR_LEAKED, []error{ErrLeaked}},
}

// statusOf returns the status for an error, and saves the error's text as the calling thread's last_error. That
// is safe since a call from C stays on its thread.
func statusOf(err error) C.gpumem_status {
	if err == nil {
		return C.GPUMEM_OK
	}
	text := err.Error()
	C.gpumem_set_error((*C.char)(unsafe.Pointer(unsafe.StringData(text))), C.size_t(len(text)))
	for _, entry := range statuses {
		for _, cause := range entry.causes {
			if errors.Is(err, cause) {
				return entry.status
			}
		}
	}
	if errors.As(err, new(cuda.Result)) {
		return C.GPUMEM_ERROR_DRIVER
	}
	return C.GPUMEM_ERROR_OTHER
}

// stopPanic, when deferred, turns a panic into an error status. A panic that reached C would end the process.
func stopPanic(status *C.gpumem_status) {
	if cause := recover(); cause != nil {
		slog.Error("gpumem: a call from C panicked", "cause", cause, "stack", string(debug.Stack()))
		*status = statusOf(fmt.Errorf("gpumem: internal error: %v", cause))
	}
}

// call runs f on the open service.
func call(f func(*service.Service) error) (status C.gpumem_status) {
	defer stopPanic(&status)
	s := current.Load()
	if s == nil {
		return statusOf(errNotOpen)
	}
	if s.Standalone() {
		noteCall()
	}
	err := f(s)
	if err != nil {
		s.NoteError()
	}
	return statusOf(err)
}
