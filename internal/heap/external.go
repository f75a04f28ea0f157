package heap

import (
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
)

// This file has the calls for external buffers, which package arena describes.

// Externals returns the books of the heap's external buffers.
func (h *Heap) Externals() *arena.Externals { return &h.externals }

// TryExternal returns an external buffer from the default pool, if a cached block serves it
// and nothing calls for a slow path. Otherwise it returns the zero Buffer.
func (s Stream) TryExternal(n int64, tag uint64) Buffer {
	if s.fast() && uint64(n-1) < blocks.MaxSize {
		if ref, addr := s.state.cache.AllocExternal(n, tag); ref != 0 {
			return Buffer{s.state.cache, ref, addr, n}
		}
	}
	return Buffer{}
}

// External reports whether the buffer is live and external.
func (b Buffer) External() (is bool) {
	if c := b.cache; c != nil {
		c.Exclusive(func() { is = c.IsLive(b.ref) && c.External(b.Record()) })
	}
	return is
}

// LiveBuffers returns the live buffers of a pool or, if that is nil, of all pools.
func (h *Heap) LiveBuffers(p *Pool) (buffers []Buffer) {
	h.Inspect(func(st *State) {
		caches := st.Caches
		if p != nil {
			caches = p.Caches
		}
		for _, c := range caches() {
			buffers = append(buffers, c.LiveBuffers()...)
		}
	})
	return buffers
}
