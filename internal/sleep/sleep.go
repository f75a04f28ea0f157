// Package sleep gives physical pages back to the driver while it keeps their addresses, and later
// maps new pages at those addresses and restores their contents. It works on a group of pools. The
// group is either a single pool that owns whole pages, or every pool that has pages, when the whole
// allocator sleeps (whole.go).
//
// Each pool's [pages.SleepState] is in its account. The heap's lock guards everything here except
// the checksum kernel.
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
	// capture or a launch that uses the pool is in progress. A launch that begins later sees that
	// the pool is not awake.
	WorkOn(*heap.State, *heap.Pool) (timeline.Fences, error)
	// Windows returns the address ranges of the pool's graphs.
	Windows(*heap.State, *heap.Pool) []*pages.Range
	// Registered returns the pools whose pages NCCL may have mapped for itself, for a live graph.
	// Those pages cannot be replaced.
	Registered(*heap.State) []*heap.Pool
}

// Sleeper puts one allocator's pools to sleep.
type Sleeper struct {
	graphs Graphs
	host   *pinned.Cache
	saved  map[*heap.Pool]*hostCopy
	kernel kernel
	// changing is set while the whole allocator is falling asleep or waking. The pools' states
	// cannot show that, because the group of pools may be empty.
	changing bool
	// together is the set of pools that went to sleep with the whole allocator. They wake with it,
	// even if all their handles have been closed.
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

// sleep puts a group of pools to sleep, and saves the contents of those that are not in discard. If
// it fails, the pools stay awake. awaitWork must wait for all work that may touch their memory.
// lastChance is called once nothing else can fail, and cancels the sleep by returning an error.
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

// needsPlain reports whether a pool depends on plain (cuMemAlloc) segments, even after its work has
// finished. Such a pool cannot sleep, because freeing a plain segment loses its addresses.
func needsPlain(p *heap.Pool) bool {
	return p.Plain || hasPlain(p, func(c *heap.Cache) bool {
		_, held := c.Parked()
		return c.Counts().Live+held > 0 || c.KeepsIdle()
	})
}

// hasPlain reports whether any cache that inUse accepts has plain segments. A pool falls back to
// those when the driver cannot reserve enough addresses.
func hasPlain(p *heap.Pool, inUse func(*heap.Cache) bool) (found bool) {
	p.EachCache(func(c *heap.Cache) { found = found || c.Whole && c.Size() > 0 && inUse(c) })
	return found
}

// shedPlain takes the idle plain segments away from pools whose work has finished, and fails if any
// plain segment remains.
func shedPlain(st *heap.State, group []*heap.Pool) error {
	anyPlain := func(p *heap.Pool) bool { return hasPlain(p, func(*heap.Cache) bool { return true }) }
	if slices.ContainsFunc(group, anyPlain) {
		if st.SweepAll(); slices.ContainsFunc(group, anyPlain) {
			return errPlain
		}
	}
	return nil
}

// Wake gives a sleeping pool its pages again. If it fails, the whole pool stays asleep.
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

// awaitKept waits for the whole device before a wake, if any of the pools kept some pages during
// its sleep. Work may have gone on in those pages, so what was freed in such a pool can be released
// only after a wait. It drops the heap's lock.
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
