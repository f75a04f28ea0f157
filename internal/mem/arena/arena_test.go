package arena_test

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/history"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

func TestWhichRequestsHit(t *testing.T) {
	for name, c := range map[string]struct {
		class blocks.Class
		sleep pages.SleepState
		size  int64
		hit   bool
	}{
		"exact fit":              {blocks.Large, pages.Awake, unit, true},
		"a byte too many":        {blocks.Large, pages.Awake, unit + 1, false},
		"small, in a small unit": {blocks.Small, pages.Awake, blocks.MaxSmall, true},
		"small, in a large unit": {blocks.Large, pages.Awake, blocks.MaxSmall, false},
		"large, in a small unit": {blocks.Small, pages.Awake, blocks.MaxSmall + 1, false},
		"in a sleeping pool":     {blocks.Large, pages.Asleep, unit, false},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.Adopt(r.span(0, 1), c.class, 0)
			r.Account.SetSleepState(c.sleep)
			ref, _ := r.Alloc(c.size)
			equal(r, "Alloc hit", ref != 0, c.hit)
			_ = r.Free(ref)
			equal(r, "Serve hit", r.Serve(arena.Request{N: c.size}) != 0, c.hit)
		})
	}
}

func TestFreedBlockIsReusedAtOnceUnderANewRef(t *testing.T) {
	r := newRig(t)
	r.give(0, 1)
	before := r.sim.Calls()
	old := r.alloc(unit - 1)
	r.write(r.Line(), old)
	r.must(r.Free(old))
	ref := r.alloc(unit - 2)

	equal(r, "driver calls", r.sim.Calls(), before)
	equal(r, "the address", r.addr(ref), r.base)
	equal(r, "the old and the new Ref are live", [2]bool{r.Check(old), r.Check(ref)}, [2]bool{false, true})
	equal(r, "a second free is refused", errors.Is(r.Free(old), fault.ErrFreed), true)
	equal(r, "the counters", r.Counts(), arena.Counters{Live: unit - 2, PeakLive: unit - 1, Allocs: 2, Frees: 1})
}

func TestAlignedRequestLeavesTheGapFree(t *testing.T) {
	r := newRig(t)
	r.give(0, 4)
	r.alloc(unit + unit/4)
	equal(r, "the aligned address", r.addr(r.Serve(arena.Request{N: 2 * unit, Align: unit})), r.base.Add(2*unit))
	equal(r, "the next address", r.addr(r.alloc(3*unit/4)), r.base.Add(unit+unit/4))
}

func TestMemoryJoinsAndLeaves(t *testing.T) {
	r := newRig(t)
	r.give(0, 1)
	r.give(2, 4)
	r.give(1, 2)
	equal(r, "segments once the gap is filled", r.shared.Index.Len(), 1)
	ref := r.alloc(3 * unit / 4)
	r.wantHoles("beside a buffer", r.span(1, 4))

	middle := r.holes()[0]
	middle.Span = r.span(2, 3)
	r.Cut(middle)
	r.must(r.Free(ref))
	r.wantHoles("after a cut and a free", r.span(0, 2), r.span(3, 4))
	equal(r, "segments", r.shared.Index.Len(), 2)
	equal(r, "the arena's and the pool's bytes", [2]int64{r.Size(), r.Account.Bytes()}, [2]int64{3 * unit, 3 * unit})
}

func TestPlainSegmentsLeaveOnlyWhole(t *testing.T) {
	r := newRig(t)
	r.Whole = true
	r.give(0, 2)
	r.give(2, 5)
	r.alloc(unit)
	r.wantHoles("with a buffer in the first segment", r.span(2, 5))
}

