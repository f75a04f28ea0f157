package sim

import (
	"encoding/binary"
	"unsafe"

	"github.com/gpumem/gpumem/cuda"
)

const (
	granularity    = 2 << 20
	plainAlignment = 512
	hostPage       = 4096
)

// mappingKind says which call gave memory its address.
type mappingKind int

const (
	virtual    mappingKind = iota // MemMap
	plain                         // MemAlloc
	pinned                        // MemHostAlloc
	registered                    // MemHostRegister
	managed                       // MemAllocManaged
)

// mapping is one address range of a piece of memory.
type mapping struct {
	kind      mappingKind
	base, end int64
	memory    *physical
	made      moment
	opened    []moment                  // by device, when MemSetAccess let it in; virtual only
	users     []*touch                  // the last access from each lane
	advice    map[adviceKey]*spans[int] // managed only
	readOnly  bool                      // registered only
}

func (d *Driver) addMapping(kind mappingKind, base, size int64, memory *physical) *mapping {
	m := &mapping{kind: kind, base: base, end: base + size, memory: memory, made: d.tick()}
	d.mappings.set(m.base, m.end, m)
	return m
}

// mappingAt returns the mapping of the given kind that starts at base, or nil.
func (d *Driver) mappingAt(base int64, kind mappingKind) *mapping {
	if s, ok := d.mappings.at(base); ok && s.start == base && s.value.kind == kind {
		return s.value
	}
	return nil
}

func (d *Driver) removeMapping(method string, m *mapping) {
	for _, user := range m.users {
		if !user.seen() {
			d.report(ErrInUse, "%s of %d bytes at %#x, but the host has not seen the end of the %v", method, m.end-m.base, m.base, user)
			break
		}
	}
	d.mappings.remove(span[*mapping]{start: m.base, end: m.end})
	d.letGo(m.memory)
}

// waitAndRemove removes a mapping after the work that is now on devs.
func (d *Driver) waitAndRemove(method string, m *mapping, devs ...*device) error {
	if err := d.drain(devs...); err != nil {
		return err
	}
	if d.mappingAt(m.base, m.kind) != m { // another goroutine freed it during the wait
		return cuda.ErrInvalidValue
	}
	d.removeMapping(method, m)
	return nil
}

// currentOutsideCapture is current, for calls that captures forbid.
func (d *Driver) currentOutsideCapture(tid uint64) (*device, error) {
	dev, err := d.current(tid)
	if err != nil {
		return nil, err
	}
	return dev, d.checkUnsafeCall()
}

// MemGetInfo implements [cuda.Memory].
func (d *Driver) MemGetInfo() (free, total int64, err error) {
	err = doTo(d, "MemGetInfo", d.current, threadID(), func(dev *device) error {
		free, total = d.config.Memory-dev.used, d.config.Memory
		if d.config.Integrated {
			free = max(0, free-d.config.PageCache)
		}
		return nil
	})
	return free, total, err
}

// MemAlloc implements [cuda.Memory]. From 2 MiB up, it takes whole pages.
func (d *Driver) MemAlloc(size int64) (cuda.DevicePtr, error) {
	return getFrom(d, "MemAlloc", d.currentOutsideCapture, threadID(), func(dev *device) (cuda.DevicePtr, error) {
		unit := int64(plainAlignment)
		switch {
		case size <= 0:
			return 0, cuda.ErrInvalidValue
		case size > d.config.Memory:
			return 0, cuda.ErrOutOfMemory
		case size >= granularity:
			unit = granularity
		}
		memory := &physical{size: roundUp(size, unit), device: dev, holders: 1}
		if !d.makeResident(memory) {
			return 0, cuda.ErrOutOfMemory
		}
		base, err := d.addresses.take(memory.size, unit, plain)
		if err != nil {
			d.letGo(memory)
			return 0, err
		}
		d.addMapping(plain, base, size, memory)
		d.usage.PlainAllocs++
		return cuda.DevicePtr(base), nil
	})
}

// MemFree implements [cuda.Memory]. It waits for the streams of p's device.
func (d *Driver) MemFree(p cuda.DevicePtr) error {
	return doTo(d, "MemFree", d.currentOutsideCapture, threadID(), func(*device) error {
		if m := d.mappingAt(int64(p), managed); m != nil {
			return d.freeManaged(m)
		}
		m := d.mappingAt(int64(p), plain)
		if m == nil {
			return cuda.ErrInvalidValue
		}
		if err := d.waitAndRemove("MemFree", m, m.memory.device); err != nil {
			return err
		}
		d.addresses.free(m.base, m.base+m.memory.size)
		d.usage.PlainAllocs--
		return nil
	})
}

