package heap

import (
	"errors"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
)

// This file has the calls for external buffers: those that the caller knows only by their
// address, as a C program does. Package arena keeps their counts.

// Externals returns the counters of the heap's external buffers.
func (h *Heap) Externals() *arena.Externals { return h.state.index.shared.Externals }

// KeepExternalsIn makes the heap count its external buffers in books. It must be called before
// the first such buffer is allocated.
func (h *Heap) KeepExternalsIn(books *arena.Externals) { h.state.index.shared.Externals = books }

// ErrBeyondMeans is the failure of a request that needs more than its [arena.Means].
var ErrBeyondMeans = errors.New("gpumem: the request needs more than it was allowed")

// Ordinary reports whether the buffer belongs to a stream's own cache, and not to one graph or
// to lent work. The buffer must not be empty.
func (b Buffer) Ordinary() bool { return b.cache.direct != nil }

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

// externalCounts are the statistics that only the C interface reports.
type externalCounts struct {
	// retries counts the demands that waited on the host for the whole device, and hostWaits all such waits.
	retries, hostWaits   pages.Counter
	freeBlocks, stranded pages.Counter // as of measuredAt
	measuredAt           struct{ calls, reserved int64 }
}

// Layout has the fields of gpumem_layout, which capi/gpumem.h documents.
type Layout struct {
	Segments, Reserved, FreeBlocks, Stranded pages.Counter
	DeviceWaits, DefaultBytes                int64
}

// Layout returns how the reserved bytes are cut up.
func (st *State) Layout() Layout {
	e, buffers := &st.external, st.heap.Externals().Tallies(nil)[0].Buffers
	// PyTorch calls this at every memory_allocated, and measuring is slow when there are many
	// blocks. So with many, measure again only after one allocation or free for every 16
	// blocks, or when the reserved bytes have changed.
	const few = 256
	calls := buffers.Added + buffers.Removed
	count, since := buffers.Current+e.freeBlocks.Current, calls-e.measuredAt.calls
	if count <= few || since < 0 || since >= count/16 || st.store.Reserved() != e.measuredAt.reserved {
		var free int64
		for _, p := range st.pools {
			free += p.FreeBlocks()
		}
		e.freeBlocks.Change(free - e.freeBlocks.Current)
		e.stranded.Change(st.stranded(st.Totals().Cached) - e.stranded.Current)
		e.measuredAt.calls, e.measuredAt.reserved = calls, st.store.Reserved()
	}
	e.hostWaits.Change(st.heap.Device.HostWaits() - e.hostWaits.Current)
	allocations, bytes := st.store.Counters()
	return Layout{allocations, bytes, e.freeBlocks, e.stranded, e.hostWaits.Added, st.store.DefaultBytes()}
}

// Retries returns how many times a demand has waited on the host for the whole device.
func (st *State) Retries() int64 { return st.external.retries.Added }

// ResetCounters calls reset on the counters of external buffers, and on those behind Layout and Retries.
func (st *State) ResetCounters(reset func(*pages.Counter)) {
	st.Layout() // so that they are up to date
	e := &st.external
	st.store.ResetCounters(reset)
	for _, c := range []*pages.Counter{&e.retries, &e.hostWaits, &e.freeBlocks, &e.stranded} {
		reset(c)
	}
	st.heap.Externals().Tallies(reset)
}