func TestBuffersAreFoundByAddress(t *testing.T) {
	r := newRig(t)
	r.Adopt(r.span(0, 1), blocks.Small, 0)
	r.FreeAddress(r.base, arena.Freeing{}) // from here on, the table has to follow each call
	const size = 2 * blocks.Granule
	refs := make([]arena.Ref, 1000)
	for i := range refs {
		refs[i] = r.alloc(size)
	}
	for i := 0; i < len(refs); i += 3 {
		r.must(r.Free(refs[i]))
	}
	for n := range refs {
		i := n * 617 % len(refs) // jump about
		p, want := r.base.Add(int64(i)*size), refs[i].Index()
		if i%3 == 0 {
			want = blocks.None
		}
		equal(r, "the buffer around its last byte", r.Locate(r.shared.Index.Find(p), p+size-1), want)
		equal(r, "freeing from inside the buffer", r.FreeAddress(p+blocks.Granule, arena.Freeing{}), false)
		equal(r, "freeing from its start", r.FreeAddress(p, arena.Freeing{}), want != blocks.None)
		equal(r, "the buffer is still live", r.Check(refs[i]), false)
	}
}

func TestDonorsAreArenasWithFreesInTheOrderMade(t *testing.T) {
	r := newRig(t)
	first, noFrees, last := r.Arena, r.newArena(), r.newArena()
	for i, a := range []*arena.Arena{last, noFrees, first} {
		r.Arena = a
		r.give(int64(i), int64(i)+1)
		if ref := r.alloc(unit); a != noFrees {
			r.must(r.Free(ref))
		}
	}
	equal(r, "the donors are right", slices.Equal(r.shared.Donors(nil), []*arena.Arena{first, last}), true)
	r.must(r.Free(r.alloc(unit)))
	equal(r, "new donors while it is still listed", len(r.shared.Donors(nil)), 0)
	r.Unlist()
	r.must(r.Free(r.alloc(unit)))
	equal(r, "new donors after it was unlisted", len(r.shared.Donors(nil)), 1)
}

func TestStitchedBufferClaimsItsPiecesAndTheirPast(t *testing.T) {
	r := newRig(t)
	r.give(0, 3)
	left, _, right := r.alloc(unit), r.alloc(unit), r.alloc(unit)
	r.must(r.Free(left))
	r.must(r.Line().Now().Wait(context.Background()))
	r.write(r.Line(), right)
	r.must(r.Free(right))

	alias, pieces := new(arena.Alias), []segments.Span{r.span(2, 3), r.span(0, 1)}
	alias.Span = r.span(4, 6)
	ref := r.Stitch(arena.Request{N: 2 * unit}, alias, 0, pieces, r.holes())
	equal(r, "the address", r.addr(ref), alias.Addr)
	r.wantHoles("while it is live")
	r.write(r.line(), ref)
	r.sim.Finish()
	equal(r, "idle while its buffer is live", alias.Idle(timeline.Poller{}), false)

	r.must(r.Free(ref))
	r.sim.Finish()
	r.must(r.sim.Enqueue(r.Line().Raw))
	r.Drain()
	r.wantHoles("after its free", r.span(0, 1), r.span(2, 3))
	equal(r, "idle with work queued", alias.Idle(timeline.Poller{}), false)
	r.sim.Finish()
	equal(r, "idle", alias.Idle(timeline.Poller{}), true)
}

func TestWatchedArenaLogsItsCalls(t *testing.T) {
	r := newRig(t)
	r.give(0, 2)
	r.alloc(unit)
	log, other := history.Start(10), r.line()
	defer log.Stop()
	r.Watch(log, 0)
	ref := r.alloc(unit - 1)
	r.write(other, ref)
	r.write(other, ref)
	r.must(r.Free(ref))

	addr, got := uint64(r.base.Add(unit)), log.View().Events()
	for i := range got {
		got[i].Time = 0
	}
	if want := []snapshot.Event{
		{Action: snapshot.Alloc, Addr: addr, Size: unit - 1, Stream: r.Line().ID},
		{Action: snapshot.Use, Addr: addr, Stream: other.ID},
		{Action: snapshot.Free, Addr: addr, Size: unit - 1, Stream: r.Line().ID},
	}; !slices.Equal(got, want) {
		t.Errorf("got events %+v, want %+v", got, want)
	}
}
