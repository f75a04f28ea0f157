package trace

import (
	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/cuda"
)

// meter counts the driver calls that take, map or give back device memory.
type meter struct {
	cuda.Driver
	calls atomic.Int64
}

func (m *meter) counted() cuda.Driver {
	m.calls.Inc()
	return m.Driver
}

func (m *meter) MemAlloc(size int64) (cuda.DevicePtr, error) { return m.counted().MemAlloc(size) }
func (m *meter) MemFree(p cuda.DevicePtr) error              { return m.counted().MemFree(p) }
func (m *meter) MemRelease(h cuda.MemHandle) error           { return m.counted().MemRelease(h) }

func (m *meter) MemAddressReserve(size, alignment int64) (cuda.DevicePtr, error) {
	return m.counted().MemAddressReserve(size, alignment)
}

func (m *meter) MemAddressFree(p cuda.DevicePtr, size int64) error {
	return m.counted().MemAddressFree(p, size)
}

func (m *meter) MemCreateWithOptions(size int64, dev cuda.Device, options cuda.MemOptions) (cuda.MemHandle, error) {
	return m.counted().MemCreateWithOptions(size, dev, options)
}

func (m *meter) MemMap(p cuda.DevicePtr, size int64, h cuda.MemHandle) error {
	return m.counted().MemMap(p, size, h)
}

func (m *meter) MemSetAccess(p cuda.DevicePtr, size int64, devs []cuda.Device) error {
	return m.counted().MemSetAccess(p, size, devs)
}

func (m *meter) MemUnmap(p cuda.DevicePtr, size int64) error { return m.counted().MemUnmap(p, size) }
