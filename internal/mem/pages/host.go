package pages

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
)

// ErrHostFull means that no more pages can be made in the host's memory.
var ErrHostFull = fmt.Errorf("%w: the host has no more pages to give", fault.ErrOutOfMemory)

// hostPages tracks the store's pages in the host's memory, to which buffers spill when the device
// is full. A host page is mapped at device addresses like any other page, but counts only towards
// the host limit. Each is one unit long: pinning memory takes far longer than mapping it, so larger
// pages would save little time.
type hostPages struct {
	limit   int64
	options cuda.MemOptions
	bytes   Counter
}

// OnHost reports whether the page is in the host's memory. For a suspended page, it reports where
// the page last was.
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

// KeepOnHost marks suspended pages as host pages again. It is for a failed wake, after [Store.Resume] had
// moved spilled pages to the device: the next wake may have no room for them there.
func KeepOnHost(pages []*Page) {
	for _, p := range pages {
		p.onHost = p.suspended()
	}
}

// SetHostLimit sets the most bytes that host pages may take, and 0 allows none. Lowering the limit
// does not release existing pages.
func (s *Store) SetHostLimit(bytes int64) error {
	if bytes > 0 && !s.host.options.OnHost {
		if err := s.tryHostPage(); err != nil {
			return fmt.Errorf("%w: device %d cannot spill to the host: %w", fault.ErrUnsupported, s.Device.Ordinal, err)
		}
	}
	s.host.limit = bytes
	return nil
}

// tryHostPage asks the driver for the options that make a host page, and tries them on one page.
// That also checks that the host's page granularity divides a unit.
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

// HostLimit returns the limit that [Store.SetHostLimit] set.
func (s *Store) HostLimit() int64 { return s.host.limit }

// HostBytes returns the count of the bytes in host pages.
func (s *Store) HostBytes() Counter { return s.host.bytes }

// HostSource is the [Source] of a store's host pages. It releases a page that is put back, rather
// than keep it spare.
type HostSource struct {
	*Store
	// Shut makes Take fail with ErrHostFull.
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

// ResumeOnHost gives host memory to suspended host pages: to all of them or, on an error, to none. It
// ignores the host limit, because lowering the limit during a sleep must not make the wake impossible.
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
