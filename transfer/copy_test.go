package transfer_test

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/transfer"
)

func TestCopyWaitsOnEveryRoute(t *testing.T) {
	each(t, func(t *testing.T, r *rig) {
		const size = 100_003
		data := noise(size, 1)
		first, second, third := r.pinned(data), r.pinned(zeros(size)), r.pinned(zeros(size+10))
		x, y := r.device(zeros(size)), r.device(zeros(size))
		chain := func() alloc.Event {
			r.queued(transfer.Copy(r.s, x, first))
			r.queued(transfer.Copy(r.s, y, x))
			r.queued(transfer.Copy(r.s, second, y))
			return r.queued(transfer.Copy(r.s, must(third.Slice(3, size)), second))
		}
		r.Must(chain().Wait(r.ctx)) // loading a kernel may wait for the device
		clear(must(third.Bytes()))

		resume := r.Hold(r.s)
		done := chain()
		if must(done.Done()) {
			t.Error("the copy is done on a held stream")
		}
		r.equal("while held", must(third.Bytes()), zeros(size+10))
		resume()
		r.Must(done.Wait(r.ctx))
		r.equal("once done", must(third.Bytes()), slices.Concat(zeros(3), data, zeros(7)))
	})
}

// Each side is freed behind a held stream and its size is allocated and written
// again, which would corrupt the copy if the use were not noted.
func TestCopyNotesBothSides(t *testing.T) {
	each(t, func(_ *testing.T, r *rig) {
		const size = 64 * KiB
		other, out := r.Lease(), r.pinned(zeros(size))
		dst, src := r.Alloc(r.s, size), r.Alloc(r.s, size)
		r.Fill(r.s, src, 1)
		r.Sync(r.s)
		resume := r.Hold(other)
		r.queued(transfer.Copy(other, dst, src))
		r.queued(transfer.Copy(other, out, dst))
		r.Free(dst, src)
		x, y := r.Alloc(r.s, size), r.Alloc(r.s, size)
		r.Fill(r.s, x, 2)
		r.Fill(r.s, y, 3)
		r.Sync(r.s)
		resume()
		r.Sync(other)
		r.holds("the copy", out, testdevice.Pattern(size, 1))
		r.Check(r.s, x, 2)
		r.Check(r.s, y, 3)
		r.Free(x, y)
	})
}

func TestMisuse(t *testing.T) {
	each(t, func(t *testing.T, r *rig) {
		x, y, host := r.device(noise(64, 1)), r.device(zeros(64)), r.pinned(zeros(32))
		freed, released := r.Alloc(r.s, 64), r.Lease()
		r.Free(freed)
		r.Must(released.Release())
		foreign := newRig(t, r.Device, alloc.Config{}).device(zeros(64))

		r.refused("a longer source", alloc.ErrBounds)(transfer.Copy(r.s, host, x))
		r.refused("a shorter source", alloc.ErrBounds)(transfer.Copy(r.s, x, host))
		r.refused("a freed source", alloc.ErrFreed)(transfer.Copy(r.s, x, freed))
		r.refused("a freed destination", alloc.ErrFreed)(transfer.Copy(r.s, freed, y))
		r.refused("another allocator's buffer", alloc.ErrOtherAllocator)(transfer.Copy(r.s, x, foreign))
		r.refused("overlapping views", transfer.ErrOverlap)(transfer.Copy(r.s, must(x.Slice(0, 32)), must(x.Slice(31, 32))))
		r.refused("the same, reversed", transfer.ErrOverlap)(transfer.Copy(r.s, must(x.Slice(31, 32)), must(x.Slice(0, 32))))
		r.refused("an unknown method", alloc.ErrInvalid)(transfer.Method(9).Batch(r.s, transfer.Whole(x, y)))
		r.refused("a part of an element", alloc.ErrBounds)(transfer.Fill(r.s, x, [3]byte{}))
		r.refused("filling a freed buffer", alloc.ErrFreed)(transfer.Fill(r.s, freed, byte(0)))
		r.refused("filling with a string", alloc.ErrInvalid)(transfer.Fill(r.s, x, "a"))
		r.refused("filling with nothing", alloc.ErrInvalid)(transfer.Fill(r.s, x, struct{}{}))
		r.refused("a longer slice", alloc.ErrBounds)(transfer.Upload(r.ctx, r.s, x, make([]int32, 17)))
		r.refused("a slice of pointers", alloc.ErrInvalid)(transfer.Upload(r.ctx, r.s, x, make([]*int, 8)))
		r.refused("uploading to a freed buffer", alloc.ErrFreed)(transfer.Upload(r.ctx, r.s, freed, zeros(64)))
		testalloc.WantError(t, "a shorter slice", transfer.Download(r.ctx, r.s, zeros(63), x), alloc.ErrBounds)
		testalloc.WantError(t, "a hidden pointer", transfer.Download(r.ctx, r.s, make([]struct{ _ [1]func() }, 8), x), alloc.ErrInvalid)
		for _, s := range []alloc.Stream{released, {}} {
			r.refused("Copy with no lease", alloc.ErrReleased)(transfer.Copy(s, x, y))
			r.refused("Fill with no lease", alloc.ErrReleased)(transfer.Fill(s, x, byte(0)))
			r.refused("Upload with no lease", alloc.ErrReleased)(transfer.Upload(r.ctx, s, x, zeros(64)))
			r.refused("CopyPeer with no lease", alloc.ErrReleased)(transfer.CopyPeer(r.s, x, s, y))
		}
		r.holds("after every refusal", x, noise(64, 1))
	})
}

