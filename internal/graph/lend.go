package graph

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/snapshot"
)

// lentStage gives a pool's lent work a footprint, so that sleep, Close and snapshots find it.
type lentStage struct{ *Lender }

func (s lentStage) busy() bool             { return s.Busy() }
func (lentStage) discard() error           { return nil }
func (lentStage) describe(*snapshot.Graph) {}

// Launches implements [heap.Launcher]. The lender's caches know of all its work.
func (lentStage) Launches() timeline.Fences { return nil }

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
	return c.lender.Run(s, c.set.checkOpen, work)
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
			f.window, shared = w, newLentBacking(w)
		} else if !errors.Is(err, pages.ErrNoAddresses) {
			return err
		}
	}
	set.lastID++
	f.id = set.lastID
	f.name.Store(c.pool.Name)
	plain := f.addCache(st, heap.Plain{}, line)
	usual := plain
	if shared != nil {
		usual = f.addCache(st, shared, line)
	}
	c.lender = NewLender(c.turn, &c.order, usual, plain)
	f.stage, set.all[f.id], set.byPool[c.pool.ID()] = lentStage{c.lender}, f, append(set.byPool[c.pool.ID()], f)
	return nil
}
