package timeline

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
)

// Properties are what Connect learns of a device.
type Properties struct {
	Name  string
	UUID  cuda.UUID
	Total int64
	// Integrated says that the device shares the host's memory.
	Integrated bool
	// Granularity is the smallest page, or 0 if the device has no virtual memory.
	Granularity int64
	// PageOptions are all the options that the device supports. Every page is created with them,
	// because they cannot be added later.
	PageOptions cuda.MemOptions
	// Lower priorities are more urgent.
	LeastPriority, GreatestPriority int
}

// Connect readies a new Device for use.
func (d *Device) Connect(peers []cuda.Device) error {
	d.access = append([]cuda.Device{d.Ordinal}, peers...)
	if err := d.connect(peers); err != nil {
		return errors.Join(fmt.Errorf("gpumem: open device %d: %w", d.Ordinal, err), d.Disconnect())
	}
	d.enrol()
	d.countWatchers()
	return nil
}

func (d *Device) connect(peers []cuda.Device) (err error) {
	if d.Context == 0 {
		if d.Context, err = d.retain(d.Ordinal); err != nil {
			return err
		}
	}
	if err := d.Do(d.describe); err != nil {
		return err
	}
	d.addContext(d.Context)
	for _, peer := range peers {
		if err := d.AdmitPeer(peer); err != nil {
			return fmt.Errorf("peer %d: %w", peer, err)
		}
	}
	return nil
}

func (d *Device) retain(dev cuda.Device) (cuda.Context, error) {
	ctx, err := d.Driver.DevicePrimaryCtxRetain(dev)
	if err == nil {
		d.mu.Lock()
		d.retained = append(d.retained, dev)
		d.mu.Unlock()
	}
	return ctx, err
}

func (d *Device) describe() error {
	driver, dev := d.Driver, d.Ordinal
	actual, err := driver.CtxGetDevice()
	if err == nil && actual != dev {
		return fmt.Errorf("%w: the context is on device %d", fault.ErrInvalid, actual)
	}
	var errs [6]error
	var virtual, integrated int
	d.Name, errs[0] = driver.DeviceGetName(dev)
	d.Total, errs[1] = driver.DeviceTotalMem(dev)
	d.UUID, errs[2] = driver.DeviceGetUUID(dev)
	d.LeastPriority, d.GreatestPriority, errs[3] = driver.CtxGetStreamPriorityRange()
	virtual, errs[4] = driver.DeviceGetAttribute(cuda.AttrVirtualMemoryManagementSupported, dev)
	integrated, errs[5] = driver.DeviceGetAttribute(cuda.AttrIntegrated, dev)
	d.Integrated = integrated != 0
	if err := errors.Join(err, errors.Join(errs[:]...)); err != nil || virtual == 0 {
		return err
	}
	if d.PageOptions, err = cuda.SupportedMemOptions(driver, dev); err != nil {
		return err
	}
	d.Granularity, err = driver.MemGetAllocationGranularity(dev)
	return err
}

// AdmitPeer lets a peer device access plain (cuMemAlloc) segments. Access to pages is granted
// separately, as they are mapped.
func (d *Device) AdmitPeer(peer cuda.Device) error {
	switch ok, err := d.Driver.DeviceCanAccessPeer(peer, d.Ordinal); {
	case err != nil:
		return err
	case !ok:
		return fmt.Errorf("%w: it cannot access this device's memory", fault.ErrUnsupported)
	}
	ctx, err := d.retain(peer)
	if err != nil {
		return err
	}
	thread, err := cuda.Enter(d.Driver, ctx)
	if err != nil {
		return err
	}
	if err = d.Driver.CtxEnablePeerAccess(d.Context); errors.Is(err, cuda.ErrPeerAccessAlreadyEnabled) {
		err = nil
	}
	if err == nil {
		d.addContext(ctx)
	}
	return errors.Join(err, thread.Leave())
}

// Access returns this device and the peers that may use its memory. The caller must not change it.
func (d *Device) Access() []cuda.Device {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.access
}

// AddAccess adds a peer to [Device.Access]. The caller has admitted the peer, and has granted it
// access to all pages that are mapped.
func (d *Device) AddAccess(peer cuda.Device) {
	d.mu.Lock()
	d.access = append(slices.Clip(d.access), peer)
	d.mu.Unlock()
	d.countWatchers()
}

// Disconnect lets go of the primary contexts that Connect took.
func (d *Device) Disconnect() (err error) {
	for _, dev := range d.retained {
		// Try twice, as Undo does. Undo itself cannot be used, since it needs a context to enter.
		if d.Driver.DevicePrimaryCtxRelease(dev) != nil {
			err = errors.Join(err, d.Driver.DevicePrimaryCtxRelease(dev))
		}
	}
	return err
}
