package elastic

import (
	"slices"

	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// backing is the addresses of one elastic buffer, and the pages under them. The driver
// unmaps only whole pages, so each page is one unit. A unit is in one of three states:
//
//	bare ──Back──→ owned ──GiveBack──→ leaving ──its work finishes──→ bare
//	                 ↑──────Back──────────┘
type backing struct {
	pool      *heap.Pool
	addresses *pages.Range
	all       pages.Run
	// undeclared is the timeline of the buffer's stream if that stream has undeclared uses, and
	// otherwise nil.
	undeclared *timeline.Timeline

	// wanted is the bytes that were passed to Back, and not to GiveBack since. A unit stays owned
	// while any of its bytes is wanted.
	wanted byteSet

	departures  arena.Waitlist[*departure]
	departureOf map[int]*departure // for each unit that is leaving
}

// A departure is the units of one GiveBack, and the work that may still touch them.
type departure struct {
	runs  []pages.Run
	units int // how many units of runs have not been backed again
	work  timeline.Fences
}

func newBacking(st *heap.State, p *heap.Pool, units int) (*backing, error) {
	b := &backing{
		pool: p, addresses: st.NewRange(),
		all: pages.Run{End: units}, departureOf: map[int]*departure{},
	}
	return b, b.addresses.Extend(units)
}

// Traits implements [heap.Backing].
func (b *backing) Traits(*heap.Pool) arena.Traits {
	return arena.Traits{Kind: snapshot.Elastic, Grain: pages.UnitSize, SharesPages: true, Sparse: b.addresses}
}

// Place implements [heap.Backing]. It is called once.
func (b *backing) Place(_ *heap.State, c *heap.Cache, request arena.Request, _ heap.Effort) (arena.Ref, error) {
	c.Adopt(b.addresses.Span(b.all), blocks.Large, 0)
	return c.Serve(request), nil
}

// Release implements [heap.Backing]. The only span that can leave is the whole buffer.
func (b *backing) Release(_ *heap.State, _ *heap.Cache, spans []segments.Span) {
	if len(spans) > 0 {
		b.Close()
	} else {
		b.unmapFinished()
	}
}

// Close implements [heap.Sparse].
func (b *backing) Close() {
	b.unmap(b.addresses.Backed())
	b.addresses.Close()
	b.departures, b.departureOf = arena.Waitlist[*departure]{}, nil
}

// EachLeaving implements [heap.Sparse].
func (b *backing) EachLeaving(f func(bytes int64, work timeline.Fences)) {
	for d := range b.departures.All {
		if d.units > 0 {
			f(int64(d.units)*pages.UnitSize, d.work)
		}
	}
}

// missing returns the bytes of a run that are bare.
func (b *backing) missing(run pages.Run) int64 {
	if run.Len() == 0 {
		return 0
	}
	return int64(run.Len()-b.addresses.Backed().Count(run)) * pages.UnitSize
}

// unwant removes size bytes at offset from wanted. run is the units that those bytes touch. unwant
// returns the units that can be given back: run, less its first or last unit if that still has
// wanted bytes.
func (b *backing) unwant(run pages.Run, offset, size int64) pages.Run {
	b.wanted.set(offset, offset+size, false)
	wanted := func(unit int) bool { return b.wanted.hasAny(int64(unit)*pages.UnitSize, int64(unit+1)*pages.UnitSize) }
	if run.Len() > 0 && wanted(run.Start) {
		run.Start++
	}
	if run.Len() > 0 && wanted(run.End-1) {
		run.End--
	}
	return run
}

// mapMissing gives a page to each bare unit of a run. On an error it maps none.
func (b *backing) mapMissing(run pages.Run) error {
	_, err := b.addresses.Back(b.addresses.Backed().Gaps(run), pages.UnitSize, b.pool.Supply(true))
	return err
}

func (b *backing) unmap(units pages.Units) {
	bindings := b.addresses.Bindings(units)
	b.addresses.Unbind(bindings)
	b.pool.Supply(true).Put(pages.Pages(bindings)...)
}

// eachUnit calls f for the units of runs.
func eachUnit(runs []pages.Run, f func(unit int)) {
	for _, run := range runs {
		for unit := run.Start; unit < run.End; unit++ {
			f(unit)
		}
	}
}

// leave moves units from owned to leaving, where they stay until work has finished.
func (b *backing) leave(runs []pages.Run, work timeline.Fences) {
	work.Sort()
	for _, fence := range work {
		_ = fence.Seal() // so that later work does not keep the memory; if this fails, a poll seals it
	}
	d := &departure{runs: runs, work: work}
	eachUnit(runs, func(unit int) { b.departureOf[unit], d.units = d, d.units+1 })
	// Drop the departures whose units were all backed again. They would pile up if a range were
	// backed and given back over and over while a stream is stuck.
	if b.departures.Len() > 2*len(b.departureOf) {
		b.departures.Take(func(old *departure) bool { return old.units == 0 })
	}
	b.departures.Add(d, append(work, timeline.Fence{})) // Add needs a fence, even if there is no work
}

// workIn returns what the leaving units of a run wait for.
func (b *backing) workIn(run pages.Run) (work timeline.Fences) {
	eachUnit(b.addresses.Owned().Gaps(run), func(unit int) {
		if d := b.departureOf[unit]; d != nil {
			work.Merge(d.work)
		}
	})
	return work
}

// workToAwait returns the work to wait for before a run gets new memory. On a stream with
// undeclared uses, memory that was given back is released only after a wait for the whole device. A
// program that never waits would fill the device with such memory. So we wait once the leaving
// units are more than a 128th of the owned ones.
func (b *backing) workToAwait(run pages.Run) (work timeline.Fences) {
	const mostLeavingParts = 128
	if b.undeclared == nil || b.missing(run) <= b.pool.Supply(true).Spare() || b.addresses.IdleBytes() <= b.addresses.Owned().Size()/mostLeavingParts {
		return nil
	}
	b.EachLeaving(func(_ int64, fences timeline.Fences) { work.Merge(fences) })
	return slices.DeleteFunc(work, func(f timeline.Fence) bool { return !f.NeedsWholeDevice() })
}

// cancelLeaving cancels the departure of a run's leaving units, so that they keep their pages.
func (b *backing) cancelLeaving(run pages.Run) {
	eachUnit(b.addresses.Owned().Gaps(run), func(unit int) {
		if d := b.departureOf[unit]; d != nil {
			d.units--
			delete(b.departureOf, unit)
		}
	})
}

// unmapFinished unmaps the leaving units whose work has finished.
func (b *backing) unmapFinished() {
	if b.pool.SleepState().InTransition() { // the sleep or wake in progress holds a list of the pages
		return
	}
	var finished pages.Units
	workOf := func(d *departure) *timeline.Fences { return &d.work }
	b.departures.Release(arena.PatienceFor(true), workOf, func(_ *departure, f timeline.Fence) bool { return f.Finished() }, func(d *departure) {
		eachUnit(d.runs, func(unit int) {
			if b.departureOf[unit] == d {
				delete(b.departureOf, unit)
				finished.Add(pages.Run{Start: unit, End: unit + 1})
			}
		})
	})
	if len(finished) > 0 {
		b.unmap(finished)
	}
}
