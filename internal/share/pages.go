package share

import (
	"cmp"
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

// A Layout describes the pages under an exported buffer. It identifies each page, so an importer
// needs files only for the pages that it does not have open yet.
type Layout struct {
	Start        cuda.DevicePtr // the first page's address in the exporter, as mapped under the buffer
	Serials      []uint64       // identifies each page, for the life of the exporter's process
	Sizes        []int64
	Offset, Size int64
}

// Export returns the layout of a buffer or a view, and a file for each page whose index wanted accepts.
func Export(b heap.Buffer, wanted func(index int) bool) (l Layout, files []*os.File, err error) {
	err = withBuffer(b, func(st *heap.State, c *heap.Cache, i blocks.Index) error {
		device := b.Heap().Device
		if err := markShared(device, c, i); err != nil {
			return err
		}
		under, offset := pagesUnder(st.HomeRange(), c, i, b)
		l = Layout{Start: b.Addr().Add(-offset), Offset: offset, Size: b.Size()}
		for index, page := range under {
			l.Serials, l.Sizes = append(l.Serials, page.Serial()), append(l.Sizes, page.Size)
			if !wanted(index) {
				continue
			}
			file, err := fileOf(device, page)
			if err != nil {
				return fmt.Errorf("gpumem: export page %d of %d, each of which takes a file descriptor: %w", index+1, len(under), err)
			}
			files = append(files, file)
		}
		return nil
	})
	if err != nil {
		return Layout{}, nil, errors.Join(err, Pages{Files: files}.Close())
	}
	return l, files, nil
}

// Offer says that another process may import a buffer at any time, so that a sleep leaves its pages in place.
func Offer(b heap.Buffer) error {
	return withBuffer(b, func(_ *heap.State, c *heap.Cache, i blocks.Index) error { return markShared(b.Heap().Device, c, i) })
}

// markShared marks a block as shared. It refuses memory whose pages can change under a live buffer,
// since the importer would go on using the old pages.
func markShared(device *timeline.Device, c *heap.Cache, i blocks.Index) error {
	var reason string
	switch {
	case c.Whole:
		reason = "a plain segment has no pages to share: use Export"
	case !device.PageOptions.Exportable:
		reason = "this device cannot share pages by file descriptor, only plain segments such as those of cudaMalloc"
	case c.Role == heap.Elastic:
		reason = "an elastic buffer's pages come and go, so they cannot be shared"
	case c.SpilledOf(i) > 0:
		reason = "the buffer has spilled to the host's memory: copy it once the device has room, and share the copy"
	case c.Role.HasTenant():
		reason = "a graph's own memory cannot be shared: allocate the buffer before the capture"
	case c.Pool.SleepState() > pages.Resting && !c.Shared(i):
		return fault.ErrAsleep
	default:
		c.MarkShared(i)
		return nil
	}
	return fmt.Errorf("%w: %s", fault.ErrUnsupported, reason)
}

// pagesUnder returns the pages under a view of block i, and the view's offset in the first page. Stitching
// joins whole pages, so mapping these pages side by side makes even a stitched view contiguous.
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

func fileOf(device *timeline.Device, page *pages.Page) (*os.File, error) {
	fd, err := timeline.Call(device, func() (int, error) { return device.Driver.MemExportToShareableHandle(page.Handle()) })
	if err != nil {
		return nil, err
	}
	callWith(syscall.CloseOnExec, fd) // or an unrelated child would keep the memory
	return os.NewFile(uintptr(fd), "gpumem page"), nil
}

// callWith hides that a descriptor has another type on Windows.
func callWith[Descriptor ~int | ~uintptr](f func(Descriptor), fd int) { f(Descriptor(fd)) }

// check validates a layout that another process sent, and returns the total size of its pages.
func (s *Imports) check(l Layout) (total int64, err error) {
	if !s.heap.Device.PageOptions.Exportable {
		return 0, fmt.Errorf("%w: this device cannot share pages by file descriptor", fault.ErrUnsupported)
	}
	granularity := s.heap.Device.Granularity
	if len(l.Sizes) == 0 || len(l.Serials) != len(l.Sizes) || uint64(l.Start)%uint64(granularity) != 0 {
		return 0, fmt.Errorf("%w: %d pages with %d sizes, starting at %#x", fault.ErrInvalid, len(l.Serials), len(l.Sizes), l.Start)
	}
	for _, size := range l.Sizes {
		if size <= 0 || size%granularity != 0 || size > blocks.MaxSize-total {
			return 0, fmt.Errorf("%w: a page of %d bytes, after %d bytes of others", fault.ErrInvalid, size, total)
		}
		total += size
	}
	if l.Offset < 0 || l.Size <= 0 || l.Size > total-l.Offset {
		return 0, fmt.Errorf("%w: %d bytes at offset %d of pages that hold %d", fault.ErrInvalid, l.Size, l.Offset, total)
	}
	return total, nil
}

// OpenPages maps pages that another process exported. The files alone do not identify their pages,
// so this import shares no page with other imports.
func (s *Imports) OpenPages(p Pages) (*Import, error) {
	if len(p.Files) != len(p.Sizes) || slices.Contains(p.Files, nil) {
		return nil, fmt.Errorf("%w: there must be one file for each page, not %d files (nil or not) for %d sizes",
			fault.ErrInvalid, len(p.Files), len(p.Sizes))
	}
	l := Layout{Sizes: p.Sizes, Offset: p.Offset, Size: p.Size}
	for i := range p.Sizes {
		l.Serials = append(l.Serials, uint64(i))
	}
	m := &Import{set: s}
	return m, s.heap.Exclusive(func(*heap.State) error {
		total, err := s.check(l)
		if err != nil {
			return err
		}
		s.anonymous++
		return m.open(fmt.Sprint("#", s.anonymous), l, total, s.heap.Device.Granularity, p.Files)
	})
}

// Open maps a buffer of the named exporter, and shares pages and mappings with that exporter's
// other imports. It calls fetch for the pages that are not open yet. fetch must return one file for
// each true element of wanted, in order, and Open closes those files.
func (s *Imports) Open(exporter string, l Layout, fetch func(wanted []bool) ([]*os.File, error)) (*Import, error) {
	m, files := &Import{set: s}, make([]*os.File, len(l.Serials))
	defer s.closeSoon(files)
	return m, s.heap.Exclusive(func(st *heap.State) error {
		total, err := s.check(l)
		for err == nil { // repeat, since closing another import during fetch may release a page that we need
			wanted := make([]bool, len(files))
			for i, serial := range l.Serials {
				wanted[i] = files[i] == nil && s.pages[pageID{exporter, serial}] == nil
			}
			if !slices.Contains(wanted, true) {
				return m.open(exporter, l, total, windowReach, files)
			}
			var fetched []*os.File
			st.Unlocked(func() { fetched, err = fetch(wanted) })
			for i := range files {
				if wanted[i] && len(fetched) > 0 {
					files[i], fetched = fetched[0], fetched[1:]
				}
			}
			err = cmp.Or(err, s.heap.Err())
		}
		return err
	})
}

// closeSoon closes the non-nil files on another goroutine, because the driver takes ten times as
// long to close a page's last file as to import the page. It first waits for any earlier batch, so
// that open files do not pile up.
func (s *Imports) closeSoon(files []*os.File) {
	if files = slices.DeleteFunc(files, func(f *os.File) bool { return f == nil }); len(files) > 0 {
		s.closing <- struct{}{}
		go func() {
			_ = Pages{Files: files}.Close() // they were never written to
			<-s.closing
		}()
	}
}

// awaitClosing waits for closeSoon, since an open file keeps its page's memory.
func (s *Imports) awaitClosing() {
	s.closing <- struct{}{}
	<-s.closing
}

func (m *Import) open(exporter string, l Layout, total, reach int64, files []*os.File) (err error) {
	m.Base, err = timeline.Call(m.set.heap.Device, func() (cuda.DevicePtr, error) { return m.place(exporter, l, total, reach, files) })
	if err != nil {
		m.set.letGo(m.mappings)
		return fmt.Errorf("gpumem: import pages: %w", err)
	}
	m.set.open[m] = struct{}{}
	return nil
}
