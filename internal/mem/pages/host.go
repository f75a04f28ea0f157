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

// KeepOnHost makes host pages again of those that [Store.Resume] had brought to the device, and that are suspended once more.
func KeepOnHost(pages []*Page) {
	for _, p := range pages {
		p.onHost = p.suspended()
	}
}

// SetHostLimit changes the most host memory to take. 0 allows none. Pages that exist stay.
func (s *Store) SetHostLimit(bytes int64) error {
	if bytes > 0 && !s.host.options.OnHost {
		if err := s.tryHostPage(); err != nil {
			return fmt.Errorf("%w: device %d cannot spill to the host: %w", fault.ErrUnsupported, s.Device.Ordinal, err)
		}
	}
	s.host.limit = bytes
	return nil
}

// tryHostPage learns how to make host pages, and makes one as a test. That also shows that a unit suits their granularity.
func (s *Store) tryHostPage() error {
	d := s.Device
	switch {
	case !s.Paged:
		return errors.New("that needs virtual memory, which the device lacks or the allocator was told not to use")
	case d.Integrated:
		return errors.New("its memory is the host's already")
	}
	var page cuda.MemHandle
	var options cuda.MemOptions
	err := d.Do(func() (err error) {
		if options, err = cuda.HostMemOptions(d.Driver, d.Ordinal); err == nil {
			page, err = d.Driver.MemCreateWithOptions(UnitSize, d.Ordinal, options)
		}
		return err
	})
	if page != 0 {
		d.Undo(func() error { return d.Driver.MemRelease(page) })
	}
	if err != nil {
		return fmt.Errorf("the driver or the container refuses pages in the host's memory: %w", err)
	}
	s.host.options = options
	return nil
}

// HostLimit returns the most host memory to take.
func (s *Store) HostLimit() int64 { return s.host.limit }

// HostBytes returns the count of the bytes in host pages.
func (s *Store) HostBytes() Counter { return s.host.bytes }

// HostSource is the [Source] of a store's host pages. It keeps no spare ones.
type HostSource struct {
	*Store
	// Shut makes it give none.
	Shut bool
}

// Take implements [Source].
func (s HostSource) Take(lengths []int64, _ int64) ([]*Page, error) {
	total := Sum(lengths)
	if s.Shut || s.host.bytes.Current+total > s.host.limit {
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
