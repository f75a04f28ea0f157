package sim

import (
	"cmp"

	"github.com/gpumem/gpumem/cuda"
)

// doVirtual is do for the virtual memory calls, which need no context.
func (d *Driver) doVirtual(method string, body func() error) error {
	return d.do(method, func() error {
		if d.config.NoVirtualMemory {
			return cuda.ErrNotSupported
		}
		return body()
	})
}

// reserved reports whether a range lies inside one reservation.
func (d *Driver) reserved(start, size int64) bool {
	r, ok := d.addresses.ranges.at(start)
	return ok && r.value == virtual && size > 0 && size <= r.end-start
}

// wholeMappings returns the mappings that tile a range exactly.
func (d *Driver) wholeMappings(p cuda.DevicePtr, size int64) ([]span[*mapping], error) {
	start := int64(p)
	if !d.reserved(start, size) {
		return nil, cuda.ErrInvalidValue
	}
	run := d.mappings.cover(nil, start, start+size, nil)
	for _, s := range run {
		if m := s.value; m == nil || m.base != s.start || m.end != s.end {
			return nil, cuda.ErrInvalidValue
		}
	}
	return run, nil
}

// MemGetAllocationGranularity implements [cuda.VirtualMemory].
func (d *Driver) MemGetAllocationGranularity(id cuda.Device) (size int64, err error) {
	err = d.doVirtual("MemGetAllocationGranularity", func() error {
		if _, err = d.device(id); err == nil {
			size = granularity
		}
		return err
	})
	return size, err
}

// MemAddressReserve implements [cuda.VirtualMemory].
func (d *Driver) MemAddressReserve(size, alignment int64) (p cuda.DevicePtr, err error) {
	err = d.doVirtual("MemAddressReserve", func() error {
		if size <= 0 || size%hostPage != 0 || alignment < 0 || alignment&(alignment-1) != 0 {
			return cuda.ErrInvalidValue
		}
		if most := d.config.MaxReservation; most > 0 && size > most || size > d.config.AddressSpace-d.usage.AddressBytes {
			return cuda.ErrOutOfMemory
		}
		start, err := d.addresses.take(size, max(alignment, granularity), virtual)
		if err != nil {
			return err
		}
		p = cuda.DevicePtr(start)
		d.usage.Reservations++
		d.usage.AddressBytes += size
		return nil
	})
	return p, err
}

// MemAddressFree implements [cuda.VirtualMemory].
func (d *Driver) MemAddressFree(p cuda.DevicePtr, size int64) error {
	return d.doVirtual("MemAddressFree", func() error {
		r, ok := d.addresses.ranges.at(int64(p))
		if !ok || r != (span[mappingKind]{int64(p), int64(p) + size, virtual}) || d.mappings.overlapping(nil, r.start, r.end) != nil {
			return cuda.ErrInvalidValue
		}
		d.addresses.free(r.start, r.end)
		d.usage.Reservations--
		d.usage.AddressBytes -= size
		return nil
	})
}

// MemCreate implements [cuda.VirtualMemory].
func (d *Driver) MemCreate(size int64, id cuda.Device) (cuda.MemHandle, error) {
	return d.MemCreateWithOptions(size, id, cuda.MemOptions{})
}

// MemCreateWithOptions implements [cuda.VirtualMemory]. It is the same driver
// call as MemCreate, and is counted, hooked and failed under that name.
func (d *Driver) MemCreateWithOptions(size int64, id cuda.Device, options cuda.MemOptions) (h cuda.MemHandle, err error) {
	err = d.doVirtual("MemCreate", func() error {
		dev, err := d.device(id)
		if err != nil {
			return err
		}
		if size <= 0 || size%granularity != 0 || options.HostNode != 0 {
			return cuda.ErrInvalidValue
		}
		if options.OnHost && d.config.NoHostPages || options.RDMA && d.config.NoRDMA || options.Exportable && !d.canExport() {
			return cuda.ErrNotSupported
		}
		memory := &physical{size: size, device: dev, holders: 1, options: options}
		if err := d.residentAfter("MemCreate", memory); err != nil {
			return err
		}
		h = cuda.MemHandle(d.newHandle())
		d.pages[h] = memory
		return nil
	})
	return h, err
}

// residentAfter takes p's memory from its device, if method is the call that does so.
func (d *Driver) residentAfter(method string, p *physical) error {
	switch {
	case method != cmp.Or(d.config.NotReadyFrom, "MemCreate") || d.makeResident(p):
		return nil
	case d.config.NotReadyFrom == "":
		return cuda.ErrOutOfMemory
	}
	return cuda.ErrNotReady
}

// doWaiting is doVirtual for the calls that may wait for the device.
func (d *Driver) doWaiting(method string, body func() error) error {
	return d.doVirtual(method, func() error {
		if d.config.MappingWaits {
			if err := d.drain(d.devices...); err != nil {
				return err
			}
		}
		return body()
	})
}

// MemRelease implements [cuda.VirtualMemory]. The memory lasts while it is mapped.
func (d *Driver) MemRelease(h cuda.MemHandle) error {
	return d.doVirtual("MemRelease", func() error {
		memory, err := lookUp(d.pages, h, cuda.ErrInvalidValue)
		if err == nil {
			delete(d.pages, h)
			d.letGo(memory)
		}
		return err
	})
}

// MemMap implements [cuda.VirtualMemory].
func (d *Driver) MemMap(p cuda.DevicePtr, size int64, h cuda.MemHandle) error {
	return d.doVirtual("MemMap", func() error {
		memory, start := d.pages[h], int64(p)
		if memory == nil || start%granularity != 0 || size%granularity != 0 ||
			!d.reserved(start, size) || d.mappings.overlapping(nil, start, start+size) != nil {
			return cuda.ErrInvalidValue
		}
		if size != memory.size {
			return cuda.ErrNotSupported
		}
		if err := d.residentAfter("MemMap", memory); err != nil {
			return err
		}
		memory.holders++
		d.addMapping(virtual, start, size, memory).opened = make([]moment, len(d.devices))
		d.usage.Mappings++
		return nil
	})
}

// MemSetAccess implements [cuda.VirtualMemory].
func (d *Driver) MemSetAccess(p cuda.DevicePtr, size int64, devs []cuda.Device) error {
	return d.doWaiting("MemSetAccess", func() error {
		run, err := d.wholeMappings(p, size)
		if err != nil || len(devs) == 0 {
			return cuda.ErrInvalidValue
		}
		for _, id := range devs {
			if _, err := d.device(id); err != nil {
				return err
			}
		}
		for _, s := range run {
			if err := d.residentAfter("MemSetAccess", s.value.memory); err != nil {
				return err
			}
		}
		for _, s := range run {
			for _, id := range devs {
				if s.value.opened[id] == 0 {
					s.value.opened[id] = d.tick()
				}
			}
		}
		return nil
	})
}

// MemUnmap implements [cuda.VirtualMemory].
func (d *Driver) MemUnmap(p cuda.DevicePtr, size int64) error {
	return d.doWaiting("MemUnmap", func() error {
		run, err := d.wholeMappings(p, size)
		for _, s := range run {
			d.removeMapping("MemUnmap", s.value)
			d.usage.Mappings--
		}
		return err
	})
}
