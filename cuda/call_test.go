//go:build linux

package cuda

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"
	"unsafe"
)

// plainCalls gives, for each method that just forwards, the symbol and the C
// arguments, when the method's own arguments are 11, 12 and so on. "=" is the
// address of the result, and "*" is any other address.
var plainCalls = map[string]string{
	"DriverGetVersion":                "cuDriverGetVersion =",
	"DeviceGetCount":                  "cuDeviceGetCount =",
	"DeviceGetName":                   "cuDeviceGetName * 256 11",
	"DeviceGetUUID":                   "cuDeviceGetUuid_v2 * 11",
	"DeviceTotalMem":                  "cuDeviceTotalMem_v2 = 11",
	"DeviceGetAttribute":              "cuDeviceGetAttribute = 11 12",
	"DeviceCanAccessPeer":             "cuDeviceCanAccessPeer * 11 12",
	"DevicePrimaryCtxRetain":          "cuDevicePrimaryCtxRetain = 11",
	"DevicePrimaryCtxRelease":         "cuDevicePrimaryCtxRelease_v2 11",
	"CtxGetCurrent":                   "cuCtxGetCurrent =",
	"CtxSetCurrent":                   "cuCtxSetCurrent 11",
	"CtxGetDevice":                    "cuCtxGetDevice =",
	"CtxEnablePeerAccess":             "cuCtxEnablePeerAccess 11 0",
	"CtxGetStreamPriorityRange":       "cuCtxGetStreamPriorityRange = *",
	"CtxSynchronize":                  "cuCtxSynchronize",
	"CtxRecordEvent":                  "cuCtxRecordEvent 11 12",
	"CtxWaitEvent":                    "cuCtxWaitEvent 11 12",
	"ThreadExchangeStreamCaptureMode": "cuThreadExchangeStreamCaptureMode =",
	"MemGetInfo":                      "cuMemGetInfo_v2 = *",
	"MemAlloc":                        "cuMemAlloc_v2 = 11",
	"MemFree":                         "cuMemFree_v2 11",
	"IpcGetMemHandle":                 "cuIpcGetMemHandle * 11",
	"IpcCloseMemHandle":               "cuIpcCloseMemHandle 11",
	"MemGetAllocationGranularity":     "cuMemGetAllocationGranularity = * 0",
	"MemAddressReserve":               "cuMemAddressReserve = 11 12 0 0",
	"MemAddressFree":                  "cuMemAddressFree 11 12",
	"MemCreate":                       "cuMemCreate = 11 * 0",
	"MemExportToShareableHandle":      "cuMemExportToShareableHandle = 11 1 0",
	"MemImportFromShareableHandle":    "cuMemImportFromShareableHandle = 11 1",
	"MemAllocManaged":                 "cuMemAllocManaged = 11 1",
	"MemPrefetchAsync":                "cuMemPrefetchAsync_v2 11 12 55834574849 0 14", // 13<<32 | 1
	"MemAdvise":                       "cuMemAdvise_v2 11 12 13 60129542145",          // 14<<32 | 1
	"MemRangeGetAttribute":            "cuMemRangeGetAttribute = 4 11 12 13",
	"MemRelease":                      "cuMemRelease 11",
	"MemMap":                          "cuMemMap 11 12 0 13 0",
	"MemUnmap":                        "cuMemUnmap 11 12",
	"MemHostAlloc":                    "cuMemHostAlloc * 11 3",
	"MemFreeHost":                     "cuMemFreeHost *",
	"MemHostRegister":                 "cuMemHostRegister_v2 * 12 3",
	"MemHostRegisterReadOnly":         "cuMemHostRegister_v2 * 12 11",
	"MemHostUnregister":               "cuMemHostUnregister *",
	"StreamCreateWithPriority":        "cuStreamCreateWithPriority = 11 12",
	"StreamDestroy":                   "cuStreamDestroy_v2 11",
	"StreamGetCtx":                    "cuStreamGetCtx 11 =",
	"StreamGetPriority":               "cuStreamGetPriority 11 =",
	"StreamQuery":                     "cuStreamQuery 11",
	"StreamSynchronize":               "cuStreamSynchronize 11",
	"StreamWaitEvent":                 "cuStreamWaitEvent 11 12 0",
	"EventCreate":                     "cuEventCreate = 11",
	"EventDestroy":                    "cuEventDestroy_v2 11",
	"EventRecord":                     "cuEventRecord 11 12",
	"EventQuery":                      "cuEventQuery 11",
	"EventSynchronize":                "cuEventSynchronize 11",
	"StreamBeginCapture":              "cuStreamBeginCapture_v2 11 12",
	"StreamEndCapture":                "cuStreamEndCapture 11 =",
	"GraphDestroy":                    "cuGraphDestroy 11",
	"GraphInstantiate":                "cuGraphInstantiateWithFlags = 11 0",
	"GraphInstantiateWithFlags":       "cuGraphInstantiateWithFlags = 11 12",
	"GraphKernelNodeGetPriority":      "cuGraphKernelNodeGetAttribute 11 8 =",
	"GraphRetainUserObject":           "cuGraphRetainUserObject 11 12 1 1",
	"StreamWriteValue32":              "cuStreamWriteValue32_v2 11 12 13 0",
	"StreamWaitValue32":               "cuStreamWaitValue32_v2 11 12 13 0",
	"GraphExecDestroy":                "cuGraphExecDestroy 11",
	"GraphLaunch":                     "cuGraphLaunch 11 12",
	"GraphNodeGetType":                "cuGraphNodeGetType 11 =",
	"GraphMemsetNodeGetParams":        "cuGraphMemsetNodeGetParams 11 =",
	"GraphChildGraphNodeGetGraph":     "cuGraphChildGraphNodeGetGraph 11 =",
	"MemcpyPeerAsync":                 "cuMemcpyPeerAsync 11 12 13 14 15 16",
	"MemcpyAsync":                     "cuMemcpyAsync 11 12 13 14",
	"MemsetD8Async":                   "cuMemsetD8Async 11 12 13 14",
	"MemsetD16Async":                  "cuMemsetD16Async 11 12 13 14",
	"MemsetD32Async":                  "cuMemsetD32Async 11 12 13 14",
	"ModuleUnload":                    "cuModuleUnload 11",
}

