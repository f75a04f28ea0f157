package sim

import (
	"cmp"
	"slices"
	"unsafe"

	"github.com/gpumem/gpumem/cuda"
)

// adviceKey names one thing that is remembered about each page of managed memory.
type adviceKey struct {
	attribute cuda.RangeAttribute
	device    cuda.Device // only for RangeAccessedBy
}

// unset is a key's value before any advice.
func (k adviceKey) unset() int {
	if k.attribute == cuda.RangeReadMostly {
		return 0
	}
	return int(cuda.DeviceInvalid)
}

// managedRange is whole host pages of one managed allocation.
type managedRange struct {
	*mapping
	start, end int64
}

func (d *Driver) managedRange(p cuda.DevicePtr, size int64) (managedRange, error) {
	start := int64(p)
	s, ok := d.mappings.at(start)
	if !ok || s.value.kind != managed || size <= 0 || size > s.end-start {
		return managedRange{}, cuda.ErrInvalidValue
	}
	return managedRange{s.value, start - start%hostPage, roundUp(start+size, hostPage)}, nil
}

func (r managedRange) set(key adviceKey, value int) {
	if r.advice[key] == nil {
		r.advice[key] = new(spans[int])
	}
	r.advice[key].set(r.start, r.end, value)
}

// get returns the value that all the pages have, or else the unset one.
func (r managedRange) get(key adviceKey) int {
	if r.advice[key] == nil {
		return key.unset()
	}
	parts := r.advice[key].cover(nil, r.start, r.end, key.unset())
	if slices.ContainsFunc(parts, func(s span[int]) bool { return s.value != parts[0].value }) {
		return key.unset()
	}
	return parts[0].value
}

// checkLocation refuses a place that managed memory cannot be sent to.
func (d *Driver) checkLocation(id cuda.Device) error {
	if id == cuda.DeviceCPU {
		return nil
	}
	if d.config.NoConcurrentManagedAccess {
		return cuda.ErrInvalidDevice
	}
	_, err := d.device(id)
	return err
}

// MemAllocManaged implements [cuda.ManagedMemory]. The memory stays on the host,
// which can use it at its address, and takes nothing from the device.
func (d *Driver) MemAllocManaged(size int64) (cuda.DevicePtr, error) {
	return getFrom(d, "MemAllocManaged", d.currentOutsideCapture, threadID(), func(*device) (cuda.DevicePtr, error) {
		if d.config.NoManagedMemory {
			return 0, cuda.ErrNotSupported
		}
		data, err := newHostPages(size)
		if err != nil {
			return 0, err
		}
		m := d.addMapping(managed, hostAddress(unsafe.Pointer(&data[0])), size, &physical{size: size, holders: 1, host: data})
		m.advice = map[adviceKey]*spans[int]{}
		d.usage.ManagedAllocs++
		d.usage.ManagedBytes += size
		return cuda.DevicePtr(m.base), nil
	})
}

func (d *Driver) freeManaged(m *mapping) error {
	if err := d.waitAndRemove("MemFree", m, d.devices...); err != nil {
		return err
	}
	d.usage.ManagedAllocs--
	d.usage.ManagedBytes -= m.memory.size
	if freeHostPages(m.memory.host) != nil {
		return cuda.ErrUnknown
	}
	return nil
}

// MemPrefetchAsync implements [cuda.ManagedMemory]. It takes its turn in the
// stream and races with nothing. It breaks a capture.
func (d *Driver) MemPrefetchAsync(p cuda.DevicePtr, size int64, id cuda.Device, handle cuda.Stream) error {
	const method = "MemPrefetchAsync"
	return doTo(d, method, d.streamInContext, handle, func(s *stream) error {
		r, err := d.managedRange(p, size)
		if d.config.NoConcurrentManagedAccess {
			err = cuda.ErrInvalidDevice
		}
		if err := cmp.Or(err, d.checkLocation(id)); err != nil {
			return err
		}
		if err := d.prepareUncaptured(s); err != nil {
			return err
		}
		r.set(adviceKey{attribute: cuda.RangeLastPrefetchLocation}, int(id))
		return d.submit(s, declaredTask(method, cuda.NodeEmpty, nil))
	})
}

// MemAdvise implements [cuda.ManagedMemory]. Advice is remembered and changes nothing.
func (d *Driver) MemAdvise(p cuda.DevicePtr, size int64, advice cuda.Advice, id cuda.Device) error {
	return doTo(d, "MemAdvise", d.current, threadID(), func(*device) error {
		r, err := d.managedRange(p, size)
		if err != nil {
			return err
		}
		var key adviceKey
		value := int(id)
		switch advice {
		case cuda.AdviseReadMostly, cuda.AdviseUnsetReadMostly:
			key, value = adviceKey{attribute: cuda.RangeReadMostly}, flag(advice == cuda.AdviseReadMostly)
		case cuda.AdvisePreferredLocation:
			key, err = adviceKey{attribute: cuda.RangePreferredLocation}, d.checkLocation(id)
		case cuda.AdviseUnsetPreferredLocation:
			key, value = adviceKey{attribute: cuda.RangePreferredLocation}, int(cuda.DeviceInvalid)
		case cuda.AdviseAccessedBy:
			key, err = adviceKey{cuda.RangeAccessedBy, id}, d.checkLocation(id)
		case cuda.AdviseUnsetAccessedBy:
			key, value, err = adviceKey{cuda.RangeAccessedBy, id}, int(cuda.DeviceInvalid), d.checkLocation(id)
		default:
			err = cuda.ErrInvalidValue
		}
		if err == nil {
			r.set(key, value)
		}
		return err
	})
}

// MemRangeGetAttribute implements [cuda.ManagedMemory].
func (d *Driver) MemRangeGetAttribute(attr cuda.RangeAttribute, p cuda.DevicePtr, size int64) (int, error) {
	return get(d, "MemRangeGetAttribute", func() (int, error) {
		r, err := d.managedRange(p, size)
		if err != nil || attr < cuda.RangeReadMostly || attr > cuda.RangeLastPrefetchLocation {
			return 0, cuda.ErrInvalidValue
		}
		if attr != cuda.RangeAccessedBy {
			return r.get(adviceKey{attribute: attr}), nil
		}
		for id := cuda.DeviceCPU; int(id) < len(d.devices); id++ {
			if r.get(adviceKey{attr, id}) == int(id) {
				return int(id), nil
			}
		}
		return int(cuda.DeviceInvalid), nil
	})
}
