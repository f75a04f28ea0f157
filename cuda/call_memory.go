package cuda

import (
	"encoding/binary"
	"runtime"
	"unsafe"
)

func (d *driver) MemGetInfo() (free, total int64, err error) {
	sizes, err := getPair[int64](d.cu.MemGetInfo)
	return sizes[0], sizes[1], err
}

func (d *driver) MemAlloc(size int64) (DevicePtr, error) {
	return get[DevicePtr](d.cu.MemAlloc, uintptr(size))
}

func (d *driver) MemFree(p DevicePtr) error { return call(d.cu.MemFree, uintptr(p)) }

func (d *driver) IpcGetMemHandle(p DevicePtr) (IPCHandle, error) {
	return get[IPCHandle](d.cu.IpcGetMemHandle, uintptr(p))
}

// IpcOpenMemHandle passes a structure by value, which SyscallN leaves to us.
func (d *driver) IpcOpenMemHandle(h IPCHandle) (DevicePtr, error) {
	if runtime.GOARCH == "amd64" && runtime.GOOS != "windows" {
		// System V puts it on the stack, which starts after six registers.
		// The result's address and the flags take the first two.
		const registers = 5
		args := [registers + len(h)/8]uintptr{ipcLazyPeerAccess}
		for i := range len(h) / 8 {
			args[registers+i] = uintptr(binary.NativeEndian.Uint64(h[8*i:]))
		}
		return get[DevicePtr](d.cu.IpcOpenMemHandle, args[:]...)
	}
	// Windows and arm64 pass the address of a copy.
	f := newFrame()
	defer f.release()
	return get[DevicePtr](d.cu.IpcOpenMemHandle, addr(local(f, h)), ipcLazyPeerAccess)
}

func (d *driver) IpcCloseMemHandle(p DevicePtr) error {
	return call(d.cu.IpcCloseMemHandle, uintptr(p))
}

// properties returns the address of a description of dev's memory.
func (f *frame) properties(dev Device, options MemOptions) uintptr {
	prop := local(f, allocationProp{kind: allocationPinned, location: memLocation{locationDevice, dev}, rdma: options.RDMA})
	if options.Exportable {
		prop.handleTypes = handleFileDescriptor
	}
	if options.OnHost {
		prop.location = memLocation{locationHostNode, Device(options.HostNode)}
	}
	return addr(prop)
}

func (d *driver) MemGetAllocationGranularity(dev Device) (int64, error) {
	f := newFrame()
	defer f.release()
	return get[int64](d.cu.MemGetAllocationGranularity, f.properties(dev, MemOptions{}), granularityMinimum)
}

func (d *driver) MemAddressReserve(size, alignment int64) (DevicePtr, error) {
	return get[DevicePtr](d.cu.MemAddressReserve, uintptr(size), uintptr(alignment), 0, 0)
}

func (d *driver) MemAddressFree(p DevicePtr, size int64) error {
	return call(d.cu.MemAddressFree, uintptr(p), uintptr(size))
}

func (d *driver) MemCreate(size int64, dev Device) (MemHandle, error) {
	return d.MemCreateWithOptions(size, dev, MemOptions{})
}

func (d *driver) MemCreateWithOptions(size int64, dev Device, options MemOptions) (MemHandle, error) {
	f := newFrame()
	defer f.release()
	return get[MemHandle](d.cu.MemCreate, uintptr(size), f.properties(dev, options), 0)
}

func (d *driver) MemGetAllocationPropertiesFromHandle(h MemHandle) (MemOptions, error) {
	prop, err := get[allocationProp](d.cu.MemGetAllocationPropertiesFromHandle, uintptr(h))
	options := MemOptions{RDMA: prop.rdma, Exportable: prop.handleTypes&handleFileDescriptor != 0}
	if prop.location.kind == locationHostNode {
		options.OnHost, options.HostNode = true, int(prop.location.id)
	}
	return options, err
}

func (d *driver) MemExportToShareableHandle(h MemHandle) (int, error) {
	return widen(get[int32](d.cu.MemExportToShareableHandle, uintptr(h), handleFileDescriptor, 0))
}

func (d *driver) MemImportFromShareableHandle(fd int) (MemHandle, error) {
	return get[MemHandle](d.cu.MemImportFromShareableHandle, uintptr(fd), handleFileDescriptor)
}

func (d *driver) MemRelease(h MemHandle) error { return call(d.cu.MemRelease, uintptr(h)) }

func (d *driver) MemMap(p DevicePtr, size int64, h MemHandle) error {
	return call(d.cu.MemMap, uintptr(p), uintptr(size), 0, uintptr(h), 0)
}

func (d *driver) MemSetAccess(p DevicePtr, size int64, devs []Device) error {
	f := newFrame()
	defer f.release()
	const wordsEach = 2 // enough for an accessDesc
	descs := unsafe.Slice((*accessDesc)(unsafe.Pointer(unsafe.SliceData(f.words(wordsEach*len(devs))))), len(devs))
	for i, dev := range devs {
		descs[i] = accessDesc{memLocation{locationDevice, dev}, accessReadWrite}
	}
	return f.call(d.cu.MemSetAccess, uintptr(p), uintptr(size), hold(f, descs), uintptr(len(descs)))
}

func (d *driver) MemUnmap(p DevicePtr, size int64) error {
	return call(d.cu.MemUnmap, uintptr(p), uintptr(size))
}

func (d *driver) MemHostAlloc(size int64) (unsafe.Pointer, error) {
	address, err := get[uintptr](d.cu.MemHostAlloc, uintptr(size), hostPortableMapped)
	return pointerFromC(address), err
}

func (d *driver) MemFreeHost(p unsafe.Pointer) error { return call(d.cu.MemFreeHost, uintptr(p)) }

func (d *driver) MemHostRegister(p unsafe.Pointer, size int64) error {
	return call(d.cu.MemHostRegister, uintptr(p), uintptr(size), hostPortableMapped)
}

func (d *driver) MemHostRegisterReadOnly(p unsafe.Pointer, size int64) error {
	return call(d.cu.MemHostRegister, uintptr(p), uintptr(size), hostPortableMapped|hostRegisterReadOnly)
}

func (d *driver) MemHostUnregister(p unsafe.Pointer) error {
	return call(d.cu.MemHostUnregister, uintptr(p))
}
