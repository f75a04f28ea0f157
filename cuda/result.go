package cuda

import (
	"errors"
	"fmt"
)

// ErrNoDriver means that the CUDA driver is not installed or finds no GPU.
var ErrNoDriver = errors.New("cuda: no usable driver")

// Result is a CUresult other than success. Match it with [errors.Is].
type Result int32

// The results that gpumem or its simulated device tells apart.
const (
	ErrInvalidValue             Result = 1
	ErrOutOfMemory              Result = 2
	ErrInvalidDevice            Result = 101
	ErrInvalidContext           Result = 201
	ErrInvalidHandle            Result = 400
	ErrIllegalState             Result = 401
	ErrNotFound                 Result = 500
	ErrNotReady                 Result = 600
	ErrIllegalAddress           Result = 700
	ErrPeerAccessAlreadyEnabled Result = 704
	ErrNotSupported             Result = 801
	ErrCaptureUnsupported       Result = 900
	ErrCaptureInvalidated       Result = 901
	ErrCaptureUnjoined          Result = 904
	ErrCaptureIsolation         Result = 905
	ErrCaptureImplicit          Result = 906
	ErrCapturedEvent            Result = 907
	ErrCaptureWrongThread       Result = 908
	ErrUnknown                  Result = 999
)

const success Result = 0

// asError returns nil for success.
func (r Result) asError() error {
	if r == success {
		return nil
	}
	return r
}

// Error gives the number and, for common results, cuda.h's name and the meaning.
func (r Result) Error() string {
	known, ok := results[r]
	if !ok {
		return fmt.Sprintf("CUDA error %d", int32(r))
	}
	return fmt.Sprintf("CUDA_ERROR_%s (%d): %s", known.name, int32(r), known.meaning)
}

// IsOutOfMemory reports whether err, from MemCreate, MemMap or MemSetAccess, means
// that there is no room. WSL2 says "not ready" when it cannot make memory resident.
func IsOutOfMemory(err error) bool {
	return errors.Is(err, ErrOutOfMemory) || errors.Is(err, ErrNotReady)
}

// Sticky reports whether r leaves the context unusable until the process ends.
func (r Result) Sticky() bool { return results[r].sticky }