func TestEmptyCopiesDoNothing(t *testing.T) {
	r := simRig(t, sim.Config{})
	var none alloc.Buffer
	got := r.count(func() {
		r.queued(transfer.Copy(r.s, none, alloc.Pinned{}))
		r.queued(transfer.CopyPeer(r.s, none, r.s, none))
		r.queued(transfer.Batch(r.s))
		r.queued(transfer.Batch(r.s, transfer.Group{}, transfer.Parts(none, none, []transfer.Span{{}})))
		r.queued(transfer.Fill(r.s, none, 1.5))
		r.queued(transfer.Upload(r.ctx, r.s, none, []int(nil)))
		r.Must(transfer.Download(r.ctx, r.s, []int(nil), none))
	})
	if got != (calls{}) {
		t.Errorf("made %+v", got)
	}
}

func checkFill[T any](r *rig, value T) {
	r.tb.Helper()
	pattern := must(binary.Append(nil, binary.LittleEndian, value))
	for _, c := range []struct{ offset, count int }{{0, 1}, {0, 40_001}, {1, 9}, {2, 9_001}} {
		want := slices.Concat(zeros(int64(c.offset)), bytes.Repeat(pattern, c.count), zeros(5))
		offset, size, all := int64(c.offset), int64(c.count*len(pattern)), int64(len(want))
		x, host := r.device(zeros(all)), r.pinned(zeros(all))
		r.queued(transfer.Fill(r.s, must(x.Slice(offset, size)), value))
		r.queued(transfer.Fill(r.s, must(host.Slice(offset, size)), value))
		r.holds("a device buffer", x, want)
		r.holds("a pinned buffer", host, want)
	}
}

func TestFill(t *testing.T) {
	each(t, func(_ *testing.T, r *rig) {
		checkFill(r, byte(7))
		checkFill(r, uint16(0x0102))
		checkFill(r, float32(-1.5))
		checkFill(r, int64(-1))
		checkFill(r, uint64(0x0102030401020304))
		checkFill(r, 3.14159)
		checkFill(r, [3]byte{1, 2, 1})
		checkFill(r, struct{ X, Y, Z float32 }{1, 2, 3})
	})
}

