package pages

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
)

// ErrHostFull means that no more pages can be had in the host's memory.
var ErrHostFull = fmt.Errorf("%w: the host has no more pages to give", fault.ErrOutOfMemory)

// hostPages are the store's pages in the host's memory, which the device can use at any address. They count
// towards no limit but their own. Each has one unit, since pinning a page takes far longer than mapping it.
type hostPages struct {
	limit   int64
	options cuda.MemOptions
	bytes   Counter
}

// OnHost reports whether the page is in the host's memory or, if it is suspended, was.
func (p *Page) OnHost() bool { return p.onHost }

// ByPlace divides pages by [Page.OnHost].
func ByPlace(all []*Page) (onDevice, onHost []*Page) {
	for _, p := range all {
		if p.onHost {
			onHost = append(onHost, p)
		} else {
			onDevice = append(onDevice, p)
		}
	}
	return onDevice, onHost
}

// HostOptions returns how to make a device's host pages, or why it can have none.
func HostOptions(driver cuda.Driver, device cuda.Device) (cuda.MemOptions, error) {
	if integrated, err := driver.DeviceGetAttribute(cuda.AttrIntegrated, device); err == nil && integrated != 0 {
		return cuda.MemOptions{}, fmt.Errorf("%w: device %d cannot spill, since its memory is the host's already", fault.ErrUnsupported, device)
	}
	options, err := cuda.HostMemOptions(driver, device, UnitSize)
	if err != nil {
		err = fmt.Errorf("%w: device %d cannot spill, since the driver or the container refuses pages in the host's memory: %w", fault.ErrUnsupported, device, err)
	}
	return options, err
}

// SetHostLimit changes the most host memory to take. 0 allows none. Pages that exist stay.
func (s *Store) SetHostLimit(bytes int64) error {
	if bytes > 0 && !s.host.options.OnHost {
		if !s.Paged {
			return fmt.Errorf("%w: spilling needs virtual memory, which the device lacks or the allocator was told not to use", fault.ErrUnsupported)
		}
		err := s.Device.Do(func() (err error) {
			s.host.options, err = HostOptions(s.Device.Driver, s.Device.Ordinal)
			return err
		})
		if err != nil {
			return err
		}
	}
	s.host.limit = bytes
	return nil
}

// HostLimit returns the most host memory to take.
func (s *Store) HostLimit() int64 { return s.host.limit }

// HostBytes returns the count of the bytes in host pages.
func (s *Store) HostBytes() Counter { return s.host.bytes }

// HostSource is the [Source] of a store's host pages. It keeps no spare ones.
type HostSource struct{ *Store }

// Take implements [Source].
func (s HostSource) Take(lengths []int64, _ int64) ([]*Page, error) {
	total := Sum(lengths)
	if s.host.bytes.Current+total > s.host.limit {
		return nil, ErrHostFull
	}
	pages := make([]*Page, total/UnitSize)
	for i := range pages {
		pages[i] = &Page{Size: UnitSize, onHost: true}
	}
	if err := s.ResumeOnHost(pages); err != nil {
		return nil, err
	}
	return pages, nil
}

// ResumeOnHost gives host memory to every one of some suspended host pages, or to none.
// It ignores the limit, since a lower one must not make the contents of sleeping buffers unreachable.
func (s *Store) ResumeOnHost(pages []*Page) error {
	if len(pages) == 0 {
		return nil
	}
	if err := AdmitOnHost(s.Device.Driver, int64(len(pages))*UnitSize); err != nil {
		return errors.Join(ErrHostFull, err)
	}
	err := s.Device.Do(func() error {
		for _, p := range pages {
			handle, err := s.Device.Driver.MemCreateWithOptions(UnitSize, s.Device.Ordinal, s.host.options)
			if err != nil {
				return err
			}
			p.handle, p.serial = handle, lastSerial.Add(1)
			s.host.bytes.Change(UnitSize)
		}
		return nil
	})
	if err != nil {
		s.Put(pages...)
	}
	if cuda.IsOutOfMemory(err) {
		return ErrHostFull
	}
	return driverError("create a page on the host", err)
}
