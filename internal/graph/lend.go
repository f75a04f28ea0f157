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

// Lent work is eager work that runs on the scratch of a pool's graphs.
//
// The work takes a place in the order of the pool's launches, and allocates from a window
// over the same shared pages as theirs. The graphs keep those pages mapped throughout, so a
// launch needs no memory. The window stays too, so the next loan needs no driver call.

// A lender is what one pool keeps from loan to loan. It is the stage of a footprint, so that sleep,
// Close and snapshots find it. But for open, the pool's turn guards it.
type lender struct {
	*common
	// usual is in the window, if there is one. plain serves when addresses have run out.
	// Each loan follows the last, so both move to the stream of whichever is open.
	usual, plain *heap.Cache
	open         atomic.Bool // whether a loan is

	// These are reused from loan to loan.
	buffers []heap.Buffer
	work    timeline.Fences
}

func (l *lender) busy() bool             { return l.open.Load() }
func (*lender) describe(*snapshot.Graph) {}

// Launches implements [heap.Launcher]. The lender's caches know of all its work.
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
	// Close and Sleep change their state and then look at busy, so one of the two sees the other.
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
	loan.member.Queued(line.Now()) // Begin has handed the earlier readers on to line
	if l.usual.Line() != line {
		l.set.heap.Inspect(func(*heap.State) {
			l.eachCache(func(c *heap.Cache) { c.SwitchLine(line) })
		})
	}
	loan.open(line.Now().Epoch)
	return nil
}

// precedeNextLaunch puts the loan's work before the pool's next launch, also that on other
// streams. The arena would keep their blocks from being reused, but graphs do not ask it.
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