func TestPlainCalls(t *testing.T) {
	var names []string
	for _, c := range plainCalls {
		names = append(names, strings.Fields(c)[0])
	}
	slices.Sort(names)
	s := newStub(t, slices.Compact(names)...)
	for name, c := range plainCalls {
		t.Run(name, func(t *testing.T) {
			checkPlainCall(t, s, reflect.ValueOf(s.driver).MethodByName(name), strings.Fields(c))
		})
	}
}

func checkPlainCall(t *testing.T, s stub, method reflect.Value, want []string) {
	var in []reflect.Value
	for typ := range method.Type().Ins() {
		if typ.Kind() == reflect.UnsafePointer {
			in = append(in, reflect.ValueOf(unsafe.Pointer(s.stubState)))
		} else {
			in = append(in, reflect.ValueOf(11+len(in)).Convert(typ))
		}
	}
	s.reset()
	for i, arg := range want[1:] {
		if arg == "=" {
			answer[int32](s, uint64(i), 77)
		}
	}
	out := method.Call(in)
	expect(t, want[0]+" <nil>")(s.called(), out[len(out)-1].Interface())
	for i, arg := range want[1:] {
		got := strconv.FormatUint(s.args[i], 10)
		if arg == "=" {
			expect(t, "77")(out[0].Interface())
		} else if isAddress := s.args[i] > 4096; got != arg && (arg != "*" || !isAddress) {
			t.Errorf("argument %d is %s, want %s", i, got, arg)
		}
	}
	s.result = uint64(ErrIllegalAddress)
	out = method.Call(in)
	if err, _ := out[len(out)-1].Interface().(error); !errors.Is(err, ErrIllegalAddress) || len(out) > 1 && !out[0].IsZero() {
		t.Errorf("a failed call gave %v, %v", out[0], err)
	}
}

