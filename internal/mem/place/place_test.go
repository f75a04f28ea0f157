package place

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
)

func TestGrowthContinuesTheLastHoleAndEndsWithTheBuffer(t *testing.T) {
	r := newRig(t)
	refs := r.alloc(5*mib, 5*mib, 30*mib)
	equal(r, "the gap after the first buffer", r.addr(refs[1]), r.addr(refs[0]).Add(5*mib))
	equal(r, "pages", fmt.Sprint(r.pageSizes(0)), "[6 4 16 14]")
}

func TestGrowthJoinsTwoHoles(t *testing.T) {
	r := newRig(t)
	refs := r.alloc(4*mib, 2*mib, 2*mib, 2*mib)
	start := r.addr(refs[0])
	r.release(refs[:3]...)
	r.disown()
	r.Evict(r.Range.Bindings(r.Range.Idle())[1:2])
	equal(r, "the buffer's address", r.addr(r.alloc(8 * mib)[0]), start)
	equal(r, "pages", fmt.Sprint(r.pageSizes(0)), "[4 2 2 2]")
}

func TestOnlyATightJobTakesTheSmallBuffersIdlePages(t *testing.T) {
	for tight, want := range map[bool]int64{false: 2 * unit, true: unit} {
		r := newRig(t)
		r.release(r.alloc(kib)...)
		r.disown()
		j := r.job(unit)
		j.Tight = tight
		r.serve(j)
		equal(r, fmt.Sprint("reserved when tight is ", tight), r.store.Reserved(), want)
	}
}

func TestFirstPagesFollowTheBuffersSize(t *testing.T) {
	r := newRig(t)
	for _, c := range []struct{ size, page int64 }{{32, 16}, {1024, 8}, {128, 16}, {14, 14}, {1024, 8}} {
		from := r.Range.Used()
		r.alloc(c.size * mib)
		equal(r, fmt.Sprintf("the first page under %d MiB", c.size), r.pageSizes(from)[0], c.page)
	}
}

func TestPagesDoubleWithEachGrowthAfterACalm(t *testing.T) {
	r := newRig(t)
	for _, want := range []int64{8, 32, 64, 64} {
		for range 2 { // growth with no calm before it changes nothing
			from := r.Range.Used()
			r.alloc(1280 * mib)
			equal(r, "the first page", r.pageSizes(from)[0], want)
		}
		for range 100 {
			r.release(r.alloc(kib)...)
		}
	}
}

func TestDoubledPagesStayWithinASixteenthOfTheirBuffer(t *testing.T) {
	r := newRig(t)
	r.sizer.doublings = 2
	for _, c := range []struct{ size, page int64 }{{128, 32}, {640, 40}, {2048, 64}} {
		from := r.Range.Used()
		r.alloc(c.size * mib)
		equal(r, fmt.Sprintf("the first page under %d MiB", c.size), r.pageSizes(from)[0], c.page)
	}
}

func TestBuffersThatCreepUpNeedFewMappings(t *testing.T) {
	const caches, rounds = 24, 60
	r := newRig(t)
	live := r.alloc(slices.Repeat([]int64{mib}, caches)...)
	for round := range int64(rounds) {
		for i, old := range live {
			live[i] = r.alloc((round + 2) * 700 * kib)[0]
			r.release(old)
		}
	}
	if waste := r.store.Peak() - r.arena.Counts().PeakLive; r.Made > caches*rounds/5 || waste > r.arena.Counts().PeakLive/5 {
		t.Errorf("%d buffers took %d mappings, and wasted %d MiB", caches*rounds, r.Made, waste/mib)
	}
}

func TestWithNoSourceOnlyFreeMemoryServes(t *testing.T) {
	r := newRig(t)
	r.gaps(10*mib, 10*mib)
	for size, want := range map[int64]error{20*mib + 1: ErrMustGrow, 20 * mib: nil} {
		job := r.job(size)
		job.Source = nil
		if _, err := r.Place(job); !errors.Is(err, want) {
			t.Errorf("%d bytes: got %v, want %v", size, err, want)
		}
	}
}

