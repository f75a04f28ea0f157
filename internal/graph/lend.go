package graph

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/graph/launch"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/snapshot"
)

// Lent work is eager work that runs in the scratch memory of a pool's graphs. A loan is one call of it.
//
// A loan is ordered among the pool's launches as if it were one. It allocates from a window of
// its own, over the same shared pages as the graphs' windows. The graphs keep those pages
// mapped throughout, so a launch never needs memory. The window is kept between loans, so the
// next loan needs no driver call.

// A lender is the state that one pool keeps between loans. It has a footprint, as a graph does, so
// that sleep, Close and snapshots find its memory. The pool's turn guards every field except open.
type lender struct {
	*common
	// usual is the cache in the window, if there is a window. plain serves when addresses have run
	// out. Loans run one at a time, so they share these caches, which move to each loan's stream.
	usual, plain *heap.Cache
	open         atomic.Bool // a loan is in progress

	// These are reused from loan to loan.
	buffers []heap.Buffer
	work    timeline.Fences
}

func (l *lender) busy() bool             { return l.open.Load() }
func (*lender) describe(*snapshot.Graph) {}

// Launches implements [heap.Launcher]. It returns nothing, since the lender's caches track all its work.
func (*lender) Launches() timeline.Fences { return nil }

// Lend runs work as if it were one of the pool's launches on s.
func (p *Pool) Lend(ctx context.Context, s heap.Stream, work func(*Loan) error) error {
	if err := cmp.Or(fault.RequireContext(ctx), s.Running("lend a pool's memory")); err != nil {
		return err
	}
	pool, err := p.Handle().PoolIn(s.Heap())
	if err != nil {
		return err
	}
	if pool.Role == heap.CallerOrdered {
		return errOrdered
	}
	c, line := p.common, s.Entry().Line
	if line.Undeclared { // the next launch could not wait for every user of the scratch
		return fmt.Errorf("%w: lent work on a stream with undeclared uses", fault.ErrUnsupported)
	}
	if err := c.turn.Take(ctx, pool.Name, line); err != nil {
		return fmt.Errorf("gpumem: lend pool %q: %w", pool.Name, err)
	}
	defer c.turn.Give()
	if c.lender == nil {
		if err := p.handle.Exclusive(func(st *heap.State, _ *heap.Pool) error { return c.addLender(st, line) }); err != nil {
			return err
		}
	}
	return c.lender.run(s, work)
}

func (c *common) addLender(st *heap.State, line *timeline.Timeline) error {
	if !c.pool.Awake() {
		return fault.ErrAsleep
	}
	f, set := &footprint{common: c, role: heap.Lent, needs: []*heap.Pool{c.pool}}, c.set
	var shared heap.Backing
	if !c.pool.Plain {
		w, err := st.OpenWindow(c.scratch)
		if err == nil {
			w.Loosen()
			f.window, shared = w, lentBacking{windowBacking{w}}
		} else if !errors.Is(err, pages.ErrNoAddresses) {
			return err
		}
	}
	c.lender = &lender{common: c}
	set.add(f, c.lender)
	c.lender.plain = f.addCache(st, heap.Plain{}, line)
	if c.lender.usual = c.lender.plain; shared != nil {
		c.lender.usual = f.addCache(st, shared, line)
	}
	return nil
}

// run runs work in a loan to s. The caller has the pool's turn.
func (l *lender) run(s heap.Stream, work func(*Loan) error) (err error) {
	// Close and Sleep change their state and then call busy. A loan does the reverse, so at
	// least one of the two sees the other.
	l.open.Store(true)
	defer l.open.Store(false)
	if err := l.set.heap.Admit(); err != nil {
		return err
	}
	if !l.pool.Awake() {
		return fault.ErrAsleep
	}
	loan := &Loan{lender: l, stream: s, member: launch.Member{Order: &l.order}, buffers: l.buffers}
	loan.hook = hook{loan}
	if err := s.BeginLoan(&loan.hook); err != nil {
		return err
	}
	line := s.Entry().Line
	if err := l.follow(loan, line); err != nil {
		s.EndLoan()
		return fmt.Errorf("gpumem: order the lent work of pool %q: %w", l.pool.Name, err)
	}
	loan.log(snapshot.BeginLend, 0)
	succeeded := false
	defer func() { // also on a panic or Goexit
		s.EndLoan()
		l.buffers = loan.end(succeeded)
		l.precedeNextLaunch(loan, line)
		loan.log(snapshot.EndLend, 0)
	}()
	err = l.turn.Eager(line, func() error { return work(loan) })
	succeeded = err == nil
	return err
}

// follow makes line wait for the pool's earlier launches, and opens the loan.
func (l *lender) follow(loan *Loan, line *timeline.Timeline) error {
	if err := loan.member.Begin(line); err != nil {
		return err
	}
	loan.member.Queued(line.Now()) // Begin has made line wait for the earlier readers, so this fence covers them
	if l.usual.Line() != line {
		l.set.heap.Inspect(func(*heap.State) {
			l.eachCache(func(c *heap.Cache) { c.SwitchLine(line) })
		})
	}
	loan.open(line.Now().Epoch)
	return nil
}

// precedeNextLaunch makes the pool's next launch wait for the loan's work, including other
// streams' uses of its buffers. The arena tracks those uses, but a graph overwrites the shared
// pages without asking the arena.
func (l *lender) precedeNextLaunch(loan *Loan, line *timeline.Timeline) {
	l.work = l.work[:0]
	l.eachCache(func(c *heap.Cache) { c.OtherWork(&l.work, nil) })
	l.order.Follow(l.work)
	line.NoteWork()
	loan.member.QueuedOn(line)
}

func (l *lender) eachCache(f func(*heap.Cache)) {
	l.usual.Exclusive(func() { f(l.usual) })
	if l.plain != l.usual {
		l.plain.Exclusive(func() { f(l.plain) })
	}
}