func TestResultsAreConverted(t *testing.T) {
	s := newStub(t, "cuDeviceGetName", "cuCtxGetStreamPriorityRange", "cuEventQuery", "cuGraphMemcpyNodeGetParams")
	answer(s, 0, []byte("H200\x00junk")...)
	expect(t, "H200 <nil>")(s.DeviceGetName(0))
	answer[int32](s, 1, -5)
	expect(t, "0 -5 <nil>")(s.CtxGetStreamPriorityRange())

	side := copySide{xBytes: 1, y: 2, z: 3, host: 1000, device: 2000, pitch: 10, height: 4}
	for memoryType, want := range map[int32]string{memoryHost: "1141", memoryDevice: "2141", memoryUnified: "2141", memoryArray: "0"} {
		side.memoryType = memoryType
		answer(s, 1, memcpyNodeParams{src: side, dst: copySide{memoryType: memoryDevice, device: 5}})
		expect(t, "5 "+want+" <nil>")(s.GraphMemcpyNodeGetParams(1))
	}

	s.reset()
	expect(t, "true <nil>")(s.EventQuery(1))
	s.result = uint64(ErrNotReady)
	expect(t, "false <nil>")(s.EventQuery(1))
}

func TestStructuresReachTheDriver(t *testing.T) {
	s := newStub(t, "cuMemCreate", "cuMemSetAccess", "cuModuleLoadData", "cuModuleGetFunction", "cuThreadExchangeStreamCaptureMode")
	prop := watch[int32](s, 2, 8)
	expect(t, "0 <nil>")(s.MemCreate(1, 6))
	expect(t, "[1 0 1 6 0 0 0 0]")(prop)
	expect(t, "0 <nil>")(s.MemCreateWithOptions(1, 6, MemOptions{RDMA: true, Exportable: true}))
	expect(t, "[1 1 1 6 0 0 256 0]")(prop)

	descs := watch[int32](s, 2, 9)
	expect(t, "<nil>")(s.MemSetAccess(11, 12, []Device{4, 5, 6}))
	expect(t, "[11 12] [1 4 3 1 5 3 1 6 3] 3")(s.args[:2], descs, s.args[3])

	mode := watch[CaptureMode](s, 0, 1)
	expect(t, "2 <nil>")(s.ThreadExchangeStreamCaptureMode(CaptureRelaxed))
	expect(t, "[2]")(mode)

	image, text := []byte("abc"), watch[byte](s, 1, 3)
	expect(t, "0 <nil>")(s.ModuleLoadData(image[:2]))
	expect(t, "ab\x00 abc")(string(text), string(image))
	text = watch[byte](s, 2, 3)
	expect(t, "0 <nil>")(s.ModuleGetFunction(1, "fn"))
	expect(t, "fn\x00")(string(text))
	expect(t, "0 "+ErrInvalidValue.Error())(s.ModuleGetFunction(1, "fn\x00other"))

	var handle IPCHandle
	for i := range handle {
		handle[i] = byte(i + 1)
	}
	expect(t, "4097 <nil>")(s.IpcOpenMemHandle(handle))
	expect(t, fmt.Sprint(handle))(s.in[:len(handle)])

	s.reset()
	shape := LaunchShape{Grid: [3]uint32{2, 3}, Block: [3]uint32{4, 0, 5}, SharedBytes: 6}
	expect(t, "<nil>")(s.LaunchKernel(11, shape, 12, 1<<40, 13))
	expect(t, "[11 2 3 1 4 1 5 6 12 1099511627776 13 0]")(s.args[:12])
}

func addressOf[T any](s []T) uintptr { return uintptr(unsafe.Pointer(&s[0])) }

