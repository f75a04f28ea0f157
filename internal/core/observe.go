package core

import (
	"errors"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// look calls f under the heap's lock, and returns its result.
func look[T any](a *Allocator, f func(*heap.State) T) (seen T) {
	a.heap.Inspect(func(st *heap.State) { seen = f(st) })
	return seen
}

// Stats returns the allocator's counters.
func (a *Allocator) Stats() snapshot.Stats { return look(a, a.stats) }

func (a *Allocator) stats(st *heap.State) snapshot.Stats { return a.withPinned(st.Stats()) }

func (a *Allocator) withPinned(s snapshot.Stats) snapshot.Stats {
	s.PinnedReserved, s.PinnedLive = a.host.Bytes()
	s.PinnedLive -= s.Saved
	return s
}

// Explain implements [heap.Owner].
func (a *Allocator) Explain(f heap.Failure) error {
	f.Stats, f.Processes = a.withPinned(f.Stats), ProcessesOn(a.config.Monitor, a.heap.Device.UUID)
	return a.config.Explainer.OutOfMemory(a, f)
}

// Check verifies that the allocator's counters agree with its segments and blocks. No other
// call may be in progress.
func (a *Allocator) Check() error {
	return errors.Join(a.host.Check(), look(a, func(st *heap.State) error { return st.Check(a.beginSnapshot(st)()) }))
}

// PoolStats returns a pool's counters, even if the handle is closed.
func PoolStats(handle *heap.Handle) snapshot.PoolStats {
	p := handle.Pool()
	if p == nil {
		return snapshot.PoolStats{}
	}
	return look(Of(p.Heap()), func(st *heap.State) snapshot.PoolStats { return st.PoolStats(p) })
}

// Snapshot returns the allocator at one instant.
func (a *Allocator) Snapshot() *snapshot.Snapshot {
	s := look(a, a.beginSnapshot)()
	s.Device.Processes = ProcessesOn(a.config.Monitor, a.heap.Device.UUID)
	return s
}

// beginSnapshot is [heap.State.BeginSnapshot], with the graphs and pinned memory added.
func (a *Allocator) beginSnapshot(st *heap.State) (finish func() *snapshot.Snapshot) {
	device, host := st.BeginSnapshot(a.graphs.Describe(st)), a.host.Segments()
	return func() *snapshot.Snapshot {
		s := device()
		s.HostSegments = host
		return s
	}
}

// SnapshotOf returns some pools at one instant.
func (a *Allocator) SnapshotOf(ids []pools.ID) *snapshot.Snapshot {
	return look(a, func(st *heap.State) *snapshot.Snapshot { return st.SnapshotOf(ids, a.graphs.DescribePools(st, ids)) })
}

// Outside returns the bytes of device memory that other code and other processes hold.
func (a *Allocator) Outside() (bytes int64, err error) {
	err = a.heap.Exclusive(func(st *heap.State) (err error) {
		_, bytes, err = st.DeviceUse()
		return err
	})
	return bytes, err
}

// SetStacks makes one in every so many allocations record its call stack. 0 turns that off.
func (a *Allocator) SetStacks(every int) error {
	if err := fault.NotNegative("the stack sampling interval", int64(every)); err != nil {
		return err
	}
	return a.heap.Exclusive(func(st *heap.State) error {
		st.SetStacks(every)
		a.host.SetStacks(every)
		return nil
	})
}
