//go:build linux

// Package ctable lets Go tests call the table of gpumem.h as a C program does. It exists because a test file
// cannot use cgo. The C interface keeps error messages by thread, so an error has the right message only if the
// goroutine is locked to its thread.
package ctable

// #cgo CFLAGS: -I${SRCDIR}/../../../capi
// #include "calls.h"
import "C"

import (
	"fmt"
	"runtime/cgo"
	"unsafe"

	"github.com/gpumem/gpumem/cuda"
)

// Table is a const gpumem_api *.
type Table struct{ api *C.gpumem_api }

// At returns the table at an address.
func At(api unsafe.Pointer) Table { return Table{(*C.gpumem_api)(api)} }

// Status is a gpumem_status. Each error of a Table matches one Status under errors.Is.
type Status int

func (s Status) Error() string { return fmt.Sprint("status ", int(s)) }

// The statuses that tests tell apart.
const (
	OutOfMemory    Status = C.GPUMEM_ERROR_OUT_OF_MEMORY
	Invalid        Status = C.GPUMEM_ERROR_INVALID
	UnknownAddress Status = C.GPUMEM_ERROR_UNKNOWN_ADDRESS
	Closed         Status = C.GPUMEM_ERROR_CLOSED
	Capture        Status = C.GPUMEM_ERROR_CAPTURE
	Busy           Status = C.GPUMEM_ERROR_BUSY
	Unsupported    Status = C.GPUMEM_ERROR_UNSUPPORTED
	Leaked         Status = C.GPUMEM_ERROR_LEAKED
	Other          Status = C.GPUMEM_ERROR_OTHER
	Asleep         Status = C.GPUMEM_ERROR_ASLEEP
	Transient      Status = C.GPUMEM_ERROR_TRANSIENT
	WouldSpill     Status = C.GPUMEM_ERROR_WOULD_SPILL
)

func (t Table) err(status C.gpumem_status) error {
	if status == C.GPUMEM_OK {
		return nil
	}
	return fmt.Errorf("%w: %s", Status(status), C.GoString(C.call_last_error(t.api)))
}

// Stream is a gpumem_stream.
type Stream struct {
	Handle cuda.Stream
	Device int
	Flags  uint32
}

// The flags of a Stream.
const (
	Announced      = C.GPUMEM_STREAM_ANNOUNCED
	Fleeting       = C.GPUMEM_STREAM_FLEETING
	AskBeforeSpill = C.GPUMEM_STREAM_ASK_BEFORE_SPILL
	UndeclaredUses = C.GPUMEM_STREAM_UNDECLARED_USES
)

func (s Stream) c() C.gpumem_stream {
	return C.gpumem_stream{handle: C.uintptr_t(s.Handle), device: C.int32_t(s.Device), flags: C.uint32_t(s.Flags)}
}

// PoolKind is a gpumem_pool_kind.
type PoolKind int

// The kinds of pool.
const (
	EagerPool     PoolKind = C.GPUMEM_POOL_EAGER
	PlainPool     PoolKind = C.GPUMEM_POOL_PLAIN
	GraphPool     PoolKind = C.GPUMEM_POOL_GRAPH
	SleepablePool PoolKind = C.GPUMEM_POOL_SLEEPABLE
	ReadOnlyPool  PoolKind = C.GPUMEM_POOL_READ_ONLY
	ScratchPool   PoolKind = C.GPUMEM_POOL_SCRATCH
)

// text returns a C string in Go's memory, or NULL for "".
func text(s string) *C.char {
	if s == "" {
		return nil
	}
	return (*C.char)(unsafe.Pointer(unsafe.StringData(s + "\x00")))
}

// Work is a gpumem_work. It must not panic.
type Work func() Status

//export ctableWork
func ctableWork(context unsafe.Pointer) C.gpumem_status {
	return C.gpumem_status((*cgo.Handle)(context).Value().(Work)())
}
