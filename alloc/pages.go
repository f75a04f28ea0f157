package alloc

import (
	"os"

	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/share"
)

// Pages describes a buffer to another process, by the physical pages under it. Send
// the files over a Unix socket, or let a child inherit them.
type Pages struct {
	// Files has one file for each page, in order. An open file keeps its page's memory allocated.
	Files []*os.File
	// Sizes has the size of each page.
	Sizes []int64
	// Offset and Size place the buffer within the pages.
	Offset, Size int64
}

// Close closes the files. An [Import] that was made from them stays valid.
func (p Pages) Close() error { return share.Pages(p).Close() }

// ExportPages shares an ordinary buffer or a view with another process, on Linux. Close the
// result once it has been sent.
//
// Pages are shared whole, so the importer can also read and write up to 64 MiB on either side
// of the buffer. That may include other buffers of any pool, and whatever is placed there
// after this buffer is freed. The allocator cannot see the importer, so keep the buffer until
// the importer has closed its [Import].
//
// ExportPages neither waits nor touches a stream. Work already queued on the buffer's stream
// may still be using the memory for an earlier buffer, so the importer's work must follow it,
// even if the importer only writes. Call [Stream.Sync] before you send the pages, or send an
// IPC event with them.
//
// Until the buffer is freed, a sleep leaves its pages on the device. The error is
// [ErrUnsupported] for plain segments (see [Buffer.Export]), for elastic buffers, and for a
// graph's memory unless its pool is caller-ordered.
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
