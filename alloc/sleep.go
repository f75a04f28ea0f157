package alloc

import (
	"context"

	"github.com/gpumem/gpumem/pools"
)

// Slept is what [Allocator.Sleep] has done, in bytes.
type Slept struct {
	// Released went back to the driver. Saved is the pinned host memory that holds contents.
	Released, Saved int64
	// The rest stayed on the device. Plain is the plain and managed segments. Shared is the pages under
	// buffers that were given to [Buffer.ExportPages]. Registered is the pools of which NCCL may have its
	// own mapping, since a graph with NCCL's kernels uses them and NCCL_GRAPH_REGISTER is not 0.
	Plain, Shared, Registered int64
}

// Sleep is [Pool.Sleep] for every pool at once, whether or not it is [Sleepable]. It waits for the
// whole device, and saves the contents of all pools but those to discard. Until [Allocator.Wake],
// nothing can be allocated and no graph launched. Buffers can be freed, but a kernel that touches
// one ends the context, unless the buffer is among those that stayed.
//
// If it fails, nothing is asleep and nothing is lost. The error is [ErrCapturing] during a capture,
// [ErrBusy] during a launch or lent work, and [ErrOutOfMemory] if the host has no room.
func (a *Allocator) Sleep(ctx context.Context, discard ...pools.ID) (Slept, error) {
	slept, err := a.inner().Sleeper().SleepAll(ctx, a.heap(), discard, func() error { return nil })
	return Slept(slept), err
}

// Wake wakes every pool that sleeps, also one that went to sleep by itself, except the [Sleepable]
// pools to leave. Cached memory comes back too if there is room for all of it. If Wake fails,
// everything is still asleep and it can be called again. ctx ends a wait for memory.
//
// The host memory then becomes idle, and what is beyond Config.PinnedCache is unpinned in the
// background. That stalls other CUDA calls, so raise that bound if you sleep often.
func (a *Allocator) Wake(ctx context.Context, leave ...pools.ID) error {
	return a.inner().Sleeper().WakeAll(ctx, a.heap(), leave)
}
