//go:build linux && cgo

// Command simulator is a library for the tests of PyTorch's backend. It is both libgpumem and
// a stand-in for CUDA's runtime, over one simulated machine.
//
// The functions named cuda… are called through CUDA's own headers, and take handles and device
// addresses as integers. Trailing arguments that are of no use here are left out. The runtime
// has the same numbers for errors as the driver.
package main

/*
#include <stddef.h>
#include <stdint.h>

static inline void call(uintptr_t function, uintptr_t argument) { ((void (*)(uintptr_t))function)(argument); }
*/
import "C"

import (
	"errors"
	"sync"
	_ "unsafe" // for linkname

	"golang.org/x/sys/unix"

	_ "github.com/gpumem/gpumem/capi"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

// Work runs as late as it can, so memory that is reused too early shows as a race.
var driver = sim.New(sim.Config{Devices: 2, Memory: 1 << 30, Lazy: true, ReportDestroyedStreams: true})

// gpumem opens the simulator in the way that it opens a real driver, so the product needs no hook.
//
//go:linkname load github.com/gpumem/gpumem/cuda.loadOnce
var load func() (cuda.Driver, error)

func init() { load = func() (cuda.Driver, error) { return driver, nil } }

func main() {}

// A thread is what the runtime keeps for each of C's threads.
type thread struct {
	device    cuda.Device
	lastError C.int
}

var (
	threads  sync.Map // of *thread, by the kernel's id
	contexts = [...]func() (cuda.Context, error){primary(0), primary(1)}
)

func primary(device cuda.Device) func() (cuda.Context, error) {
	return sync.OnceValues(func() (cuda.Context, error) { return driver.DevicePrimaryCtxRetain(device) })
}

func caller() *thread {
	t, _ := threads.LoadOrStore(unix.Gettid(), new(thread))
	return t.(*thread)
}

// do makes a call in the context of the thread's device, which it makes if need be.
func do(call func() error) C.int {
	t := caller()
	context, err := contexts[t.device]()
	if err == nil {
		err = driver.CtxSetCurrent(context)
	}
	if err == nil {
		err = call()
	}
	if err == nil {
		return 0
	}
	result := cuda.ErrUnknown
	errors.As(err, &result)
	t.lastError = C.int(result)
	return t.lastError
}

// create is do for a call that returns a handle.
func create[Handle ~uintptr | ~uint64](out *C.uintptr_t, call func() (Handle, error)) C.int {
	return do(func() error {
		handle, err := call()
		*out = C.uintptr_t(handle)
		return err
	})
}

//export cudaPeekAtLastError
func cudaPeekAtLastError() C.int { return caller().lastError }

//export cudaGetLastError
func cudaGetLastError() (last C.int) {
	t := caller()
	last, t.lastError = t.lastError, 0
	return last
}

//export cudaGetDevice
func cudaGetDevice(device *C.int) C.int {
	*device = C.int(caller().device)
	return 0
}

//export cudaSetDevice
func cudaSetDevice(device C.int) C.int {
	caller().device = cuda.Device(device)
	return do(func() error { return nil })
}

//export cudaDeviceSynchronize
func cudaDeviceSynchronize() C.int { return do(driver.CtxSynchronize) }

//export cudaMemGetInfo
func cudaMemGetInfo(free, total *C.size_t) C.int {
	return do(func() error {
		f, t, err := driver.MemGetInfo()
		*free, *total = C.size_t(f), C.size_t(t)
		return err
	})
}

//export cudaMalloc
func cudaMalloc(p *C.uintptr_t, size C.size_t) C.int {
	return create(p, func() (cuda.DevicePtr, error) { return driver.MemAlloc(int64(size)) })
}

//export cudaFree
func cudaFree(p C.uintptr_t) C.int {
	return do(func() error { return driver.MemFree(cuda.DevicePtr(p)) })
}

//export cudaMemcpyAsync
func cudaMemcpyAsync(to, from C.uintptr_t, size C.size_t, _ C.int, s C.uintptr_t) C.int {
	return do(func() error {
		return driver.MemcpyAsync(cuda.DevicePtr(to), cuda.DevicePtr(from), int64(size), cuda.Stream(s))
	})
}

//export cudaMemcpyPeerAsync
func cudaMemcpyPeerAsync(to C.uintptr_t, toDevice C.int, from C.uintptr_t, fromDevice C.int, size C.size_t, s C.uintptr_t) C.int {
	return do(func() error {
		toContext, toErr := contexts[toDevice]()
		fromContext, fromErr := contexts[fromDevice]()
		if err := errors.Join(toErr, fromErr); err != nil {
			return err
		}
		return driver.MemcpyPeerAsync(cuda.DevicePtr(to), toContext, cuda.DevicePtr(from), fromContext, int64(size), cuda.Stream(s))
	})
}

//export cudaStreamCreateWithFlags
func cudaStreamCreateWithFlags(s *C.uintptr_t, flags C.uint) C.int {
	return create(s, func() (cuda.Stream, error) { return driver.StreamCreateWithPriority(cuda.StreamFlags(flags), 0) })
}

//export cudaStreamDestroy
func cudaStreamDestroy(s C.uintptr_t) C.int {
	return do(func() error { return driver.StreamDestroy(cuda.Stream(s)) })
}

//export cudaStreamSynchronize
func cudaStreamSynchronize(s C.uintptr_t) C.int {
	return do(func() error { return driver.StreamSynchronize(cuda.Stream(s)) })
}

//export cudaThreadExchangeStreamCaptureMode
func cudaThreadExchangeStreamCaptureMode(mode *C.int) C.int {
	return do(func() error {
		before, err := driver.ThreadExchangeStreamCaptureMode(cuda.CaptureMode(*mode))
		*mode = C.int(before)
		return err
	})
}

//export cudaStreamBeginCapture
func cudaStreamBeginCapture(s C.uintptr_t, mode C.int) C.int {
	return do(func() error { return driver.StreamBeginCapture(cuda.Stream(s), cuda.CaptureMode(mode)) })
}

//export cudaStreamEndCapture
func cudaStreamEndCapture(s C.uintptr_t, graph *C.uintptr_t) C.int {
	return create(graph, func() (cuda.Graph, error) { return driver.StreamEndCapture(cuda.Stream(s)) })
}

//export cudaStreamGetCaptureInfo_v2
func cudaStreamGetCaptureInfo_v2(s C.uintptr_t, status *C.int, id *C.ulonglong, graph *C.uintptr_t) C.int {
	return do(func() error {
		info, err := driver.StreamGetCaptureInfo(cuda.Stream(s), nil)
		*status, *id, *graph = C.int(info.Status), C.ulonglong(info.ID), C.uintptr_t(info.Graph)
		return err
	})
}

//export cudaGraphInstantiateWithFlags
func cudaGraphInstantiateWithFlags(exec *C.uintptr_t, graph C.uintptr_t) C.int {
	return create(exec, func() (cuda.GraphExec, error) { return driver.GraphInstantiate(cuda.Graph(graph)) })
}

//export cudaGraphLaunch
func cudaGraphLaunch(exec, s C.uintptr_t) C.int {
	return do(func() error { return driver.GraphLaunch(cuda.GraphExec(exec), cuda.Stream(s)) })
}

//export cudaGraphDestroy
func cudaGraphDestroy(graph C.uintptr_t) C.int {
	return do(func() error { return driver.GraphDestroy(cuda.Graph(graph)) })
}

//export cudaGraphExecDestroy
func cudaGraphExecDestroy(exec C.uintptr_t) C.int {
	return do(func() error { return driver.GraphExecDestroy(cuda.GraphExec(exec)) })
}

//export cudaUserObjectCreate
func cudaUserObjectCreate(object *C.uintptr_t, argument, destroy C.uintptr_t) C.int {
	return create(object, func() (cuda.UserObject, error) { return driver.UserObjectCreate(func() { C.call(destroy, argument) }) })
}

//export cudaGraphRetainUserObject
func cudaGraphRetainUserObject(graph, object C.uintptr_t) C.int {
	return do(func() error { return driver.GraphRetainUserObject(cuda.Graph(graph), cuda.UserObject(object)) })
}

// simKernel queues a kernel that reads or writes a range.
//
//export simKernel
func simKernel(s, p C.uintptr_t, size C.size_t, writes C.int) C.int {
	access := sim.Read
	if writes != 0 {
		access = sim.Write
	}
	return do(func() error { return driver.Enqueue(cuda.Stream(s), access(cuda.DevicePtr(p), int64(size))) })
}

// simWait makes a stream wait for the work that another has so far.
//
//export simWait
func simWait(s, other C.uintptr_t) C.int {
	return do(func() error {
		event, err := driver.EventCreate(0)
		if err != nil {
			return err
		}
		return errors.Join(driver.EventRecord(event, cuda.Stream(other)), driver.StreamWaitEvent(cuda.Stream(s), event), driver.EventDestroy(event))
	})
}

// simIdle reports whether a stream's work has run. It runs only when the host waits for it.
//
//export simIdle
func simIdle(s C.uintptr_t) (idle bool) {
	do(func() (err error) {
		idle, err = driver.StreamQuery(cuda.Stream(s))
		return err
	})
	return idle
}

// simMistakes runs all work, and takes the reports of races and bad accesses. It returns NULL if there are none.
//
//export simMistakes
func simMistakes() *C.char {
	driver.Finish()
	defer driver.ClearErr()
	if err := driver.Err(); err != nil {
		return C.CString(err.Error())
	}
	return nil
}

//export simCalls
func simCalls(method *C.char) C.int { return C.int(driver.Calls(C.GoString(method))) }

//export simFailNext
func simFailNext(method *C.char) { driver.Fail(sim.Failure{Method: C.GoString(method)}) }

//export simPhysicalBytes
func simPhysicalBytes() C.int64_t { return C.int64_t(driver.Usage().PhysicalBytes) }

//export simThreadHasContext
func simThreadHasContext() bool {
	context, err := driver.CtxGetCurrent()
	return err == nil && context != 0
}
