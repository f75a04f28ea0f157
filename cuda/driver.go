// Package cuda describes the part of the CUDA driver API that gpumem uses, and
// loads the real driver without cgo. Package sim implements the same interface
// with no GPU.
//
// Each method of [Driver] is one driver call, named after its function in cuda.h.
// As in C, most calls need a context that is current on the calling OS thread:
// make them between [Enter] and [Thread.Leave].
package cuda

import (
	"context"
	"time"
	"unsafe"
)

// Driver is the CUDA driver. Its methods are safe for concurrent use, and the
// errors that they return are of type [Result].
type Driver interface {
	Devices
	Contexts
	Memory
	VirtualMemory
	HostMemory
	ManagedMemory
	Streams
	Events
	Graphs
	UserObjects
	Copies
	Kernels
}

// Devices describes the driver and its GPUs. These calls need no context.
type Devices interface {
	// DriverGetVersion returns 1000*major + 10*minor.
	DriverGetVersion() (int, error)
	DeviceGetCount() (int, error)
	DeviceGetName(dev Device) (string, error)
	DeviceGetUUID(dev Device) (UUID, error)
	DeviceTotalMem(dev Device) (int64, error)
	DeviceGetAttribute(attr Attribute, dev Device) (int, error)
	DeviceCanAccessPeer(dev, peer Device) (bool, error)
	// HostMemAvailable is no CUDA call. It gives the bytes that the operating
	// system can hand out, page cache included, or ErrNotSupported.
	HostMemAvailable() (int64, error)
}

// Contexts manages contexts and the state of the calling OS thread.
type Contexts interface {
	DevicePrimaryCtxRetain(dev Device) (Context, error)
	DevicePrimaryCtxRelease(dev Device) error
	CtxGetCurrent() (Context, error)
	CtxSetCurrent(ctx Context) error
	CtxGetDevice() (Device, error)
	CtxEnablePeerAccess(peer Context) error
	// CtxGetStreamPriorityRange returns the least and the most urgent
	// priority. Lower numbers are more urgent.
	CtxGetStreamPriorityRange() (least, greatest int, err error)
	// CtxSynchronize breaks every open capture of the context.
	CtxSynchronize() error
	// CtxRecordEvent records an event of ctx after the work queued so far on all of its
	// streams. CtxWaitEvent makes all later work of ctx wait for an event of any context.
	// Both need [ContextEventsVersion], and both break every open capture of ctx.
	CtxRecordEvent(ctx Context, e Event) error
	CtxWaitEvent(ctx Context, e Event) error
	// ThreadExchangeStreamCaptureMode returns the mode that it replaced.
	ThreadExchangeStreamCaptureMode(mode CaptureMode) (CaptureMode, error)
}

// Memory manages plain device allocations.
type Memory interface {
	// MemGetInfo gives too little as free on an integrated GPU: see [FreeMemory].
	MemGetInfo() (free, total int64, err error)
	MemAlloc(size int64) (DevicePtr, error)
	// MemFree waits for the work of every stream.
	MemFree(p DevicePtr) error
	IpcGetMemHandle(p DevicePtr) (IPCHandle, error)
	// IpcOpenMemHandle enables peer access as needed.
	IpcOpenMemHandle(h IPCHandle) (DevicePtr, error)
	IpcCloseMemHandle(p DevicePtr) error
}

// VirtualMemory manages addresses and physical pages separately.
type VirtualMemory interface {
	// MemGetAllocationGranularity returns the minimum granularity.
	MemGetAllocationGranularity(dev Device) (int64, error)
	MemAddressReserve(size, alignment int64) (DevicePtr, error)
	MemAddressFree(p DevicePtr, size int64) error
	// MemCreate makes device memory that cannot be exported.
	MemCreate(size int64, dev Device) (MemHandle, error)
	MemCreateWithOptions(size int64, dev Device, options MemOptions) (MemHandle, error)
	MemGetAllocationPropertiesFromHandle(h MemHandle) (MemOptions, error)
	// MemExportToShareableHandle returns a POSIX file descriptor for exportable
	// memory. The caller closes it, and until then it keeps the memory.
	MemExportToShareableHandle(h MemHandle) (fd int, err error)
	// MemImportFromShareableHandle returns a handle to release. It leaves fd open.
	MemImportFromShareableHandle(fd int) (MemHandle, error)
	MemRelease(h MemHandle) error
	// MemMap maps the whole of h.
	MemMap(p DevicePtr, size int64, h MemHandle) error
	// MemSetAccess lets devs read and write a run of whole mappings.
	MemSetAccess(p DevicePtr, size int64, devs []Device) error
	// MemUnmap unmaps a run of whole mappings without waiting for their users.
	MemUnmap(p DevicePtr, size int64) error
}

