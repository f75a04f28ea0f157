package sim

import (
	"slices"

	"github.com/gpumem/gpumem/cuda"
)

// device is a GPU together with its primary context, the only one it has.
type device struct {
	id        cuda.Device
	context   cuda.Context
	retains   int
	used      int64
	peers     []*device // whose plain memory this one may use
	legacy    *stream
	perThread map[uint64]*stream
	streams   []*stream // with destroyed ones, until the host sees them finish
	barrier   point     // what CtxWaitEvent has made all later work wait for
}

// thread is the state of one OS thread.
type thread struct {
	device *device
	mode   cuda.CaptureMode
}

// The range of stream priorities.
const leastPriority, greatestPriority = 0, -5

func (d *Driver) device(id cuda.Device) (*device, error) {
	if id < 0 || int(id) >= len(d.devices) {
		return nil, cuda.ErrInvalidDevice
	}
	return d.devices[id], nil
}

func (d *Driver) context(ctx cuda.Context) (*device, error) {
	for _, dev := range d.devices {
		if dev.context == ctx {
			return dev, nil
		}
	}
	return nil, cuda.ErrInvalidContext
}

// current returns the device whose context is current on a thread.
func (d *Driver) current(tid uint64) (*device, error) {
	dev := d.threads[tid].device
	if dev == nil {
		return nil, cuda.ErrInvalidContext
	}
	return dev, dev.alive()
}

func (dev *device) alive() error {
	if dev.retains == 0 {
		return errContextDestroyed
	}
	return nil
}

// changeThread edits the calling thread's state.
func (d *Driver) changeThread(change func(*thread)) {
	tid := threadID()
	t := d.threads[tid]
	change(&t)
	if t == (thread{}) {
		delete(d.threads, tid)
	} else {
		d.threads[tid] = t
	}
}

// DriverGetVersion implements [cuda.Devices].
func (d *Driver) DriverGetVersion() (int, error) {
	return get(d, "DriverGetVersion", func() (int, error) { return d.config.Version, nil })
}

// DeviceGetCount implements [cuda.Devices].
func (d *Driver) DeviceGetCount() (int, error) {
	return get(d, "DeviceGetCount", func() (int, error) { return len(d.devices), nil })
}

// DeviceGetName implements [cuda.Devices].
func (d *Driver) DeviceGetName(id cuda.Device) (string, error) {
	return getFrom(d, "DeviceGetName", d.device, id, func(*device) (string, error) { return "Simulated GPU", nil })
}

// DeviceGetUUID implements [cuda.Devices].
func (d *Driver) DeviceGetUUID(id cuda.Device) (cuda.UUID, error) {
	return getFrom(d, "DeviceGetUUID", d.device, id, func(*device) (cuda.UUID, error) {
		return cuda.UUID{'s', 'i', 'm', 14: byte(id >> 8), 15: byte(id)}, nil
	})
}

// DeviceTotalMem implements [cuda.Devices].
func (d *Driver) DeviceTotalMem(id cuda.Device) (int64, error) {
	return getFrom(d, "DeviceTotalMem", d.device, id, func(*device) (int64, error) { return d.config.Memory, nil })
}

// DeviceGetAttribute implements [cuda.Devices] for the attributes that package
// cuda names.
func (d *Driver) DeviceGetAttribute(attr cuda.Attribute, id cuda.Device) (int, error) {
	return getFrom(d, "DeviceGetAttribute", d.device, id, func(*device) (int, error) {
		return lookUp(map[cuda.Attribute]int{
			cuda.AttrMultiprocessorCount:               132,
			cuda.AttrComputeCapabilityMajor:            9,
			cuda.AttrComputeCapabilityMinor:            0,
			cuda.AttrCanUseHostPointerForRegisteredMem: flag(d.config.HostPointerForRegisteredMem),
			cuda.AttrVirtualMemoryManagementSupported:  flag(!d.config.NoVirtualMemory),
			cuda.AttrIntegrated:                        flag(d.config.Integrated),
			cuda.AttrVirtualMemoryRDMASupported:        flag(!d.config.NoVirtualMemory && !d.config.NoRDMA),
			cuda.AttrFileDescriptorSupported:           flag(d.canExport()),
			cuda.AttrHostNode:                          -1,
			cuda.AttrHostVirtualMemorySupported:        flag(!d.config.NoVirtualMemory),
			cuda.AttrManagedMemory:                     flag(!d.config.NoManagedMemory),
			cuda.AttrConcurrentManagedAccess:           flag(!d.config.NoManagedMemory && !d.config.NoConcurrentManagedAccess),
		}, attr, cuda.ErrInvalidValue)
	})
}

func flag(set bool) int {
	if set {
		return 1
	}
	return 0
}

// DeviceCanAccessPeer implements [cuda.Devices].
func (d *Driver) DeviceCanAccessPeer(id, peer cuda.Device) (bool, error) {
	return getFrom(d, "DeviceCanAccessPeer", d.device, id, func(*device) (bool, error) {
		_, err := d.device(peer)
		return err == nil && id != peer, err
	})
}

// HostMemAvailable implements [cuda.Devices]. Only the host of an integrated GPU is simulated.
func (d *Driver) HostMemAvailable() (int64, error) {
	return get(d, "HostMemAvailable", func() (int64, error) {
		if !d.config.Integrated {
			return 0, cuda.ErrNotSupported
		}
		return d.config.Memory - d.devices[0].used, nil
	})
}

// DevicePrimaryCtxRetain implements [cuda.Contexts].
func (d *Driver) DevicePrimaryCtxRetain(id cuda.Device) (cuda.Context, error) {
	return getFrom(d, "DevicePrimaryCtxRetain", d.device, id, func(dev *device) (cuda.Context, error) {
		dev.retains++
		return dev.context, nil
	})
}

