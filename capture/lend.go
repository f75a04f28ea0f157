package capture

import (
	"context"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/graph"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
)

// Lend runs eager work as if it were one of the pool's launches on s, so that the two
// share their scratch: prefill, say, and the graphs that decode.
//
// Meanwhile Alloc on s draws on the pool's shared pages, which grow if they must. What work
// leaves live there is freed when it returns, unless [Lent.Transient] keeps it. If work fails
// or panics, its transient and lasting buffers are freed too. Other streams may use the
// buffers, with On as ever, but no graph can. Named pools serve as they always do.
//
// On the device the work follows the pool's earlier launches, and the later ones follow it.
// On the host they wait until it returns, as for [Scope.Eager]. So work cannot launch the
// pool's graphs, lend on s again or release s: the error is [alloc.ErrBusy].
//
// The graphs keep their pages, so a launch never fails for want of memory. Pages that only
// lent work needs stay for the next call, until memory is short or is trimmed. A pool made
// with [CallerOrdered] refuses with [alloc.ErrUnsupported].
func (p *Pool) Lend(s alloc.Stream, work func(*Lent) error) error {
	return p.LendContext(context.Background(), s, work)
}

// LendContext is Lend that stops waiting for the pool's other work when ctx ends. It has then not called work.
func (p *Pool) LendContext(ctx context.Context, s alloc.Stream, work func(*Lent) error) error {
	if err := fault.Require("the work", work != nil); err != nil {
		return err
	}
	return (*graph.Pool)(p).Lend(ctx, heap.Stream(s), func(l *graph.Loan) error { return work((*Lent)(l)) })
}

// Lent is a call of [Pool.Lend] in progress.
type Lent graph.Loan

// Transient keeps a buffer of the work as an output, on the shared pages. It is valid until
// the pool's next launch or Lend, and a use after that is [alloc.ErrTransient]. Free it
// before the next Lend, which cannot otherwise use its room.
func (l *Lent) Transient(output alloc.Buffer) error {
	return (*graph.Loan)(l).MarkTransient(heap.Buffer(output))
}

// AllocLasting returns a buffer in the pool that overlaps no scratch, and is valid until
// it is freed. Graphs can use it.
func (l *Lent) AllocLasting(size int64) (alloc.Buffer, error) {
	b, err := (*graph.Loan)(l).AllocLasting(arena.Request{N: size})
	return alloc.Buffer(b), err
}
