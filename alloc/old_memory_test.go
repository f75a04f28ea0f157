package alloc_test

import (
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

// touch queues a kernel that is declared to write b, which is too large to fill.
func (f fixture) touch(s alloc.Stream, b alloc.Buffer) alloc.Buffer {
	f.tb.Helper()
	p := f.On(s, b)
	f.Must(s.Do(func(raw cuda.Stream) error { return f.sim.Enqueue(raw, sim.Write(p, b.Size())) }))
	return b
}

func TestSmallFreesLeaveOldMemoryOld(t *testing.T) {
	f := openSim(t, sim.Config{Lazy: true}, alloc.Config{})
	s := f.Lease()
	var small, large []alloc.Buffer
	for range 3 {
		small, large = append(small, f.Alloc(s, MiB)), append(large, f.touch(s, f.Alloc(s, 20*GiB)))
	}
	small = append(small, f.Alloc(s, MiB))
	f.Free(large...)
	f.Sync(s)
	for _, b := range small {
		f.Free(f.touch(s, b))
	}
	f.trim(0)
	atMost(t, "reserved around four busy MiB", f.Stats().Reserved, 512*MiB)
}

func TestOutgrownPlainSegmentsAreReleased(t *testing.T) {
	const largest = 512 * MiB
	f := openSim(t, sim.Config{Lazy: true}, alloc.Config{NoVirtualMemory: true})
	s := f.Lease()
	grow := func(from, to int64) {
		for size := from; size <= to; size += 8 * MiB {
			f.Free(f.touch(s, f.Alloc(s, size)))
			f.Sync(s)
		}
	}
	grow(8*MiB, largest)
	atMost(t, "peak reserved", f.Stats().PeakReserved, 3*largest)
	equal(t, "pages", f.sim.Calls("MemMap"), 0)

	_, resume := f.freedBehindAHold(MiB)
	noHostWait(t, resume, func() { grow(largest, largest+64*MiB) }) // cuMemFree would wait for that stream
	resume()
	f.sim.Finish()
	f.Sync(s)
	atMost(t, "reserved once all streams are idle", f.Stats().Reserved, 3*largest)
}

func TestPlainSegmentsThatWereReservedStay(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{NoVirtualMemory: true})
	f.Must(f.Reserve(GiB))
	s := f.Lease()
	f.churn(s, 48*MiB)
	f.Sync(s)
	atMost(t, "what was reserved, against what is", GiB, f.Stats().Reserved)
}

func TestPinnedBuffersKeepOnlyRegionsOfLikeSize(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	var kept []alloc.Pinned
	for i, size := range []int64{256, 128 * KiB, 3 * MiB} {
		f.Must(f.pin(int64(100+2*i) * MiB).Free())
		kept = append(kept, f.pin(size))
	}
	f.Must(errOf(f.TrimPinned(0)))
	atMost(t, "pinned for 3 MiB", f.Stats().PinnedReserved, 8*MiB)
	for _, p := range kept {
		f.Must(p.Free())
	}
}

func TestPinnedCapCountsWhatBuffersLeaveOfTheirRegions(t *testing.T) {
	const limit = 32 * MiB
	f := openSim(t, sim.Config{}, alloc.Config{PinnedCache: limit})
	for range 8 {
		f.Must(f.pin(32 * MiB).Free())
		defer func(p alloc.Pinned) { f.Must(p.Free()) }(f.pin(18 * MiB))
	}
	eventually(t, "the cap holds", func() bool { s := f.Stats(); return s.PinnedReserved-s.PinnedLive <= limit })
}

func TestPoolSleepsOnceItsPlainSegmentIsGone(t *testing.T) {
	f := openSim(t, sim.Config{MaxReservation: 256 * MiB}, alloc.Config{})
	s, pool := f.Lease(), f.pool("weights", alloc.Sleepable())
	huge, w := f.touch(s, f.allocIn(pool, s, 512*MiB)), f.allocIn(pool, s, MiB)
	f.Fill(s, w, 1)
	wantError(t, "with a plain segment", pool.Sleep(t.Context(), alloc.KeepContents), alloc.ErrUnsupported)
	f.Free(huge)
	f.Must(pool.Sleep(t.Context(), alloc.KeepContents))
	equal(t, "reserved asleep", pool.Stats().Reserved, 0)
	f.Must(pool.Wake())
	f.Check(s, w, 1)
	f.Free(w)
}
