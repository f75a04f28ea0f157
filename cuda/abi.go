package cuda

// The constants and structures of cuda.h that stay inside this package. C
// pointers are uintptr, which hides them from the garbage collector.

const (
	allocationPinned     = 1 // CU_MEM_ALLOCATION_TYPE_PINNED
	locationDevice       = 1 // CU_MEM_LOCATION_TYPE_DEVICE
	locationHost         = 2 // CU_MEM_LOCATION_TYPE_HOST
	locationHostNode     = 3 // CU_MEM_LOCATION_TYPE_HOST_NUMA
	handleFileDescriptor = 1 // CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
	attachGlobal         = 1 // CU_MEM_ATTACH_GLOBAL
	accessReadWrite      = 3 // CU_MEM_ACCESS_FLAGS_PROT_READWRITE
	granularityMinimum   = 0 // CU_MEM_ALLOC_GRANULARITY_MINIMUM
	ipcLazyPeerAccess    = 1 // CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
	hostPortableMapped   = 3 // PORTABLE | DEVICEMAP, of CU_MEMHOSTALLOC_ and CU_MEMHOSTREGISTER_ alike
	hostRegisterReadOnly = 8
)

// The parts of a CUgraphEdgeData, whose first byte is the earlier node's port.
const (
	portProgrammatic       = 1 // CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
	portLaunchOrder        = 2 // CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER
	dependencyProgrammatic = 1 // CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
	edgeTypeOffset         = 2
)

const (
	attributePriority  = 8 // CU_KERNEL_NODE_ATTRIBUTE_PRIORITY
	noDestructorSync   = 1 // CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
	moveUserObject     = 1 // CU_GRAPH_USER_OBJECT_MOVE
	waitGreaterOrEqual = 0 // CU_STREAM_WAIT_VALUE_GEQ
)

// The values of CUstreamBatchMemOpType.
const (
	memOpWait32 = iota + 1
	memOpWrite32
	memOpFlush
	memOpWait64
	memOpWrite64
	memOpBarrier
)

// The values of CUmemorytype.
const (
	memoryHost = iota + 1
	memoryDevice
	memoryArray
	memoryUnified
)

// The keys in a launch's "extra" list: CU_LAUNCH_PARAM_*.
const (
	extraEnd = iota
	extraBufferPointer
	extraBufferSize
)

// memLocation is a CUmemLocation.
type memLocation struct {
	kind int32
	id   Device
}

// allocationProp is a CUmemAllocationProp.
type allocationProp struct {
	kind        int32
	handleTypes int32
	location    memLocation
	_           uintptr // win32HandleMetaData
	_           uint8   // compressionType
	rdma        bool
	_           [6]byte // usage, reserved
}

// accessDesc is a CUmemAccessDesc.
type accessDesc struct {
	location memLocation
	flags    int32
}

// kernelNodeParams is a CUDA_KERNEL_NODE_PARAMS_v2.
type kernelNodeParams struct {
	function     uintptr
	_            LaunchShape
	kernelParams uintptr
	extra        uintptr
	kernel       uintptr
	_            Context
}

// copySide is the source or the destination half of a CUDA_MEMCPY3D.
type copySide struct {
	xBytes, y, z  uint64
	_             uint64 // LOD
	memoryType    int32
	host, device  DevicePtr
	_             [2]uintptr // array, reserved
	pitch, height uint64
}

// memcpyNodeParams is a CUDA_MEMCPY3D.
type memcpyNodeParams struct {
	src, dst copySide
	_        [3]uint64 // width, height, depth
}

// memsetNodeParams is a CUDA_MEMSET_NODE_PARAMS.
type memsetNodeParams struct {
	dst DevicePtr
	_   [4]uint64 // pitch, value and elementSize, width, height
}

// kernelNodeAttribute is a CUkernelNodeAttrValue, read as a priority.
type kernelNodeAttribute struct {
	priority int32
	_        [60]byte
}

// batchMemOpNodeParams is a CUDA_BATCH_MEM_OP_NODE_PARAMS.
type batchMemOpNodeParams struct {
	_     Context
	count uint32
	ops   uintptr
	_     uint32 // flags
}

// memOp is a CUstreamBatchMemOpParams. Only waits and writes have an address.
type memOp struct {
	operation int32
	address   DevicePtr
	_         [4]uint64
}