// HostMemory manages pinned host memory, which is always portable and mapped
// for the device.
type HostMemory interface {
	MemHostAlloc(size int64) (unsafe.Pointer, error)
	// MemFreeHost waits for the work of every stream.
	MemFreeHost(p unsafe.Pointer) error
	MemHostRegister(p unsafe.Pointer, size int64) error
	// MemHostRegisterReadOnly pins memory that devices will only read, as a read-only
	// mapping needs. A device that cannot do that fails with [ErrNotSupported].
	MemHostRegisterReadOnly(p unsafe.Pointer, size int64) error
	// MemHostUnregister waits for the work of every stream.
	MemHostUnregister(p unsafe.Pointer) error
}

// ManagedMemory manages memory that the host and every device can use, and that
// moves to whoever does. Where a call takes a device, [DeviceCPU] is the host.
type ManagedMemory interface {
	// MemAllocManaged needs [AttrManagedMemory]. Free the memory with MemFree.
	MemAllocManaged(size int64) (DevicePtr, error)
	// MemPrefetchAsync needs [AttrConcurrentManagedAccess].
	MemPrefetchAsync(p DevicePtr, size int64, dev Device, s Stream) error
	MemAdvise(p DevicePtr, size int64, advice Advice, dev Device) error
	// MemRangeGetAttribute gives one of the devices if several have [RangeAccessedBy].
	MemRangeGetAttribute(attr RangeAttribute, p DevicePtr, size int64) (int, error)
}

// Streams manages streams.
type Streams interface {
	StreamCreateWithPriority(flags StreamFlags, priority int) (Stream, error)
	StreamDestroy(s Stream) error
	StreamGetCtx(s Stream) (Context, error)
	StreamGetPriority(s Stream) (int, error)
	// StreamGetID returns a number that no other stream of the process ever has,
	// whereas a destroyed stream's handle may be given to a new one.
	StreamGetID(s Stream) (uint64, error)
	// StreamQuery reports unfinished work as false, not as an error.
	StreamQuery(s Stream) (done bool, err error)
	StreamSynchronize(s Stream) error
	StreamWaitEvent(s Stream, e Event) error
	// StreamWriteValue32 stores value at p, in stream order. Neither it nor the wait takes managed memory.
	StreamWriteValue32(s Stream, p DevicePtr, value uint32) error
	// StreamWaitValue32 holds s back until int32(*p - value) >= 0. To stay clear
	// of deadlock, order s after the writer with an event too.
	StreamWaitValue32(s Stream, p DevicePtr, value uint32) error
}

// Events manages events.
type Events interface {
	EventCreate(flags EventFlags) (Event, error)
	EventDestroy(e Event) error
	EventRecord(e Event, s Stream) error
	// EventQuery reports unfinished work as false, not as an error.
	EventQuery(e Event) (done bool, err error)
	EventSynchronize(e Event) error
	// Pause is not a CUDA call, and needs no context. It waits between two queries of an event, given how long the
	// caller has waited so far. It returns when the event is done or ctx ends, or shortly after, and may return
	// sooner.
	//
	// Unlike EventSynchronize, a loop of EventQuery and Pause can be cancelled, and does not keep a core busy for
	// long. Events with [EventBlockingSync] would spare the core too, but the host can queue only a few of them
	// ahead of the device before it blocks.
	Pause(ctx context.Context, e Event, waited time.Duration) error
}