func TestStitchUsesBothEndsOfPagesToTheByte(t *testing.T) {
	r := newRig(t)
	r.release(r.alloc(16*mib, 16*mib, 16*mib, 16*mib)...)
	//                    page 0       | 1     | 2     | 3
	refs := r.alloc(3*mib+kib, 13*mib-kib, 16*mib, 16*mib, 7*mib-512, 9*mib+512)
	r.release(refs[1], refs[4])
	before := r.store.Reserved()
	stitched := r.alloc(20*mib - kib - 512)[0]
	equal(r, "growth", r.store.Reserved()-before, 0)
	equal(r, "mappings", r.Len(), 1)
	r.checkBacking(stitched)
}

func TestOnlyATightJobStitchesToSaveLittle(t *testing.T) {
	for name, size := range map[string]int64{"a small buffer": maxUnstitched, "a small saving": gib} {
		for tight, want := range map[bool]int{false: 0, true: 1} {
			r := newRig(t)
			r.gaps(4*mib, 4*mib)
			job := r.job(size)
			job.Tight = tight
			r.serve(job)
			equal(r, fmt.Sprintf("%s, tight %t: mappings", name, tight), r.Len(), want)
		}
	}
}

func TestKeptMappingServesSmallerAndAlignedBuffers(t *testing.T) {
	r := newRig(t)
	r.gaps(40*mib, 32*mib, 16*mib)
	r.release(r.alloc(88 * mib)...)
	calls := r.device.Sim.Calls("MemMap", "MemCreate")
	r.alloc(16*mib, 33*mib+256) // the second takes the start of the mapping's first run
	job := r.job(36 * mib)
	job.Align = mib
	ref := r.serve(job)
	equal(r, "further driver calls", r.device.Sim.Calls("MemMap", "MemCreate"), calls)
	equal(r, "misalignment", r.addr(ref)%cuda.DevicePtr(mib), 0)
	r.checkBacking(ref)
}

// A buffer at the seam stays mapped while pages on either side of it leave.
func TestForgetKeepsWhatLiesBetweenLeavingPages(t *testing.T) {
	r := newRig(t)
	first, second := r.alloc(16*mib, 16*mib, unit), r.alloc(16*mib, 16*mib, unit)
	r.release(first[0], first[1], second[0], second[1]) // two holes of two pages each
	r.release(r.alloc(64 * mib)...)
	blockers := r.alloc(16*mib, 16*mib, 16*mib, 16*mib)
	slices.SortFunc(blockers, func(a, b arena.Ref) int { return int(r.addr(a) - r.addr(b)) })
	r.release(blockers[1], blockers[2])
	middle := r.alloc(32 * mib)[0]
	equal(r, "mappings made", r.Made, 1)

	r.release(blockers[0], blockers[3])
	r.disown()
	r.Evict(r.Range.Bindings(r.Range.Idle()))
	equal(r, "the driver's mappings, with two at the alias", r.device.Sim.Usage().Mappings, len(r.pageSizes(0))+2)
	equal(r, "addresses left in the mapping", r.mappings[0].Size, 32*mib)
	equal(r, "the index finds the buffer", r.arena.Locate(r.index.Find(r.addr(middle)), r.addr(middle)), middle.Index())
	r.checkBacking(middle)

	r.release(middle)
	r.disown()
	r.Evict(r.Range.Bindings(r.Range.Idle())[:1])
	equal(r, "mappings once a page at the seam has left", r.Len(), 0)
}

func TestBusyMappingsAreKeptWithFewQuestionsToTheDriver(t *testing.T) {
	r := newRig(t)
	r.gaps(slices.Repeat([]int64{6 * mib}, 2*maxMappings)...)
	for _, ref := range r.alloc(slices.Repeat([]int64{12 * mib}, maxMappings)...) {
		r.must(r.device.Sim.Enqueue(r.arena.Line().Raw, sim.Write(r.addr(ref), 12*mib)))
		r.release(ref)
	}
	before := r.device.Sim.Calls("EventQuery", "StreamQuery")
	equal(r, "there is room for one more", r.makeRoom(1), false)
	if asked := r.device.Sim.Calls("EventQuery", "StreamQuery") - before; asked > 2 {
		t.Errorf("it asked %d times about one stream", asked)
	}
	r.device.Sim.Finish()
	equal(r, "there is room once the work has finished", r.makeRoom(1), true)
	equal(r, "mappings", r.Len(), maxMappings-1)
}

