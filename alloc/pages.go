package alloc

import (
	"os"

	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/share"
)

// Pages describes a buffer to another process, by the physical pages under it. Send
// the files over a Unix socket, or let a child inherit them.
type Pages struct {
	// Files has one file for each page, in order. Each keeps its page's memory until
	// it is closed.
	Files []*os.File
	// Sizes has the size of each page.
	Sizes []int64
	// Offset and Size place the buffer within the pages.
	Offset, Size int64
}

// Close closes the files. An [Import] that was made from them stays valid.
func (p Pages) Close() error { return share.Pages(p).Close() }

// ExportPages shares an ordinary buffer or a view, on Linux. Close the result once it
// has been sent.
//
// The importer can read and write those pages whole, up to 64 MiB on either side of the
// buffer: other buffers of any pool, and whatever lies there after this one is freed. The
// allocator cannot see the importer, so keep the buffer until that has closed its [Import].
//
// ExportPages neither waits nor touches a stream. The importer's work, even if it only
// writes, must follow the work queued so far on the buffer's stream, which may still be using
// the memory for an earlier buffer. Call [Stream.Sync] before you send, or send an IPC event.
//
// Until the buffer is freed, a sleep leaves its pages on the device. The error is [ErrUnsupported] for
// plain segments (see [Buffer.Export]), elastic buffers, and the memory of a graph whose pool is not caller-ordered.
func (b Buffer) ExportPages() (Pages, error) {
	l, files, err := share.Export(heap.Buffer(b), func(int) bool { return true })
	return Pages{files, l.Sizes, l.Offset, l.Size}, err
}

// ImportPages maps a buffer that another process exported. It neither keeps nor closes
// the files. The memory does not count towards this allocator's limits.
func (a *Allocator) ImportPages(p Pages) (*Import, error) {
	m, err := a.inner().Imports().OpenPages(share.Pages(p))
	if err != nil {
		return nil, err
	}
	return &Import{m.Base.Add(p.Offset), p.Size, m}, nil
}
