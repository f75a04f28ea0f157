//go:build cgo && linux

package nvml

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpumem/gpumem/cuda"
)

// shared is the one go-nvml instance of all Monitors. Its loading and unloading
// set package variables, which it does only for the first and the last of them.
var shared = sync.OnceValue(func() gonvml.Interface { return gonvml.New() })

func open() (*Monitor, error) { return openLibrary(shared()) }

func openLibrary(api gonvml.Interface) (*Monitor, error) {
	switch ret := api.Init(); ret {
	case gonvml.SUCCESS:
		return &Monitor{session: library{api}}, nil
	case gonvml.ERROR_LIBRARY_NOT_FOUND:
		return nil, fmt.Errorf("%w: libnvidia-ml.so.1 was not found", ErrUnavailable)
	default:
		return nil, fmt.Errorf("%w: %w", ErrUnavailable, failure("nvmlInit", ret))
	}
}

// library is the session of the real NVML.
type library struct{ api gonvml.Interface }

func (l library) close() error {
	if ret := l.api.Shutdown(); ret != gonvml.SUCCESS {
		return failure("nvmlShutdown", ret)
	}
	return nil
}

func (l library) usage(gpu cuda.UUID) (cuda.Usage, error) {
	usage := cuda.Usage{Total: cuda.UnknownBytes, Used: cuda.UnknownBytes}
	// NVML names a whole GPU and a MIG instance by different prefixes.
	id := fmt.Sprintf("%x-%x-%x-%x-%x", gpu[:4], gpu[4:6], gpu[6:8], gpu[8:10], gpu[10:])
	device, ret := l.api.DeviceGetHandleByUUID("GPU-" + id)
	if ret == gonvml.ERROR_NOT_FOUND {
		device, ret = l.api.DeviceGetHandleByUUID("MIG-" + id)
	}
	if denied(ret) {
		usage.ProcessesUnknown = true
		return usage, nil
	}
	if ret != gonvml.SUCCESS {
		return cuda.Usage{}, failure("nvml: find GPU "+id, ret)
	}
	memory, ret := device.GetMemoryInfo()
	if ret == gonvml.SUCCESS {
		usage.Total, usage.Used = byteCount(memory.Total), byteCount(memory.Used)
	} else if !denied(ret) {
		return cuda.Usage{}, failure("nvml: read the memory of GPU "+id, ret)
	}

	// A process that both computes and draws is in two lists. Clients of MPS are in
	// a list of their own, which only Volta and later have.
	held := map[int]int64{}
	mpsClients := func() ([]gonvml.ProcessInfo, gonvml.Return) {
		infos, ret := device.GetMPSComputeRunningProcesses()
		if ret == gonvml.ERROR_NOT_SUPPORTED {
			return nil, gonvml.SUCCESS
		}
		return infos, ret
	}
	for _, list := range []func() ([]gonvml.ProcessInfo, gonvml.Return){
		device.GetComputeRunningProcesses, device.GetGraphicsRunningProcesses, mpsClients,
	} {
		infos, ret := list()
		if denied(ret) {
			usage.ProcessesUnknown = true
		} else if ret != gonvml.SUCCESS {
			return cuda.Usage{}, failure("nvml: list the processes of GPU "+id, ret)
		}
		for _, info := range infos {
			pid, bytes := int(info.Pid), byteCount(info.UsedGpuMemory)
			if before, seen := held[pid]; !seen || bytes > before {
				held[pid] = bytes
			}
		}
	}
	usage.Processes = l.describe(held)
	return usage, nil
}

// describe lists processes, largest first, given the bytes that each PID holds.
func (l library) describe(held map[int]int64) []cuda.Process {
	var processes []cuda.Process
	for _, pid := range slices.Sorted(maps.Keys(held)) {
		name, ret := l.api.SystemGetProcessName(pid)
		if ret != gonvml.SUCCESS { // it has ended, or is in another container
			name = ""
		}
		processes = append(processes, cuda.Process{PID: pid, Name: name, Bytes: held[pid]})
	}
	slices.SortStableFunc(processes, func(a, b cuda.Process) int { return cmp.Compare(b.Bytes, a.Bytes) })
	return processes
}

func denied(ret gonvml.Return) bool {
	return ret == gonvml.ERROR_NO_PERMISSION || ret == gonvml.ERROR_NOT_SUPPORTED
}

// byteCount converts a size, in which all ones is NVML_VALUE_NOT_AVAILABLE.
func byteCount(n uint64) int64 {
	if n > math.MaxInt64 {
		return cuda.UnknownBytes
	}
	return int64(n)
}

// failure gives ret as a number. Its Error method calls NVML, which by then may
// have failed to start or been shut down.
func failure(what string, ret gonvml.Return) error {
	hint := map[gonvml.Return]string{
		gonvml.ERROR_NO_PERMISSION:           " (no permission)",
		gonvml.ERROR_NOT_FOUND:               " (not found)",
		gonvml.ERROR_DRIVER_NOT_LOADED:       " (the driver is not loaded)",
		gonvml.ERROR_GPU_IS_LOST:             " (the GPU is lost)",
		gonvml.ERROR_LIB_RM_VERSION_MISMATCH: " (the library and the driver differ in version)",
	}[ret]
	return fmt.Errorf("%s: NVML error %d%s", what, int32(ret), hint)
}