func TestArenaThatOwnsPagesTakesThemWhole(t *testing.T) {
	r := newRig(t)
	r.release(r.alloc(16*mib, 16*mib)...)
	r.disown()
	r.Range.Own(pages.Run{Start: smallZone(r.Range), End: smallZone(r.Range) + 1}) // by another pool
	r.arena.OwnsPagesOf = r.Range
	r.alloc(3 * mib)
	equal(r, "owned units", fmt.Sprint(slices.Collect(r.Range.Owned().Runs())), "[{1024 1025} {1032 1040}]")
	equal(r, "holes that could leave", len(r.arena.Holes(nil, unit)), 0)
}

func TestExchangeTakesOnlyPagesWhoseWorkHasFinished(t *testing.T) {
	r := newRig(t)
	refs := r.alloc(8*mib, unit, 8*mib, unit)
	r.release(refs[0])
	r.must(r.arena.Line().Now().Wait(t.Context()))
	r.must(r.device.Sim.Enqueue(r.arena.Line().Raw, sim.Write(r.addr(refs[2]), 8*mib)))
	r.release(refs[2])
	r.full = true
	stitched := r.alloc(16 * mib)[0]
	equal(r, "pages", fmt.Sprint(r.pageSizes(0)), "[2 2 2 2 2 8 2]")
	equal(r, "peak reserved", r.store.Peak(), 20*mib)
	r.must(r.arena.Line().Now().Wait(t.Context()))
	r.checkBacking(stitched)
}

func TestGraphsPagesAreNeverExchanged(t *testing.T) {
	r := newRig(t)
	r.gaps(8*mib, 8*mib)
	r.full = true
	r.Permanent.Store(true)
	r.alloc(16 * mib)
	equal(r, "pages", fmt.Sprint(r.pageSizes(0)), "[8 2 8 2]")
}

func TestFailedExchangeLeavesNoBlockWithoutPages(t *testing.T) {
	r := newRig(t)
	r.gaps(8*mib, 8*mib)
	r.full = true
	r.device.Sim.Fail(sim.Failure{Method: "MemCreate", Nth: 3})
	if _, err := r.Place(r.job(16 * mib)); !errors.Is(err, cuda.ErrUnknown) {
		t.Fatalf("got %v", err)
	}
	equal(r, "owned units with no page", r.Range.Owned().Without(r.Range.Backed(), nil).Len(), 0)
	equal(r, "the arena's size", r.arena.Size(), 2*unit)
	r.checkBacking(r.alloc(8 * mib)[0])
}

func TestMissLooksAtFewOfThousandsOfHoles(t *testing.T) {
	for name, prepare := range map[string]func(*rig){"its own": func(*rig) {}, "unowned": (*rig).disown} {
		r := newRig(t)
		r.gaps(slices.Repeat([]int64{4 * mib}, 3000)...)
		prepare(r)
		before := r.store.Reserved()
		r.alloc(40 * mib)
		if seen := len(r.free.places) + len(r.free.runs); seen > 2*enough {
			t.Errorf("%s: it looked at %d", name, seen)
		}
		r.alloc(4 * gib) // which needs a thousand of them
		equal(r, name+": growth", r.store.Reserved()-before, 0)
	}
}

func TestRandomBuffersGetTheirOwnMemory(t *testing.T) {
	for seed := range uint64(4) {
		r, random := newRig(t), rand.New(rand.NewPCG(seed, 0))
		var live []arena.Ref
		for range 400 {
			switch i := random.IntN(40); {
			case i < len(live):
				r.checkBacking(live[i])
				r.release(live[i])
				live = slices.Delete(live, i, i+1)
			case random.IntN(10) == 0:
				r.disown()
				r.Evict(slices.DeleteFunc(r.Range.Bindings(r.Range.Idle()), func(pages.Binding) bool { return random.IntN(3) > 0 }))
			default:
				job := r.job(1 + random.Int64N(64*kib<<random.IntN(12)))
				job.Align, job.Tight, r.full = 1<<random.IntN(22), random.IntN(2) == 0, random.IntN(8) == 0
				live = append(live, r.serve(job))
				equal(r, "misalignment", int64(r.addr(live[len(live)-1]))%job.Align, 0)
			}
			equal(r, "owned bytes", int64(r.Range.Owned().Len())*unit, r.arena.Size())
		}
		if r.Made < 10 {
			t.Errorf("seed %d: only %d buffers were stitched anew", seed, r.Made)
		}
	}
}