func TestFillInCapture(t *testing.T) {
	each(t, func(_ *testing.T, r *rig) {
		const count = 20_000
		wide, narrow, host := r.device(zeros(3*count)), r.device(zeros(count)), r.pinned(zeros(count))
		g := r.capture(func() {
			r.queued(transfer.Fill(r.s, wide, [3]byte{1, 2, 3}))
			r.queued(transfer.Fill(r.s, narrow, byte(4)))
			r.queued(transfer.Fill(r.s, host, byte(5)))
		})
		for range 2 {
			r.queued(transfer.Fill(r.s, wide, [3]byte{7, 8, 9})) // would take the graph's seed if that were free
			r.Must(g.Launch(r.s))
			r.holds("the wide pattern", wide, bytes.Repeat([]byte{1, 2, 3}, count))
			r.holds("the narrow pattern", narrow, bytes.Repeat([]byte{4}, count))
			r.holds("the pinned buffer", host, bytes.Repeat([]byte{5}, count))
		}
		r.Must(g.Close())
	})
}

func TestElements(t *testing.T) {
	r := simRig(t, sim.Config{})
	host := r.pinned(zeros(12))
	must(transfer.Elements[uint32](must(host.Slice(4, 8))))[1] = 0x04030201
	r.holds("written as a word", host, append(zeros(8), 1, 2, 3, 4))

	freed := must(r.AllocPinned(4))
	r.Must(freed.Free())
	for want, view := range map[error]alloc.Pinned{alloc.ErrInvalid: must(host.Slice(1, 4)), alloc.ErrBounds: must(host.Slice(0, 6)), alloc.ErrFreed: freed} {
		_, err := transfer.Elements[uint32](view)
		testalloc.WantError(t, "a bad view", err, want)
	}
}

// checkPeers holds back each stream in turn, while the source is written just
// before the copy, and freed and reused just after it.
func checkPeers(to, from *rig) {
	const size = 3 * MiB
	for seed, held := range []*rig{from, to} {
		dst, src := to.device(zeros(size)), from.Alloc(from.s, size)
		to.Must(to.queued(transfer.CopyPeer(to.s, dst, from.s, src)).Wait(to.ctx))
		resume := held.Hold(held.s)
		from.Fill(from.s, src, uint32(seed))
		done := to.queued(transfer.CopyPeer(to.s, dst, from.s, src))
		from.Free(src)
		next := from.Alloc(from.s, size)
		from.Fill(from.s, next, 99)
		from.Free(next)
		if must(done.Done()) {
			to.tb.Error("the copy is done while one of its streams is held")
		}
		resume()
		to.holds("the destination", dst, testdevice.Pattern(size, uint32(seed)))
	}
}

func TestCopyPeer(t *testing.T) {
	t.Run("two allocators", func(t *testing.T) {
		each(t, func(t *testing.T, r *rig) { checkPeers(r, newRig(t, r.Device, alloc.Config{})) })
	})
	for name, peers := range map[string][]cuda.Device{"two devices": nil, "two peers": {0, 1}} {
		t.Run(name, func(t *testing.T) {
			d := testdevice.Sim(t, sim.Config{Devices: 2})
			checkPeers(newRig(t, d, alloc.Config{Device: 1, Peers: peers}), newRig(t, d, alloc.Config{Peers: peers}))
		})
	}
}

func TestCopyPeerRefusals(t *testing.T) {
	d := testdevice.Sim(t, sim.Config{Devices: 2})
	a, b := newRig(t, d, alloc.Config{}), newRig(t, d, alloc.Config{Device: 1})
	x, y := a.device(zeros(8)), b.device(zeros(8))
	a.refused("swapped streams", alloc.ErrOtherAllocator)(transfer.CopyPeer(b.s, x, a.s, y))
	a.refused("unequal sizes", alloc.ErrBounds)(transfer.CopyPeer(a.s, x, b.s, must(y.Slice(0, 4))))
	a.refused("onto itself", transfer.ErrOverlap)(transfer.CopyPeer(a.s, x, a.s, x))
	a.Must(a.capture(func() {
		a.refused("into a capture", alloc.ErrCapturing)(transfer.CopyPeer(a.s, x, b.s, y))
		a.refused("out of a capture", alloc.ErrCapturing)(transfer.CopyPeer(b.s, y, a.s, x))
	}).Close())
}
