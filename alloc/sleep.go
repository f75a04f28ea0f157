package alloc

import (
	"context"

	"github.com/gpumem/gpumem/pools"
)

// Slept is what [Allocator.Sleep] has done, in bytes.
type Slept struct {
	// Released is the device memory that went back to the driver. Saved is the pinned host
	// memory that holds the contents.
	Released, Saved int64
	// These three count memory that had to stay on the device. Plain is the plain and managed
	// segments. Shared is the pages under buffers that were given to [Buffer.ExportPages].
	// Registered is the pools whose pages NCCL may have mapped for itself, because a graph
	// with NCCL's kernels uses them and NCCL_GRAPH_REGISTER is not 0.
	Plain, Shared, Registered int64
}

// Sleep is [Pool.Sleep] for every pool at once, whether or not it is [Sleepable]. It waits for
// the whole device, and saves the contents of every pool that is not listed in discard. Until
// [Allocator.Wake], nothing can be allocated and no graph launched. Buffers can be freed, but
// a kernel that touches one faults and breaks the CUDA context, unless the buffer's memory
// stayed on the device (see [Slept]).
//
// If it fails, nothing is asleep and nothing is lost. The error is [ErrCapturing] during a capture,
// [ErrBusy] during a launch or lent work, and [ErrOutOfMemory] if the host has no room.
func (a *Allocator) Sleep(ctx context.Context, discard ...pools.ID) (Slept, error) {
	slept, err := a.inner().Sleeper().SleepAll(ctx, a.heap(), discard, func() error { return nil })
	return Slept(slept), err
}

// Wake wakes every sleeping pool, including those put to sleep by [Pool.Sleep], except the
// [Sleepable] pools listed in leave. Cached memory comes back too if there is room for all of
// it. If Wake fails, everything is still asleep and Wake can be called again. It stops waiting
// for memory when ctx ends.
//
// The pinned host memory that held the contents then becomes idle, and any of it beyond
// Config.PinnedCache is unpinned in the background. Unpinning stalls other CUDA calls, so
// raise Config.PinnedCache if you sleep often.
func (a *Allocator) Wake(ctx context.Context, leave ...pools.ID) error {
	return a.inner().Sleeper().WakeAll(ctx, a.heap(), leave)
}