func TestBatchForms(t *testing.T) {
	const old, current = "cuMemcpyBatchAsync", "cuMemcpyBatchAsync_v2"
	dsts, srcs, sizes := []DevicePtr{1, 2}, []DevicePtr{3, 4}, []int64{5, 6}
	attrs, indexes := []CopyAttributes{{SourceOrder: SourceInStreamOrder}}, []int64{0}
	for streamArg, symbols := range map[int][]string{8: {old}, 7: {current, old}} {
		s := newStub(t, symbols...)
		if symbols[0] == old {
			answer[int64](s, 7, -1) // failIdx must be writable
		}
		expect(t, "<nil>")(s.MemcpyBatchAsync(dsts, srcs, sizes, attrs, indexes, 99))
		want := []uintptr{addressOf(dsts), addressOf(srcs), addressOf(sizes), 2, addressOf(attrs), addressOf(indexes), 1}
		expect(t, fmt.Sprint(want, 99))(s.args[:7], s.args[streamArg])
		expect(t, ErrInvalidValue.Error())(s.MemcpyBatchAsync(dsts, srcs[:1], sizes, attrs, indexes, 99))
		expect(t, ErrInvalidValue.Error())(s.MemcpyBatchAsync(dsts, srcs, sizes[:1], attrs, indexes, 99))
		expect(t, ErrInvalidValue.Error())(s.MemcpyBatchAsync(dsts, srcs, sizes, attrs, nil, 99))
		expect(t, symbols[0])(s.called())
	}
	expect(t, ErrNotSupported.Error())(newStub(t).MemcpyBatchAsync(dsts, srcs, sizes, attrs, indexes, 99))
}

func TestPageableCopiesEndBeforeReturning(t *testing.T) {
	s := newStub(t, "cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2", "cuStreamSynchronize")
	host := make([]byte, 3)
	expect(t, "<nil> <nil>")(s.MemcpyHtoDAsync(11, host, 12), s.MemcpyDtoHAsync(host, 11, 12))
	expect(t, "cuMemcpyHtoDAsync_v2 cuStreamSynchronize cuMemcpyDtoHAsync_v2 cuStreamSynchronize 12")(s.called(), s.args[0])

	s.result = uint64(ErrUnknown) // which leaves the copy as the last call
	expect(t, ErrUnknown.Error())(s.MemcpyHtoDAsync(11, host, 12))
	expect(t, fmt.Sprint([]uintptr{11, addressOf(host), 3, 12}))(s.args[:4])
	expect(t, ErrUnknown.Error())(s.MemcpyDtoHAsync(host, 11, 12))
	expect(t, fmt.Sprint([]uintptr{addressOf(host), 11, 3, 12}))(s.args[:4])

	s.reset()
	expect(t, "<nil>")(s.MemcpyHtoDAsync(11, nil, 12))
	s.captureStatus = uint64(CaptureActive)
	expect(t, ErrCaptureUnsupported.Error())(s.MemcpyHtoDAsync(11, host, 12))
	s.captureStatus = uint64(CaptureInvalidated)
	expect(t, ErrCaptureInvalidated.Error())(s.MemcpyDtoHAsync(host, 11, 12))
	expect(t, "")(s.called())
}

func TestGraphQueriesAppend(t *testing.T) {
	s := newStub(t)
	want := []GraphNode{500}
	for n := range GraphNode(140) {
		expect(t, fmt.Sprint(want, nil))(s.GraphGetNodes(Graph(n), []GraphNode{500}))
		expect(t, fmt.Sprint(want, nil))(s.GraphNodeGetDependencies(n, []GraphNode{500}))
		expect(t, fmt.Sprint(n, nil))(s.GraphGetNodeCount(Graph(n)))
		want = append(want, n+1)
	}
	expect(t, "[{500 0} {1 0} {2 10} {3 20}] <nil>")(s.GraphNodeGetEdges(3, []Edge{{From: 500}}))
	expect(t, "{0 0 0 [] []} <nil>")(s.StreamGetCaptureInfo(10, []GraphNode{500}))
	s.captureStatus = uint64(CaptureActive)
	expect(t, "{1 11 12 [500 7 8] [0 0 2]} <nil>")(s.StreamGetCaptureInfo(10, []GraphNode{500}))
}

