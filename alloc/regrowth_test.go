package alloc_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/heap"
)

const stepBuffers, stepBuffer = 16, 64 * MiB

// step allocates and frees 1 GiB, and returns how many pages that made.
func (f fixture) step(s alloc.Stream) int {
	before := f.sim.Calls("MemCreate")
	buffers := f.allocMany(s, stepBuffers, stepBuffer)
	for _, b := range buffers {
		f.touch(s, b)
	}
	f.Free(buffers...)
	return f.sim.Calls("MemCreate") - before
}

// regrowEagerly makes any two trims count as frequent, so that a test needs no weights.
func (f fixture) regrowEagerly() {
	(*core.Allocator)(f.Allocator).Heap().Inspect(func(st *heap.State) { st.Miniaturize(0) })
}

func (f fixture) trimAfterEach(s alloc.Stream, steps int) {
	for range steps {
		f.step(s)
		f.Must(f.Synchronize())
		f.trim(0)
	}
}

func (f fixture) stepsWithTrims(s alloc.Stream, steps int) {
	f.regrowEagerly()
	f.trimAfterEach(s, steps)
}

func TestOnlyTrimsAfterEachStepBringLargePagesUnderALimit(t *testing.T) {
	const fine, large = 512, 16
	f := openSim(t, sim.Config{}, alloc.Config{Limit: 2 * GiB})
	s := f.Lease()
	for size := range int64(4) {
		model := f.Alloc(s, (size+1)*64*MiB)
		f.step(s)
		f.Free(model)
		f.Must(f.Synchronize())
		f.trim(0)
	}
	equal(t, "pages made in a sweep over models of several sizes", f.step(s), fine)
	f.trimAfterEach(s, 3)
	equal(t, "pages made for one job that repeats and leaves nothing live", f.step(s), large)

	f = openSim(t, sim.Config{}, alloc.Config{Limit: 2 * GiB})
	s = f.Lease()
	weights := f.Alloc(s, 64*MiB)
	f.trimAfterEach(s, 2)
	equal(t, "pages made after two trims", f.step(s), fine)
	f.trimAfterEach(s, 1)
	f.trim(0) // which releases nothing
	equal(t, "pages made after three", f.step(s), large)
	f.trimAfterEach(s, 1)
	for range 200 * fine {
		f.Free(f.Alloc(s, KiB))
	}
	equal(t, "pages made when the next trim is overdue", f.step(s), fine)
	f.trimAfterEach(s, 2)
	equal(t, "pages made after a long calm and one more step", f.step(s), fine)
	f.Free(weights)
}

func TestTheNextModelOfASweepStartsOnUsualPages(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	s := f.Lease()
	fresh := f.step(s)
	for size := int64(2); size < 6; size++ { // each growth after a calm doubles the pages
		for range 100 {
			f.Free(f.Alloc(s, 4*MiB))
		}
		f.Free(f.Alloc(s, size*GiB))
	}
	f.Sync(s)
	f.trim(0)
	equal(t, "pages made", f.step(s), fresh)
}

// If these buffers split the large pages of the step before, those that stay would pin all of them.
func TestLargePagesOfAStepStrandNothing(t *testing.T) {
	for name, options := range map[string][]alloc.StreamOption{"declared": nil, "undeclared": {alloc.UndeclaredUses()}} {
		t.Run(name, func(t *testing.T) {
			const limit, size = GiB + 64*MiB, 4 * MiB
			f := openSim(t, sim.Config{Lazy: true}, alloc.Config{Limit: limit})
			s := f.Lease(options...)
			f.stepsWithTrims(s, 3)
			atMost(t, "pages made", f.step(s), 2*stepBuffers)
			var kept []alloc.Buffer
			for i, b := range f.allocMany(s, GiB/size, size) {
				if f.touch(s, b); i%8 == 0 {
					kept = append(kept, b)
				} else {
					f.Free(b)
				}
			}
			f.Free(f.touch(s, f.Alloc(s, limit-int64(len(kept))*size)))
			f.Free(kept...)
		})
	}
}

func TestWhatFitsWithItsWorstCaseSucceedsAfterTrims(t *testing.T) {
	for seed := range uint64(6) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			const limit = 2 * GiB
			f := openSim(t, sim.Config{Lazy: true}, alloc.Config{Limit: limit})
			s := f.Lease()
			f.Free(f.allocMany(s, 200, KiB)...)
			f.stepsWithTrims(s, 3)
			f.keepFull(rand.New(rand.NewPCG(seed, 0)), limit, 2*MiB, 400*MiB)
		})
	}
}

func TestBuffersOnLargePagesKeepTheirBytes(t *testing.T) {
	each(t, alloc.Config{Limit: 2 * GiB}, func(t *testing.T, f fixture) {
		s, random := f.Lease(), rand.New(rand.NewPCG(1, 0))
		f.regrowEagerly()
		for range 5 {
			live := make([]alloc.Buffer, 8)
			for i := range 5 * len(live) {
				at := i
				if i >= len(live) {
					at = random.IntN(len(live))
					f.Check(s, live[at], uint32(at))
					f.Free(live[at])
				}
				live[at] = f.Alloc(s, (1+random.Int64N(40))*MiB+4*KiB)
				f.Fill(s, live[at], uint32(at))
			}
			f.checkAndFree(s, live...)
			f.CheckBooks()
			f.Sync(s)
			f.trim(0)
			equal(t, "reserved after a trim", f.Stats().Reserved, 0)
		}
	})
}

