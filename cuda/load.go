package cuda

import (
	"fmt"
	"reflect"
	"sync"
)

// Load loads and initializes the installed CUDA driver, once for the process.
// Drivers from [OldestVersion] on are supported, and a call that the driver lacks returns
// [ErrNotSupported]. If there is no driver or no GPU, the error wraps
// [ErrNoDriver].
func Load() (Driver, error) { return loadOnce() }

var loadOnce = sync.OnceValues(func() (Driver, error) { return load(libraryName) })

// driver is the real [Driver].
type driver struct{ cu symbols }

// symbol is the address of a C function, or 0 if the library lacks it.
type symbol uintptr

// symbols are the driver's entry points. Each is exported as "cu", the field's
// name and its abi tag. The tag matters: where cuda.h renames a function, the
// bare name still exists and takes other arguments.
type symbols struct {
	Init, DriverGetVersion                          symbol
	DeviceGetCount, DeviceGetName                   symbol
	DeviceGetAttribute, DeviceCanAccessPeer         symbol
	DeviceGetUuid, DeviceTotalMem                   symbol `abi:"_v2"` //nolint:revive // spelled as in cuda.h
	DevicePrimaryCtxRetain                          symbol
	DevicePrimaryCtxRelease                         symbol `abi:"_v2"`
	CtxGetCurrent, CtxSetCurrent, CtxGetDevice      symbol
	CtxEnablePeerAccess, CtxGetStreamPriorityRange  symbol
	CtxSynchronize, ThreadExchangeStreamCaptureMode symbol
	CtxRecordEvent, CtxWaitEvent                    symbol

	MemGetInfo, MemAlloc, MemFree      symbol `abi:"_v2"`
	IpcGetMemHandle, IpcCloseMemHandle symbol
	IpcOpenMemHandle                   symbol `abi:"_v2"`
	MemGetAllocationGranularity        symbol
	MemAddressReserve, MemAddressFree  symbol
	MemCreate, MemRelease              symbol
	MemMap, MemSetAccess, MemUnmap     symbol
	MemHostAlloc, MemFreeHost          symbol
	MemHostRegister                    symbol `abi:"_v2"`
	MemHostUnregister                  symbol

	MemGetAllocationPropertiesFromHandle                     symbol
	MemExportToShareableHandle, MemImportFromShareableHandle symbol
	MemAllocManaged, MemRangeGetAttribute                    symbol
	MemPrefetchAsync, MemAdvise                              symbol `abi:"_v2"`

	StreamCreateWithPriority                               symbol
	StreamDestroy, EventDestroy                            symbol `abi:"_v2"`
	StreamGetId                                            symbol //nolint:revive // spelled as in cuda.h
	StreamGetCtx, StreamGetPriority                        symbol
	StreamQuery, StreamSynchronize, StreamWaitEvent        symbol
	EventCreate, EventRecord, EventQuery, EventSynchronize symbol
	StreamWriteValue32, StreamWaitValue32                  symbol `abi:"_v2"`

	StreamBeginCapture                                 symbol `abi:"_v2"`
	StreamEndCapture, StreamIsCapturing                symbol
	StreamGetCaptureInfo                               symbol `abi:"_v3"`
	GraphDestroy, GraphInstantiateWithFlags            symbol
	GraphExecDestroy, GraphLaunch                      symbol
	GraphGetNodes, GraphNodeGetType                    symbol
	GraphNodeGetDependencies, GraphKernelNodeGetParams symbol `abi:"_v2"`
	GraphMemcpyNodeGetParams, GraphMemsetNodeGetParams symbol
	GraphChildGraphNodeGetGraph                        symbol
	FuncGetParamInfo, KernelGetParamInfo               symbol
	FuncGetName, KernelGetName                         symbol
	GraphKernelNodeGetAttribute                        symbol
	GraphBatchMemOpNodeGetParams                       symbol
	UserObjectCreate, UserObjectRelease                symbol
	GraphRetainUserObject                              symbol

	MemcpyAsync, MemcpyPeerAsync                    symbol
	MemcpyHtoDAsync, MemcpyDtoHAsync                symbol `abi:"_v2"`
	MemcpyBatchAsync, MemcpyBatchAsync_v2           symbol //nolint:revive // 12.8's and 13.0's, spelled as in cuda.h
	MemsetD8Async, MemsetD16Async, MemsetD32Async   symbol
	ModuleLoadData, ModuleUnload, ModuleGetFunction symbol
	LaunchKernel                                    symbol
}

func load(library string) (Driver, error) {
	lookUp, err := openLibrary(library)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoDriver, err)
	}
	d := new(driver)
	for field, value := range reflect.ValueOf(&d.cu).Elem().Fields() {
		if fn, err := lookUp("cu" + field.Name + field.Tag.Get("abi")); err == nil {
			value.SetUint(uint64(fn))
		}
	}
	if err := call(d.cu.Init, 0); err != nil {
		return nil, fmt.Errorf("%w: cuInit: %w", ErrNoDriver, err)
	}
	return d, nil
}
