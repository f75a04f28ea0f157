package alloc_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/transfer"
)

// nap puts a pool to sleep and wakes it. It returns how many copies and pins the sleep made.
func (f fixture) nap(t *testing.T, p *alloc.Pool) (copies, pins int) {
	t.Helper()
	count := func(sign int) {
		if f.sim != nil {
			copies, pins = copies+sign*f.sim.Calls("MemcpyAsync"), pins+sign*f.sim.Calls("MemHostAlloc", "MemHostRegister")
		}
	}
	count(-1)
	f.Must(p.Sleep(t.Context(), alloc.KeepContents))
	count(1)
	f.Must(p.Wake())
	return copies, pins
}

func TestSecondSleepOfReadOnlyWeightsCopiesAndPinsNothing(t *testing.T) {
	if testing.Short() {
		t.Skip("it copies hundreds of MiB")
	}
	each(t, alloc.Config{}, func(t *testing.T, f fixture) {
		s, weights := f.Lease(), f.pool("weights", alloc.ReadOnly())
		var layers []alloc.Buffer
		for i, size := range []int64{300 * MiB, KiB, 70 * MiB} {
			layers = append(layers, f.allocIn(weights, s, size))
			f.Fill(s, layers[i], uint32(i))
		}
		f.nap(t, weights)
		equal(t, "saved while awake", weights.Stats().Saved, 370*MiB+KiB)
		equal(t, "the user's pinned bytes", f.Stats().PinnedLive, 0)
		copies, pins := f.nap(t, weights)
		equal(t, "copies and pins", [2]int{copies, pins}, [2]int{})
		f.checkAndFree(s, layers...)
		f.Must(weights.Close())
		equal(t, "saved after the last handle", f.Stats().Saved, 0)
	})
}

func TestReadOnlyPoolNoticesTheLeastChange(t *testing.T) {
	const size = 3*MiB + 264 // ends within a piece of the checksum, and within a block
	flip := func(at int, bit byte) func([]byte) { return func(b []byte) { b[at] ^= bit } }
	swap := func(i, j, n int) func([]byte) {
		return func(b []byte) {
			for k := range n {
				b[i+k], b[j+k] = b[j+k], b[i+k]
			}
		}
	}
	changes := []func([]byte){
		flip(0, 1), flip(size-1, 128), flip(MiB+7, 128),
		func(b []byte) { b[7] ^= 128; b[15] ^= 128 }, // these would cancel in a linear sum
		swap(0, 4, 4), swap(0, 8, 8), swap(0, 256, 8), swap(0, MiB, 8), swap(0, MiB, MiB),
	}
	for word := range 32 { // each thread of a warp
		changes = append(changes, flip(2*MiB+8*word+word%8, 1<<(word/4)))
	}
	each(t, alloc.Config{}, func(t *testing.T, f fixture) {
		s, weights := f.Lease(), f.pool("weights", alloc.ReadOnly())
		other, b := f.allocIn(weights, s, KiB), f.allocIn(weights, s, size)
		want, got := make([]byte, size), make([]byte, size)
		_, _ = rand.NewChaCha8([32]byte{}).Read(want)
		f.Fill(s, other, 0)
		for i, change := range changes {
			change(want)
			f.Must(errOf(transfer.Upload(t.Context(), s, b, want)))
			if copies, _ := f.nap(t, weights); f.sim != nil && i > 0 {
				equal(t, "copies", copies, 1)
			}
			f.Must(transfer.Download(t.Context(), s, got, b))
			if !bytes.Equal(got, want) {
				t.Fatalf("change %d was lost", i)
			}
		}
		f.Fill(s, b, 1)
		f.nap(t, weights)
		f.checkAndFree(s, other, b)
	})
}

// copyCounter counts copies on any driver.
type copyCounter struct {
	cuda.Driver
	copies int
}

func (c *copyCounter) MemcpyAsync(dst, src cuda.DevicePtr, size int64, s cuda.Stream) error {
	c.copies++
	return c.Driver.MemcpyAsync(dst, src, size, s)
}

// A kernel that did not load, or whose sums varied, would lose nothing and go unnoticed.
func TestUnchangedReadOnlyPoolIsNotCopiedOnAnyDevice(t *testing.T) {
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		driver := &copyCounter{Driver: d.Driver}
		f := testalloc.Open(t, d, alloc.Config{Driver: driver})
		weights, err := f.NewPool("weights", alloc.ReadOnly())
		f.Must(err)
		s := f.Lease()
		b, err := weights.Alloc(s, 64*MiB+4)
		f.Must(err)
		f.Fill(s, b, 1)
		for _, want := range []int{1, 0, 0} {
			driver.copies = 0
			f.Must(weights.Sleep(t.Context(), alloc.KeepContents))
			equal(t, "copies", driver.copies, want)
			f.Must(weights.Wake())
		}
		f.Check(s, b, 1)
		f.Free(b)
	})
}