// results describes the common results and all of the sticky ones.
var results = map[Result]struct {
	name, meaning string
	sticky        bool
}{
	ErrInvalidValue:             {"INVALID_VALUE", "an argument is out of range", false},
	ErrOutOfMemory:              {"OUT_OF_MEMORY", "not enough memory", false},
	3:                           {"NOT_INITIALIZED", "the driver is not initialized", false},
	4:                           {"DEINITIALIZED", "the driver is shutting down", false},
	34:                          {"STUB_LIBRARY", "the toolkit's stub was loaded in place of the driver", false},
	46:                          {"DEVICE_UNAVAILABLE", "the GPU is busy or its compute mode forbids this", false},
	100:                         {"NO_DEVICE", "no GPU is visible", false},
	ErrInvalidDevice:            {"INVALID_DEVICE", "no such GPU", false},
	200:                         {"INVALID_IMAGE", "not a valid module", false},
	ErrInvalidContext:           {"INVALID_CONTEXT", "no valid context is current on this thread", false},
	205:                         {"MAP_FAILED", "the memory could not be mapped", false},
	209:                         {"NO_BINARY_FOR_GPU", "the module has no code for this GPU", false},
	214:                         {"ECC_UNCORRECTABLE", "the GPU's memory has an uncorrectable error", false},
	217:                         {"PEER_ACCESS_UNSUPPORTED", "these GPUs cannot reach each other", false},
	218:                         {"INVALID_PTX", "the PTX did not compile", false},
	221:                         {"JIT_COMPILER_NOT_FOUND", "the PTX compiler library is missing", false},
	222:                         {"UNSUPPORTED_PTX_VERSION", "the PTX is too new for this driver", false},
	226:                         {"CONTAINED", "the GPU contained a hardware or NVLink fault", true},
	304:                         {"OPERATING_SYSTEM", "a system call failed", false},
	ErrInvalidHandle:            {"INVALID_HANDLE", "the handle is not valid", false},
	ErrIllegalState:             {"ILLEGAL_STATE", "the object's state forbids this call", false},
	402:                         {"LOSSY_QUERY", "the answer would leave information out", false},
	ErrNotFound:                 {"NOT_FOUND", "no such name", false},
	ErrNotReady:                 {"NOT_READY", "the work has not finished", false},
	ErrIllegalAddress:           {"ILLEGAL_ADDRESS", "a kernel used an invalid address", true},
	701:                         {"LAUNCH_OUT_OF_RESOURCES", "the launch has too many threads or arguments", false},
	702:                         {"LAUNCH_TIMEOUT", "a kernel ran for too long", true},
	ErrPeerAccessAlreadyEnabled: {"PEER_ACCESS_ALREADY_ENABLED", "peer access is already on", false},
	709:                         {"CONTEXT_IS_DESTROYED", "the current context is gone", false},
	710:                         {"ASSERT", "a kernel's assertion failed", true},
	712:                         {"HOST_MEMORY_ALREADY_REGISTERED", "the host memory is already pinned", false},
	713:                         {"HOST_MEMORY_NOT_REGISTERED", "the host memory is not registered", false},
	714:                         {"HARDWARE_STACK_ERROR", "a kernel overran or corrupted its stack", true},
	715:                         {"ILLEGAL_INSTRUCTION", "a kernel ran an illegal instruction", true},
	716:                         {"MISALIGNED_ADDRESS", "a kernel used a misaligned address", true},
	717:                         {"INVALID_ADDRESS_SPACE", "a kernel used an address in the wrong space", true},
	718:                         {"INVALID_PC", "a kernel's program counter wrapped", true},
	719:                         {"LAUNCH_FAILED", "a kernel raised an exception", true},
	721:                         {"TENSOR_MEMORY_LEAK", "a kernel ended without freeing its tensor memory", true},
	800:                         {"NOT_PERMITTED", "the call is not permitted", false},
	ErrNotSupported:             {"NOT_SUPPORTED", "this driver or GPU cannot do that", false},
	802:                         {"SYSTEM_NOT_READY", "a driver service is not running", false},
	803:                         {"SYSTEM_DRIVER_MISMATCH", "the library and the kernel driver differ in version", false},
	804:                         {"COMPAT_NOT_SUPPORTED_ON_DEVICE", "this GPU cannot use a forward-compatible driver", false},
	810:                         {"MPS_CLIENT_TERMINATED", "the MPS server ended this client", true},
	ErrCaptureUnsupported:       {"STREAM_CAPTURE_UNSUPPORTED", "not allowed during a capture", false},
	ErrCaptureInvalidated:       {"STREAM_CAPTURE_INVALIDATED", "an earlier error broke the capture", false},
	902:                         {"STREAM_CAPTURE_MERGE", "that would merge two captures", false},
	903:                         {"STREAM_CAPTURE_UNMATCHED", "the capture began on another stream", false},
	ErrCaptureUnjoined:          {"STREAM_CAPTURE_UNJOINED", "a forked stream was not joined", false},
	ErrCaptureIsolation:         {"STREAM_CAPTURE_ISOLATION", "a dependency would cross the capture's edge", false},
	ErrCaptureImplicit:          {"STREAM_CAPTURE_IMPLICIT", "the legacy stream would depend on a capture", false},
	ErrCapturedEvent:            {"CAPTURED_EVENT", "the event was last recorded in a capture", false},
	ErrCaptureWrongThread:       {"STREAM_CAPTURE_WRONG_THREAD", "the capture began on another thread", false},
	911:                         {"EXTERNAL_DEVICE", "a device outside CUDA failed", true},
	ErrUnknown:                  {"UNKNOWN", "the driver failed internally", false},
}