func TestKernelArguments(t *testing.T) {
	s := newStub(t)
	const separate = "a\x00\x00\x00\x00\x00\x00\x0012345678yz"
	for node, want := range []struct {
		args string
		err  error
	}{
		{separate, nil}, {separate, nil}, {"packed", nil}, {"packed", nil},
		{"", nil}, {"", nil}, {"", ErrNotSupported}, {"", ErrInvalidHandle},
	} {
		dirty := []byte(strings.Repeat("#", 64))
		got, err := s.GraphKernelNodeGetParams(GraphNode(node), dirty[:1])
		if string(got) != "#"+want.args || !errors.Is(err, want.err) {
			t.Errorf("node %d: got %q, %v; want %q, %v", node, got, err, "#"+want.args, want.err)
		}
	}
}

func TestArgumentReaderAsksOnceForEachKernel(t *testing.T) {
	s := newStub(t)
	var reader ArgumentReader
	for i, c := range []struct {
		node      GraphNode
		questions int
	}{{0, 4}, {0, 0}, {1, 4}, {7, 1}, {7, 1}, {1, 0}} { // node 7's kernel is not valid
		want, wantErr := s.GraphKernelNodeGetParams(c.node, nil)
		s.reset()
		got, seen, err := reader.Read(s.driver, c.node, nil)
		if seen != (c.questions == 0) {
			t.Errorf("read %d: seen is %t", i, seen)
		}
		if questions := strings.Count(s.called(), "paramInfo"); string(got) != string(want) || !errors.Is(err, wantErr) || questions != c.questions {
			t.Errorf("read %d: got %q, %v after %d questions; want %q, %v after %d", i, got, err, questions, want, wantErr, c.questions)
		}
	}
}

func TestKernelNamesAndMemoryOperations(t *testing.T) {
	s := newStub(t)
	expect(t, "function <nil>")(s.GraphKernelNodeGetName(0))
	expect(t, "kernel <nil>")(s.GraphKernelNodeGetName(1))
	expect(t, ErrInvalidHandle.Error())(s.GraphKernelNodeGetName(7))
	expect(t, "[500 10 20 40 50] <nil>")(s.GraphBatchMemOpNodeGetParams(6, []DevicePtr{500}))
	expect(t, "[500] "+ErrNotSupported.Error())(s.GraphBatchMemOpNodeGetParams(7, []DevicePtr{500}))
}

// There are more objects than a process can have callbacks.
func TestDestructorsRunOnTheDriversThread(t *testing.T) {
	s := newStub(t)
	const count = 2500
	destroyed := make(chan int, count)
	for i := range count {
		o, err := s.UserObjectCreate(func() { destroyed <- i })
		expect(t, "<nil> 0")(err, len(destroyed))
		expect(t, "<nil>")(s.UserObjectRelease(o))
		expect(t, "1")(len(destroyed))
		expect(t, strconv.Itoa(i))(<-destroyed)
	}
}

func TestMemoryProperties(t *testing.T) {
	s := newStub(t, "cuMemGetAllocationPropertiesFromHandle", "cuMemAdvise_v2")
	expect(t, "<nil>")(s.MemAdvise(11, 12, AdviseAccessedBy, DeviceCPU))
	expect(t, "[11 12 5 2]")(s.args[:4])
	answer(s, 0, allocationProp{rdma: true, handleTypes: 8})
	expect(t, "{true false false 0} <nil>")(s.MemGetAllocationPropertiesFromHandle(11))
	answer(s, 0, allocationProp{handleTypes: 9})
	expect(t, "{false true false 0} <nil>")(s.MemGetAllocationPropertiesFromHandle(11))
}

func TestHostMemAvailable(t *testing.T) {
	expect(t, "3072 <nil>")(memAvailable("MemFree:    1 kB\nMemAvailable:    3 kB\nBuffers:  5 kB\n"))
	expect(t, "0 "+ErrNotSupported.Error())(memAvailable("MemFree:    1 kB\n"))
	if available, err := new(driver).HostMemAvailable(); available <= 0 || err != nil {
		t.Errorf("this host has %d bytes available: %v", available, err)
	}
}