// DevicePrimaryCtxRelease implements [cuda.Contexts]. What the context still
// holds at its last release counts as leaked.
func (d *Driver) DevicePrimaryCtxRelease(id cuda.Device) error {
	return doTo(d, "DevicePrimaryCtxRelease", d.device, id, func(dev *device) error {
		if dev.retains == 0 {
			return cuda.ErrInvalidContext
		}
		dev.retains--
		return nil
	})
}

// CtxGetCurrent implements [cuda.Contexts].
func (d *Driver) CtxGetCurrent() (cuda.Context, error) {
	return get(d, "CtxGetCurrent", func() (cuda.Context, error) {
		if dev := d.threads[threadID()].device; dev != nil {
			return dev.context, nil
		}
		return 0, nil
	})
}

// CtxSetCurrent implements [cuda.Contexts].
func (d *Driver) CtxSetCurrent(ctx cuda.Context) error {
	return d.do("CtxSetCurrent", func() error {
		dev, err := d.context(ctx)
		if err != nil && ctx != 0 {
			return err
		}
		d.changeThread(func(t *thread) { t.device = dev })
		return nil
	})
}

// CtxGetDevice implements [cuda.Contexts].
func (d *Driver) CtxGetDevice() (cuda.Device, error) {
	return getFrom(d, "CtxGetDevice", d.current, threadID(), func(dev *device) (cuda.Device, error) { return dev.id, nil })
}

// CtxEnablePeerAccess implements [cuda.Contexts].
func (d *Driver) CtxEnablePeerAccess(ctx cuda.Context) error {
	return doTo(d, "CtxEnablePeerAccess", d.current, threadID(), func(dev *device) error {
		peer, err := d.context(ctx)
		switch {
		case err != nil:
			return err
		case peer == dev:
			return errPeerUnsupported
		case slices.Contains(dev.peers, peer):
			return cuda.ErrPeerAccessAlreadyEnabled
		}
		dev.peers = append(dev.peers, peer)
		return nil
	})
}

// CtxGetStreamPriorityRange implements [cuda.Contexts].
func (d *Driver) CtxGetStreamPriorityRange() (least, greatest int, err error) {
	err = doTo(d, "CtxGetStreamPriorityRange", d.current, threadID(), func(*device) error {
		least, greatest = leastPriority, greatestPriority
		return nil
	})
	return least, greatest, err
}

// CtxSynchronize implements [cuda.Contexts].
func (d *Driver) CtxSynchronize() error {
	return doTo(d, "CtxSynchronize", d.current, threadID(), func(dev *device) error {
		if err := d.refuseCaptures(dev); err != nil {
			return err
		}
		return d.drain(dev)
	})
}

// refuseCaptures is for calls that concern all of a device's streams. If any is capturing, it breaks the
// capture and returns an error.
func (d *Driver) refuseCaptures(dev *device) error {
	if d.breakCaptures(func(c *capture) bool { return c.origin().device == dev }) {
		return cuda.ErrCaptureUnsupported
	}
	return nil
}

// onContextEvent does the checks that CtxRecordEvent and CtxWaitEvent share, and then runs body.
func (d *Driver) onContextEvent(method string, ctx cuda.Context, handle cuda.Event, body func(*device, *event) error) error {
	return doTo(d, method, d.context, ctx, func(dev *device) error {
		if d.config.Version < cuda.ContextEventsVersion {
			return cuda.ErrNotSupported
		}
		e, err := d.event(handle)
		if err == nil {
			err = d.refuseCaptures(dev)
		}
		if err != nil {
			return err
		}
		return body(dev, e)
	})
}

// joinPoints returns one point that follows all the given points. It is the end of a hidden stream that waits
// for each of them.
func (d *Driver) joinPoints(dev *device, points ...point) point {
	s := &stream{device: dev, lane: d.newLane()}
	for _, p := range points {
		s.await(p)
	}
	return s.point()
}

// CtxRecordEvent implements [cuda.Contexts].
func (d *Driver) CtxRecordEvent(ctx cuda.Context, handle cuda.Event) error {
	return d.onContextEvent("CtxRecordEvent", ctx, handle, func(dev *device, e *event) error {
		if e.device != dev {
			return cuda.ErrInvalidHandle
		}
		*e = event{device: dev, recorded: true, point: d.joinPoints(dev, dev.points()...)}
		return nil
	})
}

// CtxWaitEvent implements [cuda.Contexts].
func (d *Driver) CtxWaitEvent(ctx cuda.Context, handle cuda.Event) error {
	return d.onContextEvent("CtxWaitEvent", ctx, handle, func(dev *device, e *event) error {
		if e.capture != nil {
			return e.capture.refuse(cuda.ErrCaptureUnsupported)
		}
		dev.barrier = d.joinPoints(dev, dev.barrier, e.point)
		for _, s := range dev.streams {
			if !s.destroyed {
				s.await(e.point)
			}
		}
		return nil
	})
}

// ThreadExchangeStreamCaptureMode implements [cuda.Contexts].
func (d *Driver) ThreadExchangeStreamCaptureMode(mode cuda.CaptureMode) (cuda.CaptureMode, error) {
	return get(d, "ThreadExchangeStreamCaptureMode", func() (old cuda.CaptureMode, err error) {
		if !validMode(mode) {
			return 0, cuda.ErrInvalidValue
		}
		d.changeThread(func(t *thread) { old, t.mode = t.mode, mode })
		return old, nil
	})
}
