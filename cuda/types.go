package cuda

// Handles and addresses, as the driver returns them.
type (
	// Device is a GPU's ordinal.
	Device int32
	// DevicePtr is an address in the unified address space.
	DevicePtr uint64
	// Context is a CUcontext.
	Context uintptr
	// Stream is a CUstream.
	Stream uintptr
	// Event is a CUevent.
	Event uintptr
	// MemHandle names physical memory made by MemCreate.
	MemHandle uint64
	// Graph is a CUgraph.
	Graph uintptr
	// GraphExec is a CUgraphExec.
	GraphExec uintptr
	// GraphNode is a CUgraphNode.
	GraphNode uintptr
	// UserObject is a CUuserObject.
	UserObject uintptr
	// Module is a CUmodule.
	Module uintptr
	// Function is a CUfunction.
	Function uintptr
	// UUID identifies a GPU across APIs.
	UUID [16]byte
	// IPCHandle lets another process open a plain allocation.
	IPCHandle [64]byte
)

// Add returns the address n bytes after p.
func (p DevicePtr) Add(n int64) DevicePtr { return p + DevicePtr(n) }

// The default streams. The zero Stream also means StreamLegacy.
const (
	StreamLegacy    Stream = 1
	StreamPerThread Stream = 2
)

// StreamFlags is a CUstream_flags.
type StreamFlags uint32

// StreamNonBlocking makes a stream that does not synchronize with StreamLegacy.
const StreamNonBlocking StreamFlags = 1

// EventFlags is a CUevent_flags.
type EventFlags uint32

const (
	// EventBlockingSync makes EventSynchronize sleep, where it would otherwise spin.
	EventBlockingSync EventFlags = 1
	// EventDisableTiming makes an event that is cheaper to record and query.
	EventDisableTiming EventFlags = 2
)

// MemOptions are the properties that memory can be given only when it is created.
// Asking for one that the device lacks fails: see [SupportedMemOptions].
type MemOptions struct {
	// RDMA lets network cards read and write it directly.
	RDMA bool
	// Exportable lets other processes map it, through a file descriptor.
	Exportable bool
	// OnHost puts it in the host's memory, on the NUMA node HostNode: see [HostMemOptions].
	OnHost   bool
	HostNode int
}

// Attribute is a CUdevice_attribute.
type Attribute int32

// The device attributes that gpumem reads.
const (
	AttrMultiprocessorCount               Attribute = 16
	AttrIntegrated                        Attribute = 18
	AttrComputeCapabilityMajor            Attribute = 75
	AttrComputeCapabilityMinor            Attribute = 76
	AttrManagedMemory                     Attribute = 83
	AttrConcurrentManagedAccess           Attribute = 89
	AttrCanUseHostPointerForRegisteredMem Attribute = 91
	AttrVirtualMemoryManagementSupported  Attribute = 102
	AttrFileDescriptorSupported           Attribute = 103
	AttrVirtualMemoryRDMASupported        Attribute = 110
	AttrHostNode                          Attribute = 134
	AttrHostVirtualMemorySupported        Attribute = 141
)

// What stands for a device in the calls of [ManagedMemory].
const (
	DeviceCPU     Device = -1
	DeviceInvalid Device = -2
)

// Advice is a CUmem_advise.
type Advice int32

// The advice that can be given about managed memory.
const (
	AdviseReadMostly Advice = iota + 1
	AdviseUnsetReadMostly
	AdvisePreferredLocation
	AdviseUnsetPreferredLocation
	AdviseAccessedBy
	AdviseUnsetAccessedBy
)

// RangeAttribute is a CUmem_range_attribute.
type RangeAttribute int32

// What can be asked about managed memory. The first is 0 or 1. The others are a
// device, or [DeviceInvalid] if no one device holds for the whole range.
const (
	RangeReadMostly RangeAttribute = iota + 1
	RangePreferredLocation
	RangeAccessedBy
	RangeLastPrefetchLocation
)

