// Package sleep gives physical pages back to the driver while it keeps their addresses, and later
// puts new pages under them. It does that for a group of pools: one that owns whole pages, or all that
// have pages, which is the whole allocator's sleep in whole.go.
//
// How far a pool is in that is [pages.SleepState], in its account. The heap's lock
// guards everything here but the kernel.
package sleep

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/pinned"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/pools"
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
	// Registered returns the pools of whose pages NCCL may have its own mapping, for a live graph.
	Registered(*heap.State) []*heap.Pool
}

// Sleeper puts one allocator's pools to sleep.
type Sleeper struct {
	graphs Graphs
	host   *pinned.Cache
	saved  map[*heap.Pool]*hostCopy
	kernel kernel
	// changing is set while the whole allocator is falling asleep or waking, which may be with no pool in transition.
	changing bool
	// together has the pools that went to sleep with the whole allocator, and so wake with it even if they have no handle.
	together map[*heap.Pool]bool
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
		var discard []pools.ID
		if !keepContents {
			discard = append(discard, p.ID())
		}
		return s.sleep(st, []*heap.Pool{p}, discard, func() error {
			fences, err := s.graphs.WorkOn(st, p)
			if err != nil {
				return err
			}
			fences.Merge(p.AllWork())
			fences.Sort()
			return st.Await(ctx, fences...)
		}, func() error { return nil })
	})
}

// sleep puts a group of pools to sleep, or changes nothing. awaitWork waits for all work that may touch their memory.
// lastChance is called once nothing else can fail.
func (s *Sleeper) sleep(st *heap.State, group []*heap.Pool, discard []pools.ID, awaitWork, lastChance func() error) error {
	defer s.DropUnneeded(st, group...)
	st.SetSleepState(pages.FallingAsleep, group...)
	err := awaitWork()
	if err == nil {
		err = shedPlain(st, group)
	}
	if err == nil {
		err = s.save(st, slices.DeleteFunc(slices.Clone(group), func(p *heap.Pool) bool { return slices.Contains(discard, p.ID()) }))
	}
	if err == nil {
		err = lastChance()
	}
	if err = cmp.Or(err, st.Heap().Err()); err != nil {
		st.SetSleepState(pages.Awake, group...)
		return err
	}
	layouts := s.layouts(st, group, false)
	suspend(st, layouts, len(layouts))
	st.SetSleepState(pages.Asleep, group...)
	for _, p := range group {
		if slices.Contains(discard, p.ID()) {
			s.drop(st, p)
		}
		st.Heap().Events.Add(snapshot.Event{Action: snapshot.Sleep, Pool: p.ID(), Stream: snapshot.NoStream})
	}
	return st.Heap().Device.Failure()
}

func canSleep(p *heap.Pool) error {
	switch {
	case !p.Awake():
		return fault.ErrAsleep
	case !p.Sleepable:
		return fmt.Errorf("%w: the pool was not made able to sleep", fault.ErrUnsupported)
	case needsPlain(p):
		return errPlain
	}
	return nil
}

var errPlain = fmt.Errorf("%w: plain segments cannot keep their addresses in sleep", fault.ErrUnsupported)

// needsPlain reports whether a pool has plain segments that no wait will set free.
func needsPlain(p *heap.Pool) bool {
	return p.Plain || hasPlain(p, func(c *heap.Cache) bool {
		_, held := c.Parked()
		return c.Counts().Live+held > 0 || c.KeepsIdle()
	})
}

// hasPlain reports whether the pool fell back to plain segments, for want of addresses, in a
// cache that inUse accepts.
func hasPlain(p *heap.Pool, inUse func(*heap.Cache) bool) (found bool) {
	p.EachCache(func(c *heap.Cache) { found = found || c.Whole && c.Size() > 0 && inUse(c) })
	return found
}

// shedPlain takes the idle plain segments from pools whose work has finished.
func shedPlain(st *heap.State, group []*heap.Pool) error {
	anyPlain := func(p *heap.Pool) bool { return hasPlain(p, func(*heap.Cache) bool { return true }) }
	if slices.ContainsFunc(group, anyPlain) {
		if st.SweepAll(); slices.ContainsFunc(group, anyPlain) {
			return errPlain
		}
	}
	return nil
}

// Wake gives a sleeping pool its pages again, or leaves all of it asleep.
func (s *Sleeper) Wake(ctx context.Context, handle *heap.Handle) error {
	return handle.Exclusive(func(st *heap.State, p *heap.Pool) error {
		switch err := awaitKept(ctx, st, p); {
		case err != nil:
			return err
		case p.Awake():
			return nil
		case st.Heap().Asleep():
			return fmt.Errorf("%w: the whole allocator sleeps, and no pool can wake alone", fault.ErrAsleep)
		case p.SleepState().InTransition():
			return errInTransition
		}
		st.SweepAll() // what was freed in sleep needs no pages
		return s.wake(ctx, st, []*heap.Pool{p})
	})
}

// awaitKept comes before a wake. Work may have gone on in the pages that a pool had to keep, so
// what has been freed in such a pool can go only after a wait. It drops the heap's lock.
func awaitKept(ctx context.Context, st *heap.State, some ...*heap.Pool) error {
	if err := fault.RequireContext(ctx); err != nil || !slices.ContainsFunc(some, (*heap.Pool).KeepsPages) {
		return err
	}
	return st.Await(ctx, st.Heap().Device.Whole().Now())
}

var errInTransition = fmt.Errorf("%w: a pool is falling asleep or waking", fault.ErrBusy)

// wake wakes a group of pools, or leaves them all asleep.
func (s *Sleeper) wake(ctx context.Context, st *heap.State, group []*heap.Pool) error {
	st.SetSleepState(pages.Waking, group...)
	outcome := pages.Asleep
	defer func() { // also if the out-of-memory hook panics
		st.SetSleepState(outcome, group...)
		s.DropUnneeded(st, group...)
	}()
	if err := s.resume(ctx, st, group); err != nil {
		return err
	}
	outcome = pages.Awake
	for _, p := range group {
		st.Heap().Events.Add(snapshot.Event{Action: snapshot.Wake, Pool: p.ID(), Stream: snapshot.NoStream})
	}
	return nil
}
