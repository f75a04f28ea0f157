package graph

import (
	"fmt"
	"io"
	"slices"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/graph/launch"
	"github.com/gpumem/gpumem/internal/graph/nodes"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/window"
	"github.com/gpumem/gpumem/snapshot"
)

// Pool is a handle to a graph pool.
type Pool struct {
	handle *heap.Handle
	common *common
}

// common is what the graphs of a pool share.
type common struct {
	set   *Set
	pool  *heap.Pool
	turn  *launch.Turn
	order launch.Order
	// captured is set once a capture into the pool has begun.
	captured atomic.Bool
	lender   *lender // made by the first Lend; guarded by the turn
	// These are guarded by the heap's lock.
	scratch *window.Shared
	// holdsNothing means that its graphs let go of their inputs when their captures end.
	holdsNothing bool
}

// NewPool makes a graph pool and returns its first handle.
func NewPool[Option ~func(*heap.PoolOptions)](s *Set, name string, options []Option) (*Pool, error) {
	// A caller-ordered pool must own whole pages to sleep, which costs memory. For other graph
	// pools sleep costs nothing, so they are sleepable by default.
	defaults := func(o *heap.PoolOptions) {
		if !o.Ordered {
			o.Plain = o.Plain || s.registration == nodes.On
			o.Sleepable = o.Sleepable || !o.Plain
		}
	}
	handle, err := heap.NewPool(s.heap, name, snapshot.GraphPool, heap.PoolOptions{}, append(slices.Clip(options), defaults))
	if err != nil {
		return nil, err
	}
	c := &common{set: s, pool: handle.Pool(), turn: launch.NewTurn()}
	c.scratch = window.NewShared(c.pool.Supply(false))
	return &Pool{handle, c}, nil
}

// Handle returns the heap's handle, which refuses every call if p is nil or zero.
func (p *Pool) Handle() *heap.Handle {
	if p == nil {
		return nil
	}
	return p.handle
}

// Share returns another handle to the pool.
func (p *Pool) Share() (*Pool, error) {
	other, err := p.Handle().Share()
	if err != nil {
		return nil, err
	}
	return &Pool{other, p.common}, nil
}

// AllocLasting returns a lasting buffer of the capture or the lent work that s is doing for the pool.
func (p *Pool) AllocLasting(s heap.Stream, request arena.Request) (heap.Buffer, error) {
	part, err := partIn(s)
	if err != nil {
		return heap.Buffer{}, err
	}
	if part != nil && part.capture.common == p.common {
		return part.capture.AllocLasting(request)
	}
	if loan, ok := s.Loan().(hook); ok && part == nil && loan.lender.common == p.common {
		return loan.AllocLasting(request)
	}
	return heap.Buffer{}, fmt.Errorf("%w: pool %q serves only the work that it records or is lent to, on that work's stream", fault.ErrInvalid, p.common.pool.Name)
}

// Discard closes every graph of the pool and frees every buffer in it.
func (p *Pool) Discard() error {
	var graphs []io.Closer
	err := p.Handle().Exclusive(func(_ *heap.State, pool *heap.Pool) error {
		for _, f := range p.common.set.of(pool) {
			if g, ended := f.stage.(io.Closer); ended { // a Graph or a Foreign
				graphs = append(graphs, g)
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	// The caller may have freed and closed any of these already.
	for _, b := range p.common.set.heap.LiveBuffers(p.common.pool) {
		_ = b.Free()
	}
	for _, g := range graphs {
		_ = g.Close()
	}
	return p.common.set.heap.Err()
}
