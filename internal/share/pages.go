package share

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
)

// Pages has the fields of alloc.Pages.
type Pages struct {
	Files        []*os.File
	Sizes        []int64
	Offset, Size int64
}

// Close closes every file.
func (p Pages) Close() (err error) {
	for _, file := range p.Files {
		err = errors.Join(err, file.Close())
	}
	return err
}

// ExportPages returns a file for each page under a buffer or a view.
func ExportPages(b heap.Buffer) (Pages, error) {
	exported := Pages{Size: b.Size()}
	err := withBuffer(b, func(st *heap.State, c *heap.Cache, i blocks.Index) error {
		device := b.Heap().Device
		if err := checkExportable(device, c); err != nil {
			return err
		}
		var under []*pages.Page
		under, exported.Offset = pagesUnder(st.HomeRange(), c, i, b)
		return device.Do(func() error { return exported.add(device, under) })
	})
	if err != nil {
		return Pages{}, errors.Join(err, exported.Close())
	}
	return exported, nil
}

// checkExportable refuses memory whose pages can change under a live buffer, since the
// importer would go on using the old ones.
func checkExportable(device *timeline.Device, c *heap.Cache) error {
	var reason string
	switch {
	case c.Whole:
		reason = "a plain segment has no pages to share: use Export"
	case !device.PageOptions.Exportable:
		reason = "this device cannot share pages by file descriptor, only plain segments such as those of cudaMalloc"
	case c.Role == heap.Elastic:
		reason = "an elastic buffer's pages come and go, so they cannot be shared"
	case c.Role.HasTenant():
		reason = "a graph's own memory cannot be shared: allocate the buffer before the capture"
	case c.Pool.Sleepable:
		reason = "a pool that can sleep gets new pages when it wakes, so they cannot be shared"
	default:
		return nil
	}
	return fmt.Errorf("%w: %s", fault.ErrUnsupported, reason)
}

// pagesUnder returns the pages that a view of block i touches, and where it starts in the
// first. Stitching joins whole pages, so the view is in one piece again wherever these
// pages lie side by side.
func pagesUnder(home *pages.Range, c *heap.Cache, i blocks.Index, view heap.Buffer) (under []*pages.Page, offset int64) {
	skip, left := int64(view.Addr()-c.At(i).Addr), view.Size()
	c.Backing(i, func(piece segments.Span) {
		skipped := min(skip, piece.Size)
		part := segments.Span{Addr: piece.Addr.Add(skipped), Size: min(left, piece.Size-skipped)}
		skip, left = skip-skipped, left-part.Size
		if part.Size == 0 {
			return
		}
		for b := range home.Under(part) {
			switch start := home.Span(b.Run()).Addr; {
			case under == nil:
				offset = int64(part.Addr - start)
			case start < part.Addr: // the previous piece ends in this page
				continue
			}
			under = append(under, b.Page)
		}
	})
	return under, offset
}

// add exports pages. The caller is inside the device's Do.
func (p *Pages) add(device *timeline.Device, all []*pages.Page) error {
	for _, page := range all {
		fd, err := device.Driver.MemExportToShareableHandle(page.Handle())
		if err != nil {
			return fmt.Errorf("gpumem: export page %d of %d, each of which takes a file descriptor: %w", len(p.Files)+1, len(all), err)
		}
		callWith(syscall.CloseOnExec, fd) // or an unrelated child would keep the memory
		p.Files, p.Sizes = append(p.Files, os.NewFile(uintptr(fd), "gpumem page")), append(p.Sizes, page.Size)
	}
	return nil
}

// callWith hides that a descriptor has another type on Windows.
func callWith[Descriptor ~int | ~uintptr](f func(Descriptor), fd int) { f(Descriptor(fd)) }

// total checks what another process sent, and returns the bytes of all its pages.
func (p Pages) total(granularity int64) (total int64, err error) {
	if len(p.Files) == 0 || len(p.Files) != len(p.Sizes) || slices.Contains(p.Files, nil) {
		return 0, fmt.Errorf("%w: there must be one file for each of at least one page, not %d files (nil or not) for %d sizes",
			fault.ErrInvalid, len(p.Files), len(p.Sizes))
	}
	for _, size := range p.Sizes {
		if size <= 0 || size%granularity != 0 || size > blocks.MaxSize-total {
			return 0, fmt.Errorf("%w: a page of %d bytes, after %d bytes of others", fault.ErrInvalid, size, total)
		}
		total += size
	}
	if p.Offset < 0 || p.Size <= 0 || p.Size > total-p.Offset {
		return 0, fmt.Errorf("%w: %d bytes at offset %d of pages that hold %d", fault.ErrInvalid, p.Size, p.Offset, total)
	}
	return total, nil
}

// OpenPages maps pages that another process exported, side by side at addresses of their own.
func (s *Imports) OpenPages(p Pages) (*Import, error) {
	m, device := &Import{set: s}, s.heap.Device
	return m, s.heap.Exclusive(func(*heap.State) error {
		if !device.PageOptions.Exportable {
			return fmt.Errorf("%w: this device cannot share pages by file descriptor", fault.ErrUnsupported)
		}
		total, err := p.total(device.Granularity)
		if err != nil {
			return err
		}
		if err := device.Do(func() error { return m.mapPages(device, p, total) }); err != nil {
			device.UndoAll(m.undo)
			return fmt.Errorf("gpumem: import pages: %w", err)
		}
		s.open[m] = struct{}{}
		return nil
	})
}

// mapPages leaves in m.undo what takes back its work, even if it fails.
func (m *Import) mapPages(device *timeline.Device, p Pages, total int64) (err error) {
	driver := device.Driver
	if m.Base, err = driver.MemAddressReserve(total, 0); err != nil {
		return err
	}
	unmap := func() error {
		if m.mapped == 0 {
			return nil
		}
		return driver.MemUnmap(m.Base, m.mapped)
	}
	m.undo = []func() error{unmap, func() error { return driver.MemAddressFree(m.Base, total) }}
	for i, file := range p.Files {
		if err := m.mapNext(device, file, p.Sizes[i]); err != nil {
			return fmt.Errorf("page %d of %d, of %d bytes: %w", i+1, len(p.Files), p.Sizes[i], err)
		}
	}
	return driver.MemSetAccess(m.Base, total, device.Access())
}

func (m *Import) mapNext(device *timeline.Device, file *os.File, size int64) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	var handle cuda.MemHandle
	closed := raw.Control(func(fd uintptr) { handle, err = device.Driver.MemImportFromShareableHandle(int(fd)) })
	if err := errors.Join(closed, err); err != nil {
		return err
	}
	defer device.Undo(func() error { return device.Driver.MemRelease(handle) }) // the mapping keeps the memory
	if err := device.Driver.MemMap(m.Base.Add(m.mapped), size, handle); err != nil {
		return err
	}
	m.mapped += size
	return nil
}
