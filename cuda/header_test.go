//go:build linux

package cuda

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"unsafe"
)

// header returns the path and text of cuda.h, version 12.9 or later.
func header(t *testing.T) (path, text string) {
	t.Helper()
	dir := os.Getenv("GPUMEM_CUDA_INCLUDE")
	if dir == "" {
		t.Skip("set GPUMEM_CUDA_INCLUDE to the folder of cuda.h")
	}
	path = filepath.Join(dir, "cuda.h")
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return path, string(data)
}

func TestHeaderAgreesOnValuesAndLayouts(t *testing.T) {
	path, _ := header(t)
	var (
		kernel kernelNodeParams
		side   copySide
	)
	values := map[string]any{
		"(long)CU_STREAM_LEGACY": StreamLegacy, "(long)CU_STREAM_PER_THREAD": StreamPerThread,
		"CU_STREAM_NON_BLOCKING": StreamNonBlocking, "CU_EVENT_DISABLE_TIMING": EventDisableTiming,

		"CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT":                    AttrMultiprocessorCount,
		"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR":                AttrComputeCapabilityMajor,
		"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR":                AttrComputeCapabilityMinor,
		"CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM": AttrCanUseHostPointerForRegisteredMem,
		"CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED":     AttrVirtualMemoryManagementSupported,

		"CU_STREAM_CAPTURE_MODE_GLOBAL": CaptureGlobal, "CU_STREAM_CAPTURE_MODE_THREAD_LOCAL": CaptureThreadLocal,
		"CU_STREAM_CAPTURE_MODE_RELAXED": CaptureRelaxed, "CU_STREAM_CAPTURE_STATUS_NONE": CaptureNone,
		"CU_STREAM_CAPTURE_STATUS_ACTIVE": CaptureActive, "CU_STREAM_CAPTURE_STATUS_INVALIDATED": CaptureInvalidated,
		"CU_GRAPH_NODE_TYPE_KERNEL": NodeKernel, "CU_GRAPH_NODE_TYPE_MEMCPY": NodeMemcpy, "CU_GRAPH_NODE_TYPE_MEMSET": NodeMemset,
		"CU_GRAPH_NODE_TYPE_HOST": NodeHost, "CU_GRAPH_NODE_TYPE_GRAPH": NodeGraph, "CU_GRAPH_NODE_TYPE_EMPTY": NodeEmpty,
		"CU_MEMCPY_SRC_ACCESS_ORDER_STREAM": SourceInStreamOrder, "CU_MEMCPY_SRC_ACCESS_ORDER_ANY": SourceAnyTime,
		"CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL": SourceDuringCall,

		"CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC": portProgrammatic, "CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER": portLaunchOrder,
		"CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC": dependencyProgrammatic,
		"offsetof(CUgraphEdgeData, from_port)":  0, "offsetof(CUgraphEdgeData, type)": edgeTypeOffset,

		"CU_GRAPH_NODE_TYPE_WAIT_EVENT": NodeEventWait, "CU_GRAPH_NODE_TYPE_EVENT_RECORD": NodeEventRecord,
		"CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL": NodeSemaphoreSignal, "CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT": NodeSemaphoreWait,
		"CU_GRAPH_NODE_TYPE_MEM_ALLOC": NodeMemAlloc, "CU_GRAPH_NODE_TYPE_MEM_FREE": NodeMemFree,
		"CU_GRAPH_NODE_TYPE_BATCH_MEM_OP": NodeBatchMemOp, "CU_GRAPH_NODE_TYPE_CONDITIONAL": NodeConditional,
		"CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH": InstantiateAutoFree,
		"CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY":   InstantiateNodePriority,
		"CU_USER_OBJECT_NO_DESTRUCTOR_SYNC":               noDestructorSync, "CU_GRAPH_USER_OBJECT_MOVE": moveUserObject,
		"CU_KERNEL_NODE_ATTRIBUTE_PRIORITY": attributePriority,
		"sizeof(CUkernelNodeAttrValue)":     unsafe.Sizeof(kernelNodeAttribute{}),

		"CU_STREAM_WAIT_VALUE_GEQ":       waitGreaterOrEqual,
		"CU_STREAM_MEM_OP_WAIT_VALUE_32": memOpWait32, "CU_STREAM_MEM_OP_WRITE_VALUE_32": memOpWrite32,
		"CU_STREAM_MEM_OP_WAIT_VALUE_64": memOpWait64, "CU_STREAM_MEM_OP_WRITE_VALUE_64": memOpWrite64,
		"CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES": memOpFlush, "CU_STREAM_MEM_OP_BARRIER": memOpBarrier,
		"sizeof(CUstreamBatchMemOpParams)":                       unsafe.Sizeof(memOp{}),
		"offsetof(CUstreamBatchMemOpParams, waitValue.address)":  unsafe.Offsetof(memOp{}.address),
		"offsetof(CUstreamBatchMemOpParams, writeValue.address)": unsafe.Offsetof(memOp{}.address),
		"sizeof(CUDA_BATCH_MEM_OP_NODE_PARAMS)":                  unsafe.Sizeof(batchMemOpNodeParams{}),
		"offsetof(CUDA_BATCH_MEM_OP_NODE_PARAMS, count)":         unsafe.Offsetof(batchMemOpNodeParams{}.count),
		"offsetof(CUDA_BATCH_MEM_OP_NODE_PARAMS, paramArray)":    unsafe.Offsetof(batchMemOpNodeParams{}.ops),

		"CU_EVENT_BLOCKING_SYNC": EventBlockingSync, "CU_DEVICE_ATTRIBUTE_INTEGRATED": AttrIntegrated,
		"CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED": AttrFileDescriptorSupported,
		"CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED":     AttrVirtualMemoryRDMASupported,
		"CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR":                        handleFileDescriptor,
		"offsetof(CUmemAllocationProp, requestedHandleTypes)":             unsafe.Offsetof(allocationProp{}.handleTypes),
		"offsetof(CUmemAllocationProp, allocFlags.gpuDirectRDMACapable)":  unsafe.Offsetof(allocationProp{}.rdma),

		"CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY": AttrManagedMemory, "CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS": AttrConcurrentManagedAccess,
		"CU_MEM_ATTACH_GLOBAL": attachGlobal, "CU_DEVICE_CPU": DeviceCPU, "CU_DEVICE_INVALID": DeviceInvalid,
		"CU_MEM_LOCATION_TYPE_HOST": locationHost, "sizeof(CUmemLocation)": unsafe.Sizeof(uintptr(0)),
		"CU_MEM_ADVISE_SET_READ_MOSTLY": AdviseReadMostly, "CU_MEM_ADVISE_UNSET_READ_MOSTLY": AdviseUnsetReadMostly,
		"CU_MEM_ADVISE_SET_PREFERRED_LOCATION": AdvisePreferredLocation, "CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION": AdviseUnsetPreferredLocation,
		"CU_MEM_ADVISE_SET_ACCESSED_BY": AdviseAccessedBy, "CU_MEM_ADVISE_UNSET_ACCESSED_BY": AdviseUnsetAccessedBy,
		"CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY": RangeReadMostly, "CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION": RangePreferredLocation,
		"CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY": RangeAccessedBy, "CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION": RangeLastPrefetchLocation,

		"CU_MEM_ALLOCATION_TYPE_PINNED": allocationPinned, "CU_MEM_LOCATION_TYPE_DEVICE": locationDevice,
		"CU_MEM_LOCATION_TYPE_HOST_NUMA": locationHostNode, "CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID": AttrHostNode,
		"CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED": AttrHostVirtualMemorySupported,
		"CU_MEM_ACCESS_FLAGS_PROT_READWRITE":                                accessReadWrite, "CU_MEM_ALLOC_GRANULARITY_MINIMUM": granularityMinimum,
		"CU_MEMORYTYPE_HOST": memoryHost, "CU_MEMORYTYPE_DEVICE": memoryDevice,
		"CU_MEMORYTYPE_ARRAY": memoryArray, "CU_MEMORYTYPE_UNIFIED": memoryUnified,
		"CU_LAUNCH_PARAM_END_AS_INT": extraEnd, "CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS": ipcLazyPeerAccess,
		"CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT": extraBufferPointer, "CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT": extraBufferSize,

		"CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP":       hostPortableMapped,
		"CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP": hostPortableMapped,
		"CU_MEMHOSTREGISTER_READ_ONLY":                               hostRegisterReadOnly,

		"sizeof(CUuuid)":                                  unsafe.Sizeof(UUID{}),
		"sizeof(CUipcMemHandle)":                          unsafe.Sizeof(IPCHandle{}),
		"sizeof(CUgraphEdgeData)":                         unsafe.Sizeof(uintptr(0)),
		"sizeof(CUmemcpyAttributes)":                      unsafe.Sizeof(CopyAttributes{}),
		"offsetof(CUmemcpyAttributes, flags)":             unsafe.Offsetof(CopyAttributes{}.Flags),
		"sizeof(CUmemAllocationProp)":                     unsafe.Sizeof(allocationProp{}),
		"offsetof(CUmemAllocationProp, location)":         unsafe.Offsetof(allocationProp{}.location),
		"offsetof(CUmemLocation, id)":                     unsafe.Offsetof(memLocation{}.id),
		"sizeof(CUmemAccessDesc)":                         unsafe.Sizeof(accessDesc{}),
		"offsetof(CUmemAccessDesc, flags)":                unsafe.Offsetof(accessDesc{}.flags),
		"sizeof(CUDA_KERNEL_NODE_PARAMS)":                 unsafe.Sizeof(kernel),
		"offsetof(CUDA_KERNEL_NODE_PARAMS, kernelParams)": unsafe.Offsetof(kernel.kernelParams),
		"offsetof(CUDA_KERNEL_NODE_PARAMS, extra)":        unsafe.Offsetof(kernel.extra),
		"offsetof(CUDA_KERNEL_NODE_PARAMS, kern)":         unsafe.Offsetof(kernel.kernel),
		"sizeof(CUDA_MEMSET_NODE_PARAMS)":                 unsafe.Sizeof(memsetNodeParams{}),
		"sizeof(CUDA_MEMCPY3D)":                           unsafe.Sizeof(memcpyNodeParams{}),
	}
	for field, offset := range map[string]uintptr{
		"XInBytes": unsafe.Offsetof(side.xBytes), "Y": unsafe.Offsetof(side.y), "Z": unsafe.Offsetof(side.z),
		"MemoryType": unsafe.Offsetof(side.memoryType), "Host": unsafe.Offsetof(side.host), "Device": unsafe.Offsetof(side.device),
		"Pitch": unsafe.Offsetof(side.pitch), "Height": unsafe.Offsetof(side.height),
	} {
		values["offsetof(CUDA_MEMCPY3D, src"+field+")"] = offset
		values["offsetof(CUDA_MEMCPY3D, dst"+field+")"] = unsafe.Offsetof(memcpyNodeParams{}.dst) + offset
	}
	for r, known := range results {
		values["CUDA_ERROR_"+known.name] = int32(r)
	}
	source := fmt.Appendf(nil, "#include <stddef.h>\n#include %q\n", path)
	for expression, value := range values {
		source = fmt.Appendf(source, "_Static_assert((%s) == %d, %q);\n", expression, value, expression)
	}
	// A function that the header renames must be loaded by that name or a later one.
	for field := range reflect.TypeFor[symbols]().Fields() {
		if name := "cu" + field.Name; !strings.HasPrefix(name, "cuMemcpyBatchAsync") {
			source = fmt.Appendf(source, "void *has_%s = %[1]s%s;\n", name, field.Tag.Get("abi"))
			source = fmt.Appendf(source, "#ifdef %s\n_Static_assert(__builtin_strcmp(NAME(%[1]s), \"%[1]s%s\") <= 0, %[1]q);\n#endif\n",
				name, field.Tag.Get("abi"))
		}
	}
	gcc(t, "#define TEXT(x) #x\n#define NAME(x) TEXT(x)\n"+string(source), "-fsyntax-only")
}

func TestHeaderAgreesOnStickyResults(t *testing.T) {
	_, text := header(t)
	_, text, _ = strings.Cut(text, "typedef enum cudaError_enum")
	text, _, _ = strings.Cut(text, "} CUresult;")
	text = regexp.MustCompile(`[\s*]+`).ReplaceAllString(text, " ")
	entries := regexp.MustCompile(`(.*?)CUDA_ERROR_\w+ = (\d+)`).FindAllStringSubmatch(text, -1)
	if len(entries) < len(results) {
		t.Fatalf("found only %d results in the header", len(entries))
	}
	fatal := regexp.MustCompile(`process must be terminated|context cannot be used`)
	for _, entry := range entries {
		code, _ := strconv.Atoi(entry[2])
		if r := Result(code); r.Sticky() != fatal.MatchString(entry[1]) {
			t.Errorf("%v: Sticky is %t, but the header says: %s", r, r.Sticky(), entry[1])
		}
	}
}
