package share

import (
	"errors"
	"fmt"
	"iter"
	"os"
	"slices"

	"github.com/gpumem/gpumem/cuda"
)

// A buffer must be contiguous, so its imported pages are mapped side by side. The importer lays
// them out as the exporter has them, in a window: a range of addresses in this process that mirrors
// a range in the exporter. When two neighbouring buffers share a page, the second import thus finds
// that page already mapped.
//
// Imports, mappings, pages and windows are tied together by reference counts. An import holds a
// mapping of each of its pages, and a mapping holds its page and its window. Each is released with
// its last holder. The heap's lock guards them all.

// windowReach is the multiple to which a window's ends are rounded, so that the window has room for
// a buffer's neighbours.
const windowReach = 256 << 20

type pageID struct {
	exporter string
	serial   uint64
}

// A page is an exporter's page that the driver has imported into this process.
type page struct {
	id       pageID
	handle   cuda.MemHandle
	size     int64
	mappings int
}

// A mapping is a page at one place in a window.
type mapping struct {
	page    *page
	window  *window
	offset  int64
	imports int
}

func (m *mapping) addr() cuda.DevicePtr { return m.window.base.Add(m.offset) }

type window struct {
	exporter     string
	base, theirs cuda.DevicePtr // its start here, and in the exporter
	size, unit   int64
	units        []*mapping // nil where nothing is mapped
	mappings     int
}

func (w *window) under(offset, size int64) []*mapping {
	return w.units[offset/w.unit : (offset+size)/w.unit]
}

// fits reports whether each page of a layout is already in its place in the window, or could be
// mapped there. A different page can be in the way, if the exporter has replaced that page while an
// import of it is still open.
func (w *window) fits(l Layout, total int64) bool {
	if l.Start < w.theirs || total > w.size || uint64(l.Start-w.theirs) > uint64(w.size-total) {
		return false
	}
	offset := int64(l.Start - w.theirs)
	for i, size := range l.Sizes {
		for _, m := range w.under(offset, size) {
			if m != nil && (m.page.id.serial != l.Serials[i] || m.offset != offset || m.page.size != size) {
				return false
			}
		}
		offset += size
	}
	return true
}

// windowFor returns a window in which a layout fits, and creates one if there is none. The caller
// must call tidyWindow afterwards, in case the window stays empty.
func (s *Imports) windowFor(exporter string, l Layout, total, reach int64) (*window, error) {
	for _, w := range slices.Backward(s.windows[exporter]) {
		if w.fits(l, total) {
			return w, nil
		}
	}
	device, before := s.heap.Device, int64(uint64(l.Start)%uint64(reach))
	w := &window{exporter: exporter, theirs: l.Start.Add(-before), size: (before + total + reach - 1) / reach * reach, unit: device.Granularity}
	var err error
	if w.base, err = device.Driver.MemAddressReserve(w.size, 0); err != nil {
		return nil, err
	}
	w.units = make([]*mapping, w.size/w.unit)
	s.windows[exporter] = append(s.windows[exporter], w)
	return w, nil
}

// place maps a layout's pages for an import, and returns the address of the first page. files has a
// file for each page that is not imported yet. The caller is inside the device's Do, and lets go of
// m.mappings if place fails.
func (m *Import) place(exporter string, l Layout, total, reach int64, files []*os.File) (cuda.DevicePtr, error) {
	s, device := m.set, m.set.heap.Device
	w, err := s.windowFor(exporter, l, total, reach)
	if err != nil {
		return 0, err
	}
	defer s.tidyWindow(w)
	var fresh []*mapping
	start := int64(l.Start - w.theirs)
	for i, offset := 0, start; i < len(l.Sizes); i, offset = i+1, offset+l.Sizes[i] {
		held := w.under(offset, l.Sizes[i])[0]
		if held == nil {
			if held, err = s.mapPage(w, offset, l.Serials[i], l.Sizes[i], files[i]); err != nil {
				return 0, fmt.Errorf("page %d of %d, of %d bytes: %w", i+1, len(l.Sizes), l.Sizes[i], err)
			}
			fresh = append(fresh, held)
		}
		held.imports++
		m.mappings = append(m.mappings, held)
	}
	for addr, size := range runs(fresh) {
		if err := device.Driver.MemSetAccess(addr, size, device.Access()); err != nil {
			return 0, err
		}
	}
	return w.base.Add(start), nil
}

func (s *Imports) mapPage(w *window, offset int64, serial uint64, size int64, file *os.File) (*mapping, error) {
	device, id := s.heap.Device, pageID{w.exporter, serial}
	p := s.pages[id]
	if p == nil {
		raw, err := file.SyscallConn()
		if err != nil {
			return nil, err
		}
		p = &page{id: id, size: size}
		closed := raw.Control(func(fd uintptr) { p.handle, err = device.Driver.MemImportFromShareableHandle(int(fd)) })
		if err := errors.Join(closed, err); err != nil {
			return nil, err
		}
		s.pages[id] = p
	}
	if err := device.Driver.MemMap(w.base.Add(offset), size, p.handle); err != nil {
		s.tidyPage(p)
		return nil, err
	}
	m := &mapping{page: p, window: w, offset: offset}
	p.mappings++
	w.mappings++
	for i := range w.under(offset, size) {
		w.under(offset, size)[i] = m
	}
	return m, nil
}

// letGo ends one import's hold on its mappings. It releases the mappings, pages and windows that
// nothing holds any more.
func (s *Imports) letGo(mappings []*mapping) {
	var unused []*mapping
	for _, m := range mappings {
		if m.imports--; m.imports == 0 {
			unused = append(unused, m)
		}
	}
	for addr, size := range runs(unused) {
		s.heap.Device.Undo(func() error { return s.heap.Device.Driver.MemUnmap(addr, size) })
	}
	for _, m := range unused {
		clear(m.window.under(m.offset, m.page.size))
		m.page.mappings--
		m.window.mappings--
		s.tidyPage(m.page)
		s.tidyWindow(m.window)
	}
}

// tidyPage releases a page if it is mapped nowhere.
func (s *Imports) tidyPage(p *page) {
	if p.mappings == 0 {
		delete(s.pages, p.id)
		s.heap.Device.Undo(func() error { return s.heap.Device.Driver.MemRelease(p.handle) })
	}
}

// tidyWindow frees a window's addresses if nothing is mapped in it.
func (s *Imports) tidyWindow(w *window) {
	if w.mappings > 0 {
		return
	}
	s.windows[w.exporter] = slices.DeleteFunc(s.windows[w.exporter], func(other *window) bool { return other == w })
	if len(s.windows[w.exporter]) == 0 {
		delete(s.windows, w.exporter)
	}
	s.heap.Device.Undo(func() error { return s.heap.Device.Driver.MemAddressFree(w.base, w.size) })
}

// runs yields the address and size of each run of adjacent mappings, so that one driver call can
// handle a whole run. The mappings must be in address order.
func runs(mappings []*mapping) iter.Seq2[cuda.DevicePtr, int64] {
	return func(yield func(cuda.DevicePtr, int64) bool) {
		for i := 0; i < len(mappings); {
			addr, size := mappings[i].addr(), int64(0)
			for ; i < len(mappings) && mappings[i].addr() == addr.Add(size); i++ {
				size += mappings[i].page.size
			}
			if !yield(addr, size) {
				return
			}
		}
	}
}