func TestHitsComeBackOnceTheTrimsStop(t *testing.T) {
	for _, options := range [][]alloc.StreamOption{nil, {alloc.UndeclaredUses()}} {
		f := openSim(t, sim.Config{}, alloc.Config{Limit: 4 * GiB})
		s := f.Lease(options...)
		f.stepsWithTrims(s, 3)
		for range 4 {
			f.step(s)
			f.Must(f.Synchronize())
		}
		misses := f.Stats().Misses
		f.step(s)
		equal(t, "further misses", f.Stats().Misses, misses)
		equal(t, "reserved", f.Stats().Reserved, GiB)
	}
}

func TestTrimUnmapsARunOfPagesInOneCall(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	s := f.Lease()
	made := f.step(s)
	f.Sync(s)
	others := []string{"MemCreate", "MemMap", "MemAlloc", "MemFree", "MemGetInfo", "MemAddressFree", "StreamSynchronize", "CtxSynchronize"}
	before := f.sim.Calls(others...)
	f.trim(0)
	equal(t, "unmaps and releases", [2]int{f.sim.Calls("MemUnmap"), f.sim.Calls("MemRelease")}, [2]int{1, made})
	equal(t, "other slow calls", f.sim.Calls(others...), before)
}

// Weights that were loaded before the limit was set lie on large pages that buffers can share.
func TestOldPagesAreStitchedBetweenTrimsWhenNearlyFull(t *testing.T) {
	const weight = 16 * MiB
	f := openSim(t, sim.Config{}, alloc.Config{})
	s := f.Lease()
	weights := f.allocMany(s, 4, weight)
	f.Must(f.SetLimit(4*weight + GiB))
	f.stepsWithTrims(s, 3)
	activations := f.allocMany(s, stepBuffers, stepBuffer)
	f.Free(weights[0], weights[2])
	f.Sync(s)
	f.churn(s, 2*weight)
	f.Free(append(activations, weights[1], weights[3])...)
}

// Nobody may wait for a stream that follows a collective, so its large pages cannot be released.
func TestStreamBehindACollectiveReusesItsLargePages(t *testing.T) {
	for _, size := range []int64{MiB, 4 * MiB, stepBuffer} {
		for _, otherPool := range []bool{false, true} {
			t.Run(fmt.Sprint(size, " ", otherPool), func(t *testing.T) {
				f := openSim(t, sim.Config{Lazy: true}, alloc.Config{Limit: GiB})
				s, u := f.Lease(), f.Lease(alloc.Collectives())
				take := s.Alloc
				if otherPool {
					pool := f.pool("other")
					take = func(size int64) (alloc.Buffer, error) { return pool.Alloc(s, size) }
				}
				f.stepsWithTrims(s, 3)
				buffers := f.allocMany(s, stepBuffers, stepBuffer)
				resume := f.Hold(u)
				f.Must(s.Wait(f.record(u)))
				for _, b := range buffers {
					f.Free(f.touch(s, b))
				}
				noHostWait(t, resume, func() {
					buffers = buffers[:0]
					for range GiB / size {
						b, err := take(size)
						f.Must(err)
						buffers = append(buffers, f.touch(s, b))
					}
				})
				resume()
				f.CheckBooks()
				f.Free(buffers...)
			})
		}
	}
}

func TestTrimsBeforeABudgetDoNotShrinkIt(t *testing.T) {
	budgetAfter := func(trims int) int64 {
		f := openSim(t, sim.Config{Lazy: true}, alloc.Config{Limit: 4 * GiB})
		s := f.Lease()
		f.stepsWithTrims(s, trims)
		budget, err := f.Budget(t.Context(), func() error {
			f.Free(f.touch(s, f.Alloc(s, GiB)))
			f.Free(f.allocMany(s, 16, 30*MiB)...)
			return nil
		})
		f.Must(err)
		return budget
	}
	equal(t, "the budget after frequent trims", budgetAfter(3), budgetAfter(0))
}

// On intact pages each of these buffers would take 4 MiB.
func TestStepThatFitsOnceFitsAfterTrims(t *testing.T) {
	for name, c := range map[string]struct{ device, limit, poolLimit int64 }{
		"a small device": {device: GiB}, "a limit": {limit: GiB}, "a pool's limit": {limit: 8 * GiB, poolLimit: GiB},
	} {
		t.Run(name, func(t *testing.T) {
			f := openSim(t, sim.Config{Memory: c.device}, alloc.Config{Limit: c.limit})
			s, pool := f.Lease(), f.pool("p", alloc.PoolLimit(c.poolLimit))
			buffers := make([]alloc.Buffer, 440)
			f.regrowEagerly()
			for range 5 {
				for i := range buffers {
					buffers[i] = f.allocIn(pool, s, 2*MiB+256*KiB)
				}
				f.Free(buffers...)
				f.Sync(s)
				f.trim(0)
			}
		})
	}
}
