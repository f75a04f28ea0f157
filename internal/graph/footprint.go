package graph

import (
	"fmt"
	"slices"
	"time"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/graph/launch"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/window"
	"github.com/gpumem/gpumem/internal/stream/lease"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// A footprint is all the memory that one graph needs. It is made when the capture
// begins, and stays until the last launch has finished and the outputs are freed.
type footprint struct {
	*common
	id     snapshot.GraphID
	role   heap.Role
	name   atomic.String
	began  time.Time
	caller snapshot.Frame
	origin *lease.Stream // where it was captured
	use    *pools.Ref
	member *launch.Member

	// These are guarded by the heap's lock.
	stage    stage // nil once the graph is closed
	caches   []*heap.Cache
	window   *window.Window // made by the first allocation
	pieces   []piece        // only if we launch it; launches read it without the lock, since it is cleared only after the last has returned
	declared []*heap.Pool   // the pools given to KeepPool
	nccl     string         // the name of an NCCL kernel in the graph, or ""

	// These are guarded by the set's lock. All but the ledger change only while the capture is open.
	ledger ledger           // its holds on blocks outside its own caches
	needs  []*heap.Pool     // the pools that must be awake for a launch
	reads  []*launch.Member // the graphs whose transient outputs it uses
	before timeline.Fences  // what its first launch must follow
}

// A stage is the Capture, Graph or Foreign that a footprint belongs to now.
type stage interface {
	// busy reports whether it is being captured or launched.
	busy() bool
	heap.Launcher
	describe(*snapshot.Graph)
}

var (
	errZero   = fmt.Errorf("%w: the capture or graph is nil or zero", fault.ErrInvalid)
	errClosed = fmt.Errorf("%w: the graph", fault.ErrClosed)
)

func (f *footprint) log(action snapshot.Action, stream *lease.Stream) {
	f.set.heap.Events.Add(snapshot.Event{Action: action, Addr: uint64(f.id), Pool: f.pool.ID(), Stream: stream.Line.ID})
}

// destroy lets go of all the graph's memory, which can be reused once last has passed. It
// drops the heap's lock.
func (f *footprint) destroy(st *heap.State, last timeline.Fences) {
	for _, p := range f.declared {
		st.RemoveKeeper(p, f.stage, last)
	}
	f.stage = nil
	f.log(snapshot.DestroyGraph, f.origin)
	f.letGo(last)
	if f.role == heap.CallerOrdered {
		st.RemoveKeeper(f.pool, nil, last)
	}
	for _, c := range f.caches {
		st.Retire(c, last)
	}
	f.forgetIfEmpty()
	calls := f.detachExecs()
	st.Release(f.pool, f.use)
	st.Unlocked(func() { f.set.heap.Device.UndoAll(calls) })
}

// letGo drops the graph's holds, for reuse once last has passed.
func (f *footprint) letGo(last timeline.Fences) {
	for _, fence := range last {
		_ = fence.Seal() // now, or the memory would also wait for work that the stream is given later
	}
	var held []heap.Block
	f.set.locked(func() { held = f.ledger.close() })
	LetGo(held, last)
}

// detachExecs returns the calls that destroy the graph in the driver.
func (f *footprint) detachExecs() (calls []func() error) {
	for _, piece := range f.pieces {
		calls = append(calls, func() error { return f.set.heap.Device.Driver.GraphExecDestroy(piece.exec) })
	}
	f.pieces = nil
	return calls
}

func (f *footprint) addCache(st *heap.State, backing heap.Backing, line *timeline.Timeline) *heap.Cache {
	c := st.NewTenantCache(f.pool, tenant{f}, f.role, f.id, backing, line)
	f.caches = append(f.caches, c)
	return c
}

// A tenant adapts a footprint to [heap.Tenant]. It is a separate type because an exported
// method of footprint would show on the public types that embed one.
type tenant struct{ *footprint }

func (t tenant) CacheRemoved(c *heap.Cache) {
	t.caches = slices.DeleteFunc(t.caches, func(other *heap.Cache) bool { return other == c })
	t.forgetIfEmpty()
}

func (f *footprint) forgetIfEmpty() {
	if len(f.caches) > 0 {
		return
	}
	if f.window != nil {
		f.window.Close()
		f.window = nil
	}
	f.set.forget(f)
}
