// Package capture records CUDA graphs whose memory is safe to replay.
//
// Graphs are captured into a [Pool]. A pool's graphs share their scratch memory, which holds
// their temporary buffers, so the pool needs only as much scratch as its largest graph, in
// whatever order they were captured.
//
// No order of launches and frees can make one graph corrupt another: each graph's outputs get
// pages of their own, a graph keeps alive every buffer that it uses, and a pool's launches run
// one after another on the device. Graphs that should run at the same time therefore need a
// pool each. [CallerOrdered] makes another kind of pool, for graphs that other code launches.
//
// Errors are those of package alloc.
package capture

import (
	"context"
	"errors"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/graph"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// Pool is a handle to a graph pool. The pool lives while it has an open handle,
// an open capture or a live graph.
type Pool graph.Pool

func (p *Pool) inner() *heap.Handle { return (*graph.Pool)(p).Handle() }

func partsOf(a *alloc.Allocator) *core.Allocator { return core.OrRefusing((*core.Allocator)(a)) }

// NewPool makes a graph pool and returns its first handle.
func NewPool(a *alloc.Allocator, name string, options ...alloc.PoolOption) (*Pool, error) {
	p, err := graph.NewPool(partsOf(a).Graphs(), name, options)
	return (*Pool)(p), err
}

// ID returns the pool's ID, a plain value that keeps nothing alive.
func (p *Pool) ID() pools.ID { return p.inner().ID() }

// Share returns another handle, which is closed separately.
func (p *Pool) Share() (*Pool, error) {
	other, err := (*graph.Pool)(p).Share()
	return (*Pool)(other), err
}

// Close closes this handle. The pool's graphs and their outputs stay valid.
func (p *Pool) Close() error { return core.ClosePool(p.inner()) }

// Reserve sets memory aside so that the pool can grow to total bytes, whatever is allocated
// elsewhere meanwhile. The reservation lasts until the next Reserve, or until the pool's last
// handle is closed. [Measure] tells you what total to pass. A pool needs a little more memory
// during a capture than after it, so call Reserve(0) after the last capture.
func (p *Pool) Reserve(total int64) error { return p.inner().Reserve(total) }

// SetLimit is like [alloc.Pool.SetLimit].
func (p *Pool) SetLimit(bytes int64) error { return p.inner().SetLimit(bytes) }

// Available is like [alloc.Pool.Available]. It counts what Reserve has set aside, but not the
// scratch memory that the pool has already.
func (p *Pool) Available() (int64, error) { return p.inner().Available() }

// Stats returns the pool's counters.
func (p *Pool) Stats() snapshot.PoolStats { return core.PoolStats(p.inner()) }

// Sleep is like [alloc.Pool.Sleep]. The contents are the graphs' outputs and lasting buffers;
// scratch memory is never saved.
func (p *Pool) Sleep(ctx context.Context, contents alloc.Contents) error {
	return core.SleeperOf(p.inner()).Sleep(ctx, p.inner(), bool(contents))
}

// Wake is like [alloc.Pool.Wake]. The graphs need not be captured again.
func (p *Pool) Wake() error { return p.WakeContext(context.Background()) }

// WakeContext is like Wake, but stops waiting for memory when ctx ends.
func (p *Pool) WakeContext(ctx context.Context) error {
	return core.SleeperOf(p.inner()).Wake(ctx, p.inner())
}

// Budget is what a set of captures costs.
type Budget struct {
	// Pool is the most bytes that their pool held, outputs included.
	Pool int64
	// Driver is how much the device memory in use outside the allocator grew during the
	// captures. It covers the driver's own memory for the graphs, and any kernels loaded for
	// them. Other users of the device distort it.
	Driver int64
}

// Measure calls captures with a temporary pool, and returns how much memory the captures took.
// It then closes the pool and its graphs, and frees their outputs.
func Measure(a *alloc.Allocator, captures func(*Pool) error, options ...alloc.PoolOption) (budget Budget, err error) {
	if err := fault.Require("the function", captures != nil); err != nil {
		return Budget{}, err
	}
	before, err := partsOf(a).Outside()
	if err != nil {
		return Budget{}, err
	}
	own, err := NewPool(a, "measure", options...)
	if err != nil {
		return Budget{}, err
	}
	defer func() { err = errors.Join(err, (*graph.Pool)(own).Discard(), own.Close()) }()
	lent, err := own.Share()
	if err != nil {
		return Budget{}, err
	}
	defer func() { _ = lent.Close() }() // captures may have closed it
	if err := captures(lent); err != nil {
		return Budget{}, err
	}
	after, err := partsOf(a).Outside()
	return Budget{Pool: own.Stats().PeakReserved, Driver: max(0, after-before)}, err
}