func TestReadOnlyPoolWithNoChecksumSavesEverything(t *testing.T) {
	for _, method := range []string{"ModuleLoadData", "ModuleGetFunction", "LaunchKernel"} {
		f := openSim(t, sim.Config{}, alloc.Config{})
		s, weights := f.Lease(), f.pool("weights", alloc.ReadOnly())
		b := f.allocIn(weights, s, 2*MiB)
		// The last sleep must not trust the sum from before a copy that had none.
		for i, seed := range []uint32{1, 2, 1, 2, 1} {
			if i == 0 || i == 3 && method == "LaunchKernel" {
				f.sim.Fail(sim.Failure{Method: method})
			}
			f.Fill(s, b, seed)
			f.nap(t, weights)
			f.Check(s, b, seed)
		}
		copies, _ := f.nap(t, weights)
		equal(t, "copies once "+method+" works", copies, 0)
		f.Free(b)
	}
}

func TestReadOnlyPoolFollowsItsBuffers(t *testing.T) {
	if testing.Short() {
		t.Skip("it copies tens of MiB many times")
	}
	f := openSim(t, sim.Config{Lazy: true}, alloc.Config{})
	s, weights := f.Lease(), f.pool("weights", alloc.ReadOnly())
	base, adapter := f.allocIn(weights, s, 64*MiB), f.allocIn(weights, s, 4*MiB)
	f.Fill(s, base, 0)
	f.Fill(s, adapter, 7)
	f.nap(t, weights)

	old := f.On(s, adapter)
	f.Free(adapter)
	adapter = f.allocIn(weights, s, 4*MiB)
	equal(t, "the new buffer's address", f.On(s, adapter), old)
	f.Fill(s, adapter, 8)
	copies, _ := f.nap(t, weights)
	equal(t, "copies for a buffer in the place of another", copies, 1)
	f.Check(s, adapter, 8)

	view, err := adapter.Slice(KiB, KiB)
	f.Must(errors.Join(err, weights.MarkChanged(view)))
	copies, pins := f.nap(t, weights)
	equal(t, "copies and pins for a marked buffer", [2]int{copies, pins}, [2]int{1, 0})
	f.Check(s, adapter, 8)
	f.Check(s, base, 0)

	f.Must(weights.MarkChanged())
	f.Fill(s, base, 5)
	f.Fill(s, adapter, 6)
	f.nap(t, weights)
	f.Check(s, base, 5)

	f.Free(base)
	f.nap(t, weights)
	equal(t, "saved once most is freed", weights.Stats().Saved, 4*MiB)
	f.Check(s, adapter, 6)

	f.Must(errors.Join(weights.Sleep(t.Context(), alloc.DiscardContents), weights.Wake()))
	equal(t, "saved after a discard", weights.Stats().Saved, 0)
	f.Fill(s, adapter, 0)
	f.nap(t, weights)
	f.checkAndFree(s, adapter)
}

// A freed block that a graph holds has the record and the generation of the next buffer there.
func TestReadOnlyPoolTellsAHeldBlockFromItsSuccessor(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	s, weights := f.Lease(), f.pool("weights", alloc.ReadOnly())
	b := f.allocIn(weights, s, 2*MiB)
	f.Fill(s, b, 7)
	g := f.capture(s, f.graphPool(), func() { f.Check(s, b, 7) })
	f.Free(b)
	f.nap(t, weights)
	f.Must(errors.Join(g.Launch(s), g.Close()))
	f.Sync(s)
	b = f.allocIn(weights, s, 2*MiB)
	f.Fill(s, b, 0)
	f.nap(t, weights)
	f.checkAndFree(s, b)
}

func TestFailedSleepOfReadOnlyPoolLosesNoChange(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	s, weights := f.Lease(), f.pool("weights", alloc.ReadOnly())
	b := f.allocIn(weights, s, 2*MiB)
	for seed := range uint32(2) {
		f.Fill(s, b, seed+1)
		f.Must(weights.MarkChanged(b))
		f.sim.Fail(sim.Failure{Method: "MemcpyAsync"})
		wantError(t, "a sleep whose copy fails", weights.Sleep(t.Context(), alloc.KeepContents), cuda.ErrUnknown)
		f.nap(t, weights)
		f.Check(s, b, seed+1)
	}
	f.Free(b)
}

func TestReadOnlyMisuse(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	s, weights := f.Lease(), f.pool("weights", alloc.ReadOnly())
	wantError(t, "a graph pool", errOf(capture.NewPool(f.Allocator, "", alloc.ReadOnly())), alloc.ErrUnsupported)
	wantError(t, "plain segments", errOf(f.NewPool("", alloc.ReadOnly(), alloc.PlainSegments())), alloc.ErrUnsupported)
	own, other := f.allocIn(weights, s, KiB), f.Alloc(s, KiB)
	f.nap(t, weights)
	wantError(t, "another pool's buffer", weights.MarkChanged(own, other), alloc.ErrInvalid)
	copies, _ := f.nap(t, weights)
	equal(t, "copies after that", copies, 0)
	f.Free(own, other)
	wantError(t, "a freed buffer", weights.MarkChanged(own), alloc.ErrFreed)
	f.Must(weights.Sleep(t.Context(), alloc.KeepContents))
	wantError(t, "in sleep", weights.MarkChanged(), alloc.ErrAsleep)
	wantError(t, "a nil pool", (*alloc.Pool)(nil).MarkChanged(), alloc.ErrInvalid)
}
