package pinned

import "github.com/gpumem/gpumem/internal/mem/pages"

// Admit fails if the host has no room to pin size more bytes of buffers, beyond what the cache has idle.
func (p *Cache) Admit(size int64) error {
	const small = 64 << 20 // too little to be worth reading the system's memory figures
	if size -= p.survey(false).idle(); size <= small {
		return nil
	}
	return pages.AdmitOnHost(p.heap.Device.Driver, size)
}
