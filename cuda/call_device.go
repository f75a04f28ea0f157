package cuda

import "bytes"

func (d *driver) DriverGetVersion() (int, error) { return widen(get[int32](d.cu.DriverGetVersion)) }

func (d *driver) DeviceGetCount() (int, error) { return widen(get[int32](d.cu.DeviceGetCount)) }

func (d *driver) DeviceGetName(dev Device) (string, error) {
	const capacity = 256
	text, err := get[[capacity]byte](d.cu.DeviceGetName, capacity, uintptr(dev))
	name, _, _ := bytes.Cut(text[:], []byte{0})
	return string(name), err
}

func (d *driver) DeviceGetUUID(dev Device) (UUID, error) {
	return get[UUID](d.cu.DeviceGetUuid, uintptr(dev))
}

func (d *driver) DeviceTotalMem(dev Device) (int64, error) {
	return get[int64](d.cu.DeviceTotalMem, uintptr(dev))
}

func (d *driver) DeviceGetAttribute(attr Attribute, dev Device) (int, error) {
	return widen(get[int32](d.cu.DeviceGetAttribute, uintptr(attr), uintptr(dev)))
}

func (d *driver) DeviceCanAccessPeer(dev, peer Device) (bool, error) {
	can, err := get[int32](d.cu.DeviceCanAccessPeer, uintptr(dev), uintptr(peer))
	return can != 0, err
}

func (d *driver) DevicePrimaryCtxRetain(dev Device) (Context, error) {
	return get[Context](d.cu.DevicePrimaryCtxRetain, uintptr(dev))
}

func (d *driver) DevicePrimaryCtxRelease(dev Device) error {
	return call(d.cu.DevicePrimaryCtxRelease, uintptr(dev))
}

func (d *driver) CtxGetCurrent() (Context, error) { return get[Context](d.cu.CtxGetCurrent) }

func (d *driver) CtxSetCurrent(ctx Context) error { return call(d.cu.CtxSetCurrent, uintptr(ctx)) }

func (d *driver) CtxGetDevice() (Device, error) { return get[Device](d.cu.CtxGetDevice) }

func (d *driver) CtxEnablePeerAccess(peer Context) error {
	return call(d.cu.CtxEnablePeerAccess, uintptr(peer), 0)
}

func (d *driver) CtxGetStreamPriorityRange() (least, greatest int, err error) {
	priorities, err := getPair[int32](d.cu.CtxGetStreamPriorityRange)
	return int(priorities[0]), int(priorities[1]), err
}

func (d *driver) CtxSynchronize() error { return call(d.cu.CtxSynchronize) }

func (d *driver) CtxRecordEvent(ctx Context, e Event) error {
	return call(d.cu.CtxRecordEvent, uintptr(ctx), uintptr(e))
}

func (d *driver) CtxWaitEvent(ctx Context, e Event) error {
	return call(d.cu.CtxWaitEvent, uintptr(ctx), uintptr(e))
}

func (d *driver) ThreadExchangeStreamCaptureMode(mode CaptureMode) (CaptureMode, error) {
	f := newFrame()
	defer f.release()
	exchanged := local(f, mode)
	return output(exchanged, f.call(d.cu.ThreadExchangeStreamCaptureMode, addr(exchanged)))
}
