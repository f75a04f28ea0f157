// Package fault holds the errors that several layers return. Package alloc
// exports and documents them.
package fault

import "errors"

// The errors. Each message says what to do next where there is one thing to do.
var (
	ErrOutOfMemory    = errors.New("gpumem: out of memory")
	ErrInvalid        = errors.New("gpumem: invalid argument")
	ErrClosed         = errors.New("gpumem: already closed")
	ErrReleased       = errors.New("gpumem: the stream was released, or never leased")
	ErrFreed          = errors.New("gpumem: the buffer was already freed")
	ErrView           = errors.New("gpumem: a view cannot be freed; free the buffer that it came from")
	ErrBounds         = errors.New("gpumem: out of the buffer's bounds")
	ErrUnknownAddress = errors.New("gpumem: no live buffer has this address")
	ErrOtherAllocator = errors.New("gpumem: this belongs to another allocator")
	ErrCapturing      = errors.New("gpumem: not possible during a capture")
	ErrOutsideCapture = errors.New("gpumem: this belongs to a capture and cannot be used outside it")
	ErrForeignCapture = errors.New("gpumem: other code is capturing this stream, and the capture was not announced")
	ErrTransient      = errors.New("gpumem: a transient output cannot be used here")
	ErrAsleep         = errors.New("gpumem: the memory is asleep; wake it first")
	ErrBusy           = errors.New("gpumem: still in use")
	ErrUnsupported    = errors.New("gpumem: not supported")
)
