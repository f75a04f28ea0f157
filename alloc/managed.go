package alloc

import (
	"context"

	"github.com/gpumem/gpumem/internal/heap"
)

// Advice is a hint to the driver about how managed memory is used. It changes only speed.
type Advice uint8

// The hints for [Managed].
const (
	// ReadMostly lets the host and the device each keep a copy of the pages that they read. It
	// makes writes slow.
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

// Managed gives an eager pool CUDA managed memory, which the host can use too: see
// [Buffer.HostBytes]. It suits integrated GPUs, and results that the host reads.
//
// The memory counts towards limits whether its pages are on the host or the device, and the
// pool never takes more than the device has free. As with [PlainSegments], the pool wastes
// more memory than others, and cannot sleep.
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

// Prefetch queues on s a move of a managed buffer or view to the host or the device, so that
// its next use there takes no page faults. It cannot be captured. On a device that does not
// move pages on demand, as under Windows, Prefetch and all [Advice] do nothing.
func (b Buffer) Prefetch(s Stream, to Side) error {
	return heap.Prefetch(heap.Buffer(b), heap.Stream(s), bool(to))
}

// HostBytes returns the memory of a managed buffer as a slice. It first waits for the work
// queued so far on the buffer's own stream, on the streams given to On, and in this
// allocator's graphs that use the buffer.
//
// The slice must not be touched after Free, or while later work uses the buffer. On a device
// that does not move pages on demand, it must not be touched while any kernel runs.
func (b Buffer) HostBytes(ctx context.Context) ([]byte, error) {
	return heap.HostBytes(ctx, heap.Buffer(b))
}
