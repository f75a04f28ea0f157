package graph

import (
	"fmt"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/graph/launch"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/snapshot"
)

// Lent work is eager work that runs on the scratch of a pool's graphs.
//
// The work takes a place in the order of the pool's launches, and allocates from a window
// over the same shared pages as theirs. The graphs keep those pages mapped throughout, so a
// launch needs no memory. The window stays too, so the next loan needs no driver call.

// Lender is what one pool keeps from loan to loan. But for busy, the pool's turn guards it.
type Lender struct {
	turn  *launch.Turn
	order *launch.Order
	// usual is in the window, if there is one. plain serves when addresses have run out.
	// Each loan follows the last, so both move to the stream of whichever is open.
	usual, plain *heap.Cache
	busy         atomic.Bool

	// These are reused from loan to loan.
	buffers []heap.Buffer
	work    timeline.Fences
}

// NewLender returns the lender of a pool, with its caches. They may be the same.
func NewLender(turn *launch.Turn, order *launch.Order, usual, plain *heap.Cache) *Lender {
	return &Lender{turn: turn, order: order, usual: usual, plain: plain}
}

// Busy reports whether a loan is open.
func (l *Lender) Busy() bool { return l.busy.Load() }

// Run runs work in a loan to s. The caller has the pool's turn. checkOpen fails if the
// allocator has closed.
func (l *Lender) Run(s heap.Stream, checkOpen func() error, work func(*Loan) error) (err error) {
	// Close and Sleep change their state and then look at busy, so one of the two sees the other.
	l.busy.Store(true)
	defer l.busy.Store(false)
	if err := checkOpen(); err != nil {
		return err
	}
	if !l.usual.Pool.Awake() {
		return fault.ErrAsleep
	}
	loan := &Loan{lender: l, stream: s, member: launch.Member{Order: l.order}, buffers: l.buffers}
	loan.hook = hook{loan}
	if err := s.BeginLoan(&loan.hook); err != nil {
		return err
	}
	line := s.Entry().Line
	if err := l.follow(loan, line); err != nil {
		s.EndLoan()
		return fmt.Errorf("gpumem: order the lent work of pool %q: %w", l.usual.Pool.Name, err)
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
func (l *Lender) follow(loan *Loan, line *timeline.Timeline) error {
	if err := loan.member.Begin(line); err != nil {
		return err
	}
	loan.member.Queued(line.Now()) // Begin has handed the earlier readers on to line
	if l.usual.Line() != line {
		l.usual.Pool.Heap().Inspect(func(*heap.State) {
			l.eachCache(func(c *heap.Cache) { c.SwitchLine(line) })
		})
	}
	loan.open(line.Now().Epoch)
	return nil
}

// precedeNextLaunch puts the loan's work before the pool's next launch, also that on other
// streams. The arena would keep their blocks from being reused, but graphs do not ask it.
func (l *Lender) precedeNextLaunch(loan *Loan, line *timeline.Timeline) {
	l.work = l.work[:0]
	l.eachCache(func(c *heap.Cache) { c.OtherWork(&l.work, nil) })
	l.order.Follow(l.work)
	line.NoteWork()
	loan.member.QueuedOn(line)
}

func (l *Lender) eachCache(f func(*heap.Cache)) {
	l.usual.Exclusive(func() { f(l.usual) })
	if l.plain != l.usual {
		l.plain.Exclusive(func() { f(l.plain) })
	}
}
