// Package sleep gives a pool's physical pages back to the driver while it keeps its
// addresses, and later puts new pages under them.
//
// How far a pool is in that is [pages.SleepState], in its account. The heap's lock
// guards everything here but the kernel.
package sleep

import (
	"cmp"
	"context"
	"fmt"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/pinned"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/snapshot"
)

// Graphs is what sleep needs to know of an allocator's graphs.
type Graphs interface {
	// WorkOn returns fences after the launches of the live graphs that use a pool. It fails while a
	// capture or a launch that uses it is in progress. A launch that begins later sees
	// that the pool is not awake.
	WorkOn(*heap.State, *heap.Pool) (timeline.Fences, error)
	// Windows returns the address ranges of the pool's graphs.
	Windows(*heap.State, *heap.Pool) []*pages.Range
}

// Sleeper puts one allocator's pools to sleep.
type Sleeper struct {
	graphs Graphs
	host   *pinned.Cache
	saved  map[*heap.Pool]*hostCopy
	kernel kernel
}

// New returns a Sleeper that saves contents in host.
func New(graphs Graphs, host *pinned.Cache) *Sleeper {
	return &Sleeper{graphs: graphs, host: host, saved: map[*heap.Pool]*hostCopy{}}
}

// Sleep releases a pool's pages and keeps its addresses.
func (s *Sleeper) Sleep(ctx context.Context, handle *heap.Handle, keepContents bool) error {
	return handle.Exclusive(func(st *heap.State, p *heap.Pool) error {
		if err := cmp.Or(fault.RequireContext(ctx), canSleep(p)); err != nil {
			return err
		}
		defer s.DropIfUnneeded(st, p)
		st.SetSleepState(p, pages.FallingAsleep)
		err := s.awaitWork(ctx, st, p)
		if err == nil && keepContents {
			err = s.save(st, p)
		}
		if err = cmp.Or(err, st.Heap().Err()); err != nil {
			st.SetSleepState(p, pages.Awake)
			return err
		}
		if !keepContents {
			s.drop(p)
		}
		st.SetSleepState(p, pages.Asleep)
		st.Heap().Events.Add(snapshot.Event{Action: snapshot.Sleep, Pool: p.ID(), Stream: snapshot.NoStream})
		layouts := s.layouts(st, p)
		suspend(st, layouts, len(layouts))
		return st.Heap().Device.Failure()
	})
}

func canSleep(p *heap.Pool) error {
	switch {
	case !p.Awake():
		return fault.ErrAsleep
	case !p.Sleepable:
		return fmt.Errorf("%w: the pool was not made able to sleep", fault.ErrUnsupported)
	case p.Plain || hasPlain(p, func(c *heap.Cache) bool { return c.Counts().Live > 0 || c.InGraph() }):
		return errPlain
	}
	return nil
}

var errPlain = fmt.Errorf("%w: plain segments cannot keep their addresses in sleep", fault.ErrUnsupported)

// hasPlain reports whether the pool fell back to plain segments, for want of addresses, in a
// cache that inUse accepts.
func hasPlain(p *heap.Pool, inUse func(*heap.Cache) bool) (found bool) {
	p.EachCache(func(c *heap.Cache) { found = found || c.Whole && c.Size() > 0 && inUse(c) })
	return found
}

// awaitWork waits for all work that may touch the pool's memory.
func (s *Sleeper) awaitWork(ctx context.Context, st *heap.State, p *heap.Pool) error {
	fences, err := s.graphs.WorkOn(st, p)
	if err != nil {
		return err
	}
	fences.Merge(p.AllWork())
	fences.Sort()
	err = st.Await(ctx, fences...)
	every := func(*heap.Cache) bool { return true }
	if err == nil && hasPlain(p, every) {
		st.SweepAll() // with their work finished, idle ones leave the pool
		if hasPlain(p, every) {
			return errPlain
		}
	}
	return err
}

// Wake gives a sleeping pool its pages again, or leaves all of it asleep.
func (s *Sleeper) Wake(ctx context.Context, handle *heap.Handle) error {
	return handle.Exclusive(func(st *heap.State, p *heap.Pool) error {
		switch err := fault.RequireContext(ctx); {
		case err != nil:
			return err
		case p.Awake():
			return nil
		case p.SleepState().InTransition():
			return fmt.Errorf("%w: the pool is falling asleep or waking", fault.ErrBusy)
		}
		st.SweepAll() // what was freed in sleep needs no pages
		st.SetSleepState(p, pages.Waking)
		outcome := pages.Asleep
		defer func() { // also if the out-of-memory hook panics
			st.SetSleepState(p, outcome)
			s.DropIfUnneeded(st, p)
		}()
		if err := s.resume(ctx, st, p); err != nil {
			return err
		}
		outcome = pages.Awake
		st.Heap().Events.Add(snapshot.Event{Action: snapshot.Wake, Pool: p.ID(), Stream: snapshot.NoStream})
		return nil
	})
}