// IpcGetMemHandle implements [cuda.Memory].
func (d *Driver) IpcGetMemHandle(p cuda.DevicePtr) (cuda.IPCHandle, error) {
	return getFrom(d, "IpcGetMemHandle", d.current, threadID(), func(*device) (h cuda.IPCHandle, err error) {
		s, ok := d.mappings.at(int64(p))
		if !ok || s.value.kind != plain {
			return h, cuda.ErrInvalidValue
		}
		binary.LittleEndian.PutUint64(h[:], uint64(s.start))
		binary.LittleEndian.PutUint64(h[8:], uint64(s.value.made))
		return h, nil
	})
}

// IpcOpenMemHandle implements [cuda.Memory]. It always fails, since a process
// cannot open its own handles.
func (d *Driver) IpcOpenMemHandle(h cuda.IPCHandle) (cuda.DevicePtr, error) {
	return getFrom(d, "IpcOpenMemHandle", d.current, threadID(), func(*device) (cuda.DevicePtr, error) {
		if d.mappingAt(int64(binary.LittleEndian.Uint64(h[:])), plain) == nil {
			return 0, cuda.ErrInvalidValue
		}
		return 0, cuda.ErrInvalidContext
	})
}

// IpcCloseMemHandle implements [cuda.Memory]. It always fails, since no handle
// can be open.
func (d *Driver) IpcCloseMemHandle(cuda.DevicePtr) error {
	return doTo(d, "IpcCloseMemHandle", d.current, threadID(), func(*device) error { return cuda.ErrInvalidValue })
}

func hostAddress(p unsafe.Pointer) int64 { return int64(uintptr(p)) }

func (d *Driver) pin(kind mappingKind, data []byte) {
	size := int64(len(data))
	d.addMapping(kind, hostAddress(unsafe.Pointer(&data[0])), size, &physical{size: size, holders: 1, host: data})
	d.usage.HostBytes += size
}

func newHostPages(size int64) ([]byte, error) {
	if size <= 0 {
		return nil, cuda.ErrInvalidValue
	}
	data, err := allocHostPages(int(size))
	if err != nil {
		return nil, cuda.ErrOutOfMemory
	}
	return data, nil
}

// MemHostAlloc implements [cuda.HostMemory]. Pages cost nothing until touched.
func (d *Driver) MemHostAlloc(size int64) (unsafe.Pointer, error) {
	return getFrom(d, "MemHostAlloc", d.currentOutsideCapture, threadID(), func(*device) (unsafe.Pointer, error) {
		data, err := newHostPages(size)
		if err != nil {
			return nil, err
		}
		d.pin(pinned, data)
		d.usage.HostAllocs++
		return unsafe.Pointer(&data[0]), nil
	})
}

// MemFreeHost implements [cuda.HostMemory].
func (d *Driver) MemFreeHost(p unsafe.Pointer) error {
	return doTo(d, "MemFreeHost", d.currentOutsideCapture, threadID(), func(*device) error {
		m := d.mappingAt(hostAddress(p), pinned)
		if m == nil {
			return cuda.ErrInvalidValue
		}
		if err := d.waitAndRemove("MemFreeHost", m, d.devices...); err != nil {
			return err
		}
		d.usage.HostAllocs--
		d.usage.HostBytes -= m.memory.size
		if freeHostPages(m.memory.host) != nil {
			return cuda.ErrUnknown
		}
		return nil
	})
}

// MemHostRegister implements [cuda.HostMemory].
func (d *Driver) MemHostRegister(p unsafe.Pointer, size int64) error {
	return d.register("MemHostRegister", p, size, false)
}

// MemHostRegisterReadOnly implements [cuda.HostMemory]. Work that writes the memory is a bad access.
func (d *Driver) MemHostRegisterReadOnly(p unsafe.Pointer, size int64) error {
	return d.register("MemHostRegisterReadOnly", p, size, true)
}

func (d *Driver) register(method string, p unsafe.Pointer, size int64, readOnly bool) error {
	return doTo(d, method, d.currentOutsideCapture, threadID(), func(*device) error {
		if p == nil || size <= 0 || size > lowestAddress {
			return cuda.ErrInvalidValue
		}
		if d.mappings.overlapping(nil, hostAddress(p), hostAddress(p)+size) != nil {
			return errAlreadyRegistered
		}
		d.pin(registered, unsafe.Slice((*byte)(p), size))
		d.mappingAt(hostAddress(p), registered).readOnly = readOnly
		d.usage.HostRegistrations++
		return nil
	})
}

// MemHostUnregister implements [cuda.HostMemory].
func (d *Driver) MemHostUnregister(p unsafe.Pointer) error {
	return doTo(d, "MemHostUnregister", d.currentOutsideCapture, threadID(), func(*device) error {
		m := d.mappingAt(hostAddress(p), registered)
		if m == nil {
			return errNotRegistered
		}
		if err := d.waitAndRemove("MemHostUnregister", m, d.devices...); err != nil {
			return err
		}
		d.usage.HostRegistrations--
		d.usage.HostBytes -= m.memory.size
		return nil
	})
}
