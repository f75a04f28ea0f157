// Package alloc is a caching allocator for CUDA device memory.
//
// [Open] an [Allocator] for a device, lease a [Stream] from it, and allocate [Buffer] values on the
// stream. Memory is freed in stream order: the next allocation on the same stream may reuse it at
// once, but no other stream can touch it until the work queued before the free has finished.
//
// There is no current stream or pool, as there is in PyTorch, because goroutines have no
// thread-local state: each call names its own. Any method may be called from any goroutine,
// and a cleanup function may call [Buffer.Free] at any time. Misuse gives an error that
// [errors.Is] can match, and harms no other caller.
package alloc

import (
	"context"
	"errors"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/share"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// Allocator manages the memory of one device.
type Allocator core.Allocator

func (a *Allocator) inner() *core.Allocator { return core.OrRefusing((*core.Allocator)(a)) }
func (a *Allocator) heap() *heap.Heap       { return a.inner().Heap() }

// Open returns an allocator that holds no memory yet. With no GPU or no driver,
// the error matches [cuda.ErrNoDriver].
//
// Open changes no environment variable. It reads NCCL_GRAPH_REGISTER, which matters to CUDA
// graphs that contain NCCL's kernels: see docs/graphs.md.
func Open(config Config) (*Allocator, error) {
	resolved, err := config.resolve()
	if err != nil {
		return nil, err
	}
	opened, err := core.Open(resolved)
	if err != nil {
		return nil, err
	}
	a := (*Allocator)(opened)
	if err := errors.Join(a.SetHistory(config.History), a.SetStacks(config.Stacks), a.SetSpill(config.Spill)); err != nil {
		return nil, errors.Join(err, a.Close())
	}
	return a, nil
}

// Close waits for the work of every stream, then destroys the allocator's graphs
// and streams and gives all its memory back. Buffers that were never freed go
// too, and are logged and returned as a [*LeakError]. While a capture, a launch or a
// call of Do is in progress, Close changes nothing and returns [ErrBusy].
func (a *Allocator) Close() error { return a.CloseContext(context.Background()) }

// CloseContext is like Close, but returns early if ctx ends. If the streams' work had not
// finished by then, the allocator is still open. If it had, closing goes on in the background,
// and the error says so.
func (a *Allocator) CloseContext(ctx context.Context) error {
	leaked, err := a.inner().Close(ctx)
	if leaked == nil {
		return err
	}
	leak := &LeakError{leaked}
	a.heap().Device.Log.Warn(leak.Error())
	return errors.Join(leak, err)
}

// Driver returns the driver, for your own calls inside [Stream.Do].
func (a *Allocator) Driver() cuda.Driver { return a.heap().Device.Driver }

// Context returns the context that the memory and streams belong to.
func (a *Allocator) Context() cuda.Context { return a.heap().Device.Context }

// Do is like [Stream.Do], for driver calls that need the context but no stream, such as loading a module.
func (a *Allocator) Do(f func() error) error { return a.heap().Do(f) }

// AddPeer lets another device read and write all present and future buffers, as if it had been
// in Config.Peers. Calling it again is harmless, even after a failure. The error is
// [ErrUnsupported] if peer has no access to the allocator's device.
func (a *Allocator) AddPeer(peer cuda.Device) error {
	return share.AddPeer(peer, a.inner().Graphs(), a.inner().Imports())
}

// Lookup returns the live buffer that contains an address.
func (a *Allocator) Lookup(p cuda.DevicePtr) (Buffer, error) {
	b, err := a.heap().Lookup(p)
	return Buffer(b), err
}

// FreeAddress frees the buffer that starts at p, for callers that keep only the
// pointer. Address 0 is ignored.
//
// It cannot catch a stale pointer: if the buffer was freed and its address handed
// out again, it frees the new buffer. [Buffer.Free] does catch that.
func (a *Allocator) FreeAddress(p cuda.DevicePtr) error { return a.heap().FreeAddress(p) }

// Trim gives idle memory back to the driver until at most keep bytes are reserved, and returns
// the bytes released. Memory that unfinished work may still touch is not released. Trim waits
// for the device only to release cuMemAlloc memory (see [PlainSegments]), or memory that was
// freed on a stream with [UndeclaredUses].
func (a *Allocator) Trim(keep int64) (released int64, err error) {
	return a.heap().Trim(keep)
}

// Synchronize waits for all work queued so far on the device and its peers, on any stream. Memory that
// was freed on streams with [UndeclaredUses] can then pass to other streams. Synchronize breaks no
// graph capture, but other threads' kernel launches block until it returns.
func (a *Allocator) Synchronize() error {
	h := a.heap()
	return h.Exclusive(func(st *heap.State) error { return st.Await(context.Background(), h.Device.Whole().Now()) })
}

// Reserve grows the cache until total bytes are reserved, so that a shortage shows at start-up. If
// total equals the limit, the allocator never grows again. [Allocator.Trim] undoes it.
func (a *Allocator) Reserve(total int64) error { return a.heap().Reserve(total) }

// SetLimit replaces the limit in bytes, and trims towards it. 0 means no limit.
func (a *Allocator) SetLimit(bytes int64) error { return a.heap().SetLimit(bytes) }

// SetHeadroom replaces Config.Headroom, and trims until that much of the device is free.
func (a *Allocator) SetHeadroom(bytes int64) error { return a.heap().SetHeadroom(bytes) }

// SetSpill sets how many bytes of host memory may serve requests that would otherwise run out
// of memory. 0 turns spilling off. A buffer that spills gets all the device memory that is
// left, and host pages for the rest, on which kernels are far slower. The error is
// [ErrUnsupported] if the driver cannot make host pages. See docs/guide.md.
func (a *Allocator) SetSpill(bytes int64) error { return a.heap().SetSpill(bytes) }

// Available returns the size of a buffer that can be allocated now without waiting for any
// work. That is the idle pages, plus the growth that the limits and the device allow, less
// what [Allocator.Budget] has set aside. Idle [PlainSegments] count too, although releasing
// one waits for every stream. For a pool with a limit, ask [Pool.Available].
func (a *Allocator) Available() (int64, error) { return a.heap().Available() }

// Stats returns the allocator's counters.
func (a *Allocator) Stats() snapshot.Stats { return a.inner().Stats() }

// ResetPeaks sets every peak in [Allocator.Stats] to the current value.
func (a *Allocator) ResetPeaks() { a.heap().ResetPeaks() }

// Snapshot returns every segment and block at one instant. It changes nothing.
func (a *Allocator) Snapshot() *snapshot.Snapshot { return a.inner().Snapshot() }

// SnapshotOf returns the segments, graphs and call sites of the given pools at one instant.
// Its cost depends on those pools alone: it leaves out the history, the peak, the latest
// failure and pinned memory, and does not ask the driver what is free. Ids of pools that are
// gone are ignored.
func (a *Allocator) SnapshotOf(ids ...pools.ID) *snapshot.Snapshot { return a.inner().SnapshotOf(ids) }

// SetHistory starts a new, empty history that keeps up to the given number of the latest
// events. Snapshots include it. Each event takes 32 to 72 bytes. 0 turns the history off.
func (a *Allocator) SetHistory(events int) error { return a.heap().SetHistory(events) }

// SetStacks changes which allocations record their call stack.
func (a *Allocator) SetStacks(rate StackRate) error { return a.inner().SetStacks(int(rate)) }
