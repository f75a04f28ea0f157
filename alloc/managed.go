package alloc

import (
	"context"

	"github.com/gpumem/gpumem/internal/heap"
)

// Advice is a hint to the driver about how managed memory is used. It changes only speed.
type Advice uint8

// The hints for [Managed].
const (
	// ReadMostly lets each side keep a copy of what it reads, and makes writes slow.
	ReadMostly = Advice(heap.ReadMostly)
	// PreferDevice keeps pages on the device where it can.
	PreferDevice = Advice(heap.PreferDevice)
	// PreferHost keeps pages on the host where it can.
	PreferHost = Advice(heap.PreferHost)
	// AccessedByDevice lets the device reach pages where they are, with no fault.
	AccessedByDevice = Advice(heap.AccessedByDevice)
	// AccessedByHost does the same for the host.
	AccessedByHost = Advice(heap.AccessedByHost)
)

// Managed gives an eager pool managed memory, which the host can use too: see
// [Buffer.HostBytes]. It suits integrated GPUs, and results that the host reads.
//
// It counts towards limits wherever its pages are, and the pool never takes more than the
// device has free. Like [PlainSegments] it wastes more than other pools, and cannot sleep.
func Managed(advice ...Advice) PoolOption {
	var backing heap.Managed
	for _, hint := range advice {
		backing.Advice |= heap.Advice(hint)
	}
	return func(o *heap.PoolOptions) { o.Managed = &backing }
}

// Side is the device or the host.
type Side bool

// The sides for [Buffer.Prefetch].
const (
	ToDevice Side = false
	ToHost   Side = true
)

// Prefetch queues a move of a managed buffer, or of a view, which spares the page faults of
// its next use there. It cannot be captured. On a device that does not move pages on demand,
// as under Windows, it and all advice do nothing.
func (b Buffer) Prefetch(s Stream, to Side) error {
	return heap.Prefetch(heap.Buffer(b), heap.Stream(s), bool(to))
}

// HostBytes returns the memory of a managed buffer, once the work so far has finished on its
// own stream, on those that were given to On, and in its allocator's graphs that use it.
// The slice must not be touched after Free, or while later work uses the buffer.
// On a device that does not move pages on demand, no kernel at all may run meanwhile.
func (b Buffer) HostBytes(ctx context.Context) ([]byte, error) {
	return heap.HostBytes(ctx, heap.Buffer(b))
}