// Graphs captures, reads and launches graphs. Methods that take dst append to
// it and return the result. A graph can be read while its capture is open, but
// the driver does not lock graphs: no other thread may add to it meanwhile.
type Graphs interface {
	StreamBeginCapture(s Stream, mode CaptureMode) error
	StreamEndCapture(s Stream) (Graph, error)
	StreamIsCapturing(s Stream) (CaptureStatus, error)
	StreamGetCaptureInfo(s Stream, dst []GraphNode) (CaptureInfo, error)
	GraphDestroy(g Graph) error
	GraphInstantiate(g Graph) (GraphExec, error)
	GraphInstantiateWithFlags(g Graph, flags InstantiateFlags) (GraphExec, error)
	GraphExecDestroy(x GraphExec) error
	GraphLaunch(x GraphExec, s Stream) error
	GraphGetNodes(g Graph, dst []GraphNode) ([]GraphNode, error)
	// GraphGetNodeCount is GraphGetNodes with no list to fill. It still takes
	// time in proportion to the graph, about half as much.
	GraphGetNodeCount(g Graph) (int, error)
	// GraphNodeGetDependencies lists the nodes that n follows, by any kind of edge.
	GraphNodeGetDependencies(n GraphNode, dst []GraphNode) ([]GraphNode, error)
	// GraphNodeGetEdges is GraphNodeGetDependencies with each edge's data.
	GraphNodeGetEdges(n GraphNode, dst []Edge) ([]Edge, error)
	GraphNodeGetType(n GraphNode) (NodeType, error)
	// GraphKernelNodeGetParams appends the kernel's arguments, laid out as the
	// kernel receives them, whichever way they were passed at launch.
	GraphKernelNodeGetParams(n GraphNode, dst []byte) ([]byte, error)
	// GraphKernelNodeGetName returns the name of the node's function, mangled if it is C++.
	GraphKernelNodeGetName(n GraphNode) (string, error)
	// GraphKernelNodeGetPriority returns the node's priority attribute.
	GraphKernelNodeGetPriority(n GraphNode) (int, error)
	// GraphBatchMemOpNodeGetParams appends the addresses that stream memory
	// operations wait on or write. An unknown operation gives ErrNotSupported.
	GraphBatchMemOpNodeGetParams(n GraphNode, dst []DevicePtr) ([]DevicePtr, error)
	// GraphMemcpyNodeGetParams returns a copy's two addresses, host or device.
	// A side that is a CUDA array is 0.
	GraphMemcpyNodeGetParams(n GraphNode) (dst, src DevicePtr, err error)
	GraphMemsetNodeGetParams(n GraphNode) (dst DevicePtr, err error)
	GraphChildGraphNodeGetGraph(n GraphNode) (Graph, error)
}

// UserObjects tell when a graph can run no more.
type UserObjects interface {
	// UserObjectCreate returns an object with one reference, the caller's. destroy
	// runs when the last is gone, on any thread and perhaps inside a driver call,
	// so it must not block, call the driver or take a lock held around such calls.
	UserObjectCreate(destroy func()) (UserObject, error)
	UserObjectRelease(o UserObject) error
	// GraphRetainUserObject moves the caller's reference to g, whose capture may
	// be open. It lasts until g and every copy and executable of it are destroyed,
	// and their launches have finished.
	GraphRetainUserObject(g Graph, o UserObject) error
}

// Copies moves and fills memory. With unified addressing, a pinned host
// address is a valid DevicePtr.
type Copies interface {
	MemcpyAsync(dst, src DevicePtr, size int64, s Stream) error
	// MemcpyPeerAsync copies between two contexts, with or without peer access.
	MemcpyPeerAsync(dst DevicePtr, dstCtx Context, src DevicePtr, srcCtx Context, size int64, s Stream) error
	// MemcpyHtoDAsync takes pageable memory, which it has read when it returns.
	// It waits for s, and refuses a capturing s without breaking the capture.
	MemcpyHtoDAsync(dst DevicePtr, src []byte, s Stream) error
	// MemcpyDtoHAsync takes pageable memory, which it has filled when it returns.
	// It waits for s, and refuses a capturing s without breaking the capture.
	MemcpyDtoHAsync(dst []byte, src DevicePtr, s Stream) error
	// MemcpyBatchAsync calls whichever form the driver has, and returns
	// ErrNotSupported before 12.8. attrs[k] applies from copy attrsIdxs[k] on.
	MemcpyBatchAsync(dsts, srcs []DevicePtr, sizes []int64, attrs []CopyAttributes, attrsIdxs []int64, s Stream) error
	MemsetD8Async(dst DevicePtr, value uint8, count int64, s Stream) error
	MemsetD16Async(dst DevicePtr, value uint16, count int64, s Stream) error
	MemsetD32Async(dst DevicePtr, value uint32, count int64, s Stream) error
}

// Kernels loads and launches kernels.
type Kernels interface {
	// ModuleLoadData takes PTX text or a cubin.
	ModuleLoadData(image []byte) (Module, error)
	ModuleUnload(m Module) error
	ModuleGetFunction(m Module, name string) (Function, error)
	// LaunchKernel takes one word for each parameter of up to eight bytes.
	LaunchKernel(f Function, shape LaunchShape, s Stream, args ...uint64) error
}
