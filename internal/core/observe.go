package core

import (
	"fmt"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/history"
	"github.com/gpumem/gpumem/internal/inspect"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// MaxHistory bounds the events that a history keeps.
const MaxHistory = 1 << 28

func (a *Allocator) view(st *heap.State) inspect.View {
	return inspect.View{State: st, Graphs: a.graphs, Host: a.host, Sleeper: a.sleeper}
}

// look returns what f sees under the heap's lock.
func look[T any](a *Allocator, f func(inspect.View) T) (seen T) {
	a.heap.Inspect(func(st *heap.State) { seen = f(a.view(st)) })
	return seen
}

// Stats returns the allocator's counters.
func (a *Allocator) Stats() snapshot.Stats { return look(a, inspect.View.Stats) }

// Layout returns how the reserved bytes are cut up.
func (a *Allocator) Layout() inspect.Layout { return look(a, inspect.View.Layout) }

// Check compares the allocator's separate sets of books. No other call may be in progress.
func (a *Allocator) Check() error { return look(a, inspect.View.Check) }

// PoolStats returns a pool's counters, even if the handle is closed.
func PoolStats(handle *heap.Handle) snapshot.PoolStats {
	p := handle.Pool()
	if p == nil {
		return snapshot.PoolStats{}
	}
	return look(Of(p.Heap()), func(v inspect.View) snapshot.PoolStats { return v.PoolStats(p) })
}

// Snapshot returns the allocator at one instant.
func (a *Allocator) Snapshot() *snapshot.Snapshot {
	s := look(a, inspect.View.BeginSnapshot)()
	s.Device.Processes = inspect.Processes(a.config.Monitor, a.heap.Device.UUID)
	return s
}

// SnapshotOf returns some pools at one instant.
func (a *Allocator) SnapshotOf(ids []pools.ID) *snapshot.Snapshot {
	return look(a, func(v inspect.View) *snapshot.Snapshot { return v.SnapshotOf(ids) })
}

// Outside returns the device memory that is not this allocator's, nor free.
func (a *Allocator) Outside() (bytes int64, err error) {
	err = a.heap.Exclusive(func(st *heap.State) (err error) {
		_, bytes, err = st.DeviceUse()
		return err
	})
	return bytes, err
}

func (a *Allocator) explain(st *heap.State, f heap.Failure) (err error) {
	failure := Failure{Requested: f.Requested, Pool: f.Pool, Reason: f.Shortage.Error(), Stats: a.view(st).Stats()}
	if kept := st.KeptForWork(); f.Elastic && kept > 0 && f.Shortage != pages.OverPoolLimit {
		failure.Reason += fmt.Sprintf(", counting %dMiB that the budget keeps for other work", kept>>20)
	}
	failure.DeviceFree, failure.Outside, _ = st.DeviceUse()
	failure.Stranded = a.view(st).KeepFailure(f, failure.Stats, failure.DeviceFree, failure.Outside)
	st.InUserCode(func() { err = a.config.Explain(failure) })
	return err
}

// ResetPeaks makes each peak the current value.
func (a *Allocator) ResetPeaks() {
	a.heap.Inspect(func(st *heap.State) {
		st.Store.Peak, st.GraphPools.Peak, st.Past.PeakLive = st.Store.Reserved, st.GraphPools.Bytes, 0
		st.PeakRequest = heap.Request{}
		st.Store.Traffic.Peak = st.Store.Traffic.Made - st.Store.Traffic.Released
		for _, p := range st.Pools {
			p.Account.Peak, p.Past.PeakLive = p.Account.Bytes, 0
			p.EachCache(func(c *heap.Cache) { c.PeakLive = c.Live })
		}
	})
}

// SetHistory starts a new history of so many events, or ends it.
func (a *Allocator) SetHistory(events int) error {
	if events < 0 || events > MaxHistory {
		return fmt.Errorf("%w: a history of %d events is not between 0 and %d", fault.ErrInvalid, events, MaxHistory)
	}
	return a.heap.Exclusive(func(st *heap.State) error {
		a.restartHistory(st, events)
		return nil
	})
}

func (a *Allocator) restartHistory(st *heap.State, events int) {
	st.Log.Stop()
	st.Log = nil
	if events > 0 {
		st.Log = history.Start(events)
	}
	a.rewire(st)
}

// SetStacks takes the stack of one allocation in every, or of none.
func (a *Allocator) SetStacks(every int) error {
	if err := fault.NotNegative("the stack sampling interval", int64(every)); err != nil {
		return err
	}
	return a.heap.Exclusive(func(st *heap.State) error {
		st.StackEvery, st.SparsestStacks = every, max(st.SparsestStacks, every)
		a.host.SetStacks(every)
		a.rewire(st)
		return nil
	})
}

// rewire points every writer of events at the log, at one instant.
func (a *Allocator) rewire(st *heap.State) {
	arenas := st.AllArenas()
	arena.Together(arenas, func() {
		for _, each := range arenas {
			each.Watch(st.Log, st.StackEvery)
		}
		a.heap.Events.Attach(st.Log)
	})
}
