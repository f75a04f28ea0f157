package pinned

import "github.com/gpumem/gpumem/internal/mem/pages"

// Admit fails if the host has no room for size bytes of buffers.
func (p *Cache) Admit(size int64) error {
	const small = 64 << 20 // not worth the reading of files
	if size -= p.survey(false).idle(); size <= small {
		return nil
	}
	return pages.AdmitOnHost(p.heap.Device.Driver, size)
}
