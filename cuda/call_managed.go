package cuda

import "unsafe"

// locationOf returns a CUmemLocation as it is passed by value, in one register.
func locationOf(dev Device) uintptr {
	if dev == DeviceCPU {
		return locationHost
	}
	return uintptr(locationDevice | uint64(uint32(dev))<<(8*unsafe.Offsetof(memLocation{}.id)))
}

func (d *driver) MemAllocManaged(size int64) (DevicePtr, error) {
	return get[DevicePtr](d.cu.MemAllocManaged, uintptr(size), attachGlobal)
}

func (d *driver) MemPrefetchAsync(p DevicePtr, size int64, dev Device, s Stream) error {
	return call(d.cu.MemPrefetchAsync, uintptr(p), uintptr(size), locationOf(dev), 0, uintptr(s))
}

func (d *driver) MemAdvise(p DevicePtr, size int64, advice Advice, dev Device) error {
	return call(d.cu.MemAdvise, uintptr(p), uintptr(size), uintptr(advice), locationOf(dev))
}

func (d *driver) MemRangeGetAttribute(attr RangeAttribute, p DevicePtr, size int64) (int, error) {
	return widen(get[int32](d.cu.MemRangeGetAttribute, unsafe.Sizeof(int32(0)), uintptr(attr), uintptr(p), uintptr(size)))
}
