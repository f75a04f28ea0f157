package nvml

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/gpumem/gpumem/cuda"
)

// A result is an nvmlReturn_t.
type result int32

const (
	success         result = 0
	notSupported    result = 3
	noPermission    result = 4
	notFound        result = 6
	tooSmall        result = 7
	driverNotLoaded result = 9
	gpuLost         result = 15
	versionsDiffer  result = 18
)

// These are nvmlMemory_t and nvmlProcessInfo_t.
type (
	memoryInfo  struct{ total, _, used uint64 }
	processInfo struct {
		pid   uint32
		bytes uint64
		_     [2]uint32
	}
)

// A lister is an NVML function that lists one kind of process on a GPU. If the list is too small, it sets count
// to the size needed.
type lister func(device uintptr, count *uint32, into *processInfo) result

// library is the functions of nvml.h that a Monitor calls.
type library struct {
	start, shutdown                func() result
	find                           func(uuid string, device *uintptr) result
	memory                         func(device uintptr, into *memoryInfo) result
	name                           func(pid uint32, into *byte, room uint32) result
	computing, drawing, mpsClients lister
}

func (list lister) all(device uintptr) ([]processInfo, result) {
	for room := uint32(64); ; room *= 2 { // more processes may start meanwhile
		infos := make([]processInfo, room)
		if ret := list(device, &room, &infos[0]); ret == success {
			return infos[:room], ret
		} else if ret != tooSmall {
			return nil, ret
		}
	}
}

func (l *library) usage(gpu cuda.UUID) (cuda.Usage, error) {
	usage := cuda.Usage{Total: cuda.UnknownBytes, Used: cuda.UnknownBytes}
	// NVML names a whole GPU and a MIG instance by different prefixes.
	id := fmt.Sprintf("%x-%x-%x-%x-%x", gpu[:4], gpu[4:6], gpu[6:8], gpu[8:10], gpu[10:])
	var device uintptr
	ret := l.find("GPU-"+id, &device)
	if ret == notFound {
		ret = l.find("MIG-"+id, &device)
	}
	if denied(ret) {
		usage.ProcessesUnknown = true
		return usage, nil
	}
	if ret != success {
		return cuda.Usage{}, failure("nvml: find GPU "+id, ret)
	}
	var memory memoryInfo
	if ret = l.memory(device, &memory); ret == success {
		usage.Total, usage.Used = byteCount(memory.total), byteCount(memory.used)
	} else if !denied(ret) {
		return cuda.Usage{}, failure("nvml: read the memory of GPU "+id, ret)
	}

	// A process that both computes and draws is in two lists. Clients of MPS are in
	// a list of their own, which only Volta and later have.
	held := map[int]int64{}
	const mps = 2
	for kind, list := range [...]lister{l.computing, l.drawing, mps: l.mpsClients} {
		infos, ret := list.all(device)
		if kind == mps && ret == notSupported {
			continue
		}
		if denied(ret) {
			usage.ProcessesUnknown = true
		} else if ret != success {
			return cuda.Usage{}, failure("nvml: list the processes of GPU "+id, ret)
		}
		for _, info := range infos {
			pid, size := int(info.pid), byteCount(info.bytes)
			if before, seen := held[pid]; !seen || size > before {
				held[pid] = size
			}
		}
	}
	usage.Processes = l.describe(held)
	return usage, nil
}

// describe lists processes, largest first, given the bytes that each PID holds.
func (l *library) describe(held map[int]int64) []cuda.Process {
	var processes []cuda.Process
	for _, pid := range slices.Sorted(maps.Keys(held)) {
		var text [256]byte
		name := text[:0]
		if l.name(uint32(pid), &text[0], uint32(len(text))) == success { // this fails if the process has ended, or is in another container
			name, _, _ = bytes.Cut(text[:], []byte{0})
		}
		processes = append(processes, cuda.Process{PID: pid, Name: string(name), Bytes: held[pid]})
	}
	slices.SortStableFunc(processes, func(a, b cuda.Process) int { return cmp.Compare(b.Bytes, a.Bytes) })
	return processes
}

func denied(ret result) bool {
	return ret == noPermission || ret == notSupported
}

// byteCount converts a size, in which all ones is NVML_VALUE_NOT_AVAILABLE.
func byteCount(n uint64) int64 {
	if n > math.MaxInt64 {
		return cuda.UnknownBytes
	}
	return int64(n)
}

// failure makes an error that gives ret as a number. NVML cannot be asked for the name, since it may have
// failed to start.
func failure(what string, ret result) error {
	hint := map[result]string{
		noPermission:    " (no permission)",
		notFound:        " (not found)",
		driverNotLoaded: " (the driver is not loaded)",
		gpuLost:         " (the GPU is lost)",
		versionsDiffer:  " (the library and the driver differ in version)",
	}[ret]
	return fmt.Errorf("%s: NVML error %d%s", what, int32(ret), hint)
}
