package heap

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/pages"
)

// connect gets the context and learns what the device can do.
func (h *Heap) connect() (err error) {
	if h.device.Context = h.config.Context; h.device.Context == 0 {
		if h.device.Context, err = h.retain(h.config.Device); err != nil {
			return err
		}
	}
	if err := h.device.Do(h.describe); err != nil {
		return err
	}
	for _, peer := range h.config.Peers {
		if err := h.admitPeer(peer); err != nil {
			return fmt.Errorf("peer %d: %w", peer, err)
		}
	}
	return nil
}

func (h *Heap) retain(dev cuda.Device) (cuda.Context, error) {
	ctx, err := h.config.Driver.DevicePrimaryCtxRetain(dev)
	if err == nil {
		h.retained = append(h.retained, dev)
	}
	return ctx, err
}

func (h *Heap) describe() error {
	d, dev := h.config.Driver, h.config.Device
	actual, err := d.CtxGetDevice()
	if err == nil && actual != dev {
		return fmt.Errorf("%w: the context is on device %d", fault.ErrInvalid, actual)
	}
	var errs [5]error
	var virtual int
	h.info.Index = int(dev)
	h.info.Name, errs[0] = d.DeviceGetName(dev)
	h.info.Total, errs[1] = d.DeviceTotalMem(dev)
	h.uuid, errs[2] = d.DeviceGetUUID(dev)
	h.leases.least, h.leases.greatest, errs[3] = d.CtxGetStreamPriorityRange()
	virtual, errs[4] = d.DeviceGetAttribute(cuda.AttrVirtualMemoryManagementSupported, dev)
	if err = errors.Join(err, errors.Join(errs[:]...)); err != nil || virtual == 0 {
		return err
	}
	granularity, err := d.MemGetAllocationGranularity(dev)
	h.store.Paged = granularity > 0 && pages.UnitSize%granularity == 0
	return err
}

// admitPeer lets a peer reach plain segments. Pages get their access as they
// are mapped.
func (h *Heap) admitPeer(peer cuda.Device) error {
	d := h.config.Driver
	switch ok, err := d.DeviceCanAccessPeer(peer, h.config.Device); {
	case err != nil:
		return err
	case !ok:
		return fmt.Errorf("%w: it cannot access this device's memory", fault.ErrUnsupported)
	}
	ctx, err := h.retain(peer)
	if err != nil {
		return err
	}
	thread, err := cuda.Enter(d, ctx)
	if err != nil {
		return err
	}
	if err = d.CtxEnablePeerAccess(h.device.Context); errors.Is(err, cuda.ErrPeerAccessAlreadyEnabled) {
		err = nil
	}
	return errors.Join(err, thread.Leave())
}

func (h *Heap) disconnect() (err error) {
	for _, dev := range h.retained {
		// As in Device.Undo, but there may be no context to enter.
		if h.config.Driver.DevicePrimaryCtxRelease(dev) != nil {
			err = errors.Join(err, h.config.Driver.DevicePrimaryCtxRelease(dev))
		}
	}
	return err
}