// CaptureMode says which calls a capture forbids, and to which threads.
type CaptureMode int32

// The values of CUstreamCaptureMode.
const (
	CaptureGlobal CaptureMode = iota
	CaptureThreadLocal
	CaptureRelaxed
)

// CaptureStatus says whether a stream is part of a capture.
type CaptureStatus int32

// The values of CUstreamCaptureStatus.
const (
	CaptureNone CaptureStatus = iota
	CaptureActive
	CaptureInvalidated
)

// CaptureInfo describes a stream's part in a capture. Only Status is set
// unless it is CaptureActive.
type CaptureInfo struct {
	Status CaptureStatus
	// ID is unique over the life of the process.
	ID    uint64
	Graph Graph
	// Dependencies are the nodes that the stream's next node will follow.
	Dependencies []GraphNode
	// EdgeData says how it will follow each of them. It is nil if all are [EdgeFull].
	EdgeData []EdgeData
}

// Edges returns the dependencies together with their data.
func (c CaptureInfo) Edges() []Edge {
	edges := make([]Edge, len(c.Dependencies))
	for i, n := range c.Dependencies {
		edges[i].From = n
	}
	for i, data := range c.EdgeData {
		edges[i].Data = data
	}
	return edges
}

// Edge is a node's dependency on an earlier one.
type Edge struct {
	From GraphNode
	Data EdgeData
}

// EdgeData is a CUgraphEdgeData, read as a little-endian word.
type EdgeData uint64

// The edges that a capture makes. All but the first are weak: the earlier node
// has begun, and may still be running.
const (
	EdgeFull             EdgeData = 0
	EdgeLaunchCompletion EdgeData = portLaunchOrder
	EdgeProgrammatic     EdgeData = portProgrammatic | dependencyProgrammatic<<(8*edgeTypeOffset)
	// EdgeProgrammaticStart comes from a programmatic event that the start of the
	// kernel's blocks triggers.
	EdgeProgrammaticStart EdgeData = portLaunchOrder | dependencyProgrammatic<<(8*edgeTypeOffset)
)

// Full reports whether the earlier node finishes before the later one begins.
func (e Edge) Full() bool { return e.Data == EdgeFull }

// NodeType is a CUgraphNodeType.
type NodeType int32

// The node types of CUDA 12.9. A later driver may have more.
const (
	NodeKernel NodeType = iota
	NodeMemcpy
	NodeMemset
	NodeHost
	NodeGraph
	NodeEmpty
	NodeEventWait
	NodeEventRecord
	NodeSemaphoreSignal
	NodeSemaphoreWait
	NodeMemAlloc
	NodeMemFree
	NodeBatchMemOp
	NodeConditional
)

// InstantiateFlags is a CUgraphInstantiate_flags.
type InstantiateFlags uint64

const (
	// InstantiateAutoFree frees, before each launch, what the graph's allocation
	// nodes left allocated at the last. Without it such a graph launches only once.
	InstantiateAutoFree InstantiateFlags = 1
	// InstantiateNodePriority runs each kernel at the priority of the stream that
	// it was captured on, and not of the one that the graph is launched on.
	InstantiateNodePriority InstantiateFlags = 8
)

// SourceOrder is a CUmemcpySrcAccessOrder.
type SourceOrder int32

// When a batched copy may read its source.
const (
	SourceInStreamOrder SourceOrder = iota + 1
	SourceDuringCall
	SourceAnyTime
)

// CopyAttributes has the layout of CUmemcpyAttributes.
type CopyAttributes struct {
	SourceOrder SourceOrder
	_           [4]int32 // two location hints, which apply to managed memory only
	Flags       uint32
}

// LaunchShape is a kernel's grid. A zero dimension means 1.
type LaunchShape struct {
	Grid, Block [3]uint32
	SharedBytes uint32
}
