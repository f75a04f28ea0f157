package capture

import (
	"context"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/graph"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
)

// Lend runs work eagerly on s, in the scratch memory of the pool's graphs, as if it were one of their
// launches. For example, a server's eager prefill can then share memory with its decode graphs.
//
// While work runs, Alloc on s allocates from the pool's shared pages, which grow if they must.
// Buffers that work leaves live there are freed when it returns, unless [Lent.Transient] keeps
// them. If work fails or panics, its transient and lasting buffers are freed too. Other
// streams may use the buffers after calling On, as usual, but no graph can. Allocations that
// name a pool are not affected.
//
// On the device, the work runs after the pool's earlier launches and before its later ones. On
// the host, later launches wait until work returns, as they do for [Scope.Eager]. So work
// cannot launch the pool's graphs, call Lend on s again or release s: the error is
// [alloc.ErrBusy].
//
// The graphs keep their pages throughout, so a launch never fails for lack of memory. Pages
// that only lent work needs are kept for the next call, until a shortage or a trim releases
// them. On a [CallerOrdered] pool the error is [alloc.ErrUnsupported].
func (p *Pool) Lend(s alloc.Stream, work func(*Lent) error) error {
	return p.LendContext(context.Background(), s, work)
}

// LendContext is like Lend, but stops waiting for the pool's other work when ctx ends. In that
// case it does not call work.
func (p *Pool) LendContext(ctx context.Context, s alloc.Stream, work func(*Lent) error) error {
	if err := fault.Require("the work", work != nil); err != nil {
		return err
	}
	return (*graph.Pool)(p).Lend(ctx, heap.Stream(s), func(l *graph.Loan) error { return work((*Lent)(l)) })
}

// Lent is a call of [Pool.Lend] in progress.
type Lent graph.Loan

// Transient keeps a buffer of the lent work as an output, on the pool's shared pages. The
// buffer is valid until the pool's next launch or Lend, and a use after that fails with
// [alloc.ErrTransient]. Free it before the next Lend, which otherwise cannot reuse its memory.
func (l *Lent) Transient(output alloc.Buffer) error {
	return (*graph.Loan)(l).MarkTransient(heap.Buffer(output))
}

// AllocLasting returns a buffer in the pool that overlaps no scratch, and is valid until
// it is freed. Graphs can use it.
func (l *Lent) AllocLasting(size int64) (alloc.Buffer, error) {
	b, err := (*graph.Loan)(l).AllocLasting(arena.Request{N: size})
	return alloc.Buffer(b), err
}
