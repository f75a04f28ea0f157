package alloc_test

import (
	"bytes"
	"context"
	"errors"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

func (f fixture) bytes(p alloc.Pinned) []byte {
	f.tb.Helper()
	data, err := p.Bytes()
	f.Must(err)
	return data
}

// upload queues a copy of all of src to dst.
func upload(s alloc.Stream, dst alloc.Buffer, src alloc.Pinned) error {
	to, toErr := dst.On(s)
	from, fromErr := src.On(s)
	if err := errors.Join(toErr, fromErr); err != nil {
		return err
	}
	return s.Do(func(raw cuda.Stream) error { return s.Allocator().Driver().MemcpyAsync(to, from, src.Size(), raw) })
}

func (f fixture) awaitPinned(reserved int64) {
	f.tb.Helper()
	eventually(f.tb, "the pinned cache has shrunk", func() bool {
		return f.Stats().PinnedReserved == reserved && (f.sim == nil || f.sim.Usage().HostBytes == reserved)
	})
}

func TestExactPin(t *testing.T) {
	const size = 204 * GiB / 10
	f := openSim(t, sim.Config{}, alloc.Config{})
	big, small := f.pin(size), f.pin(100*MiB)
	equal(t, "the length of its bytes", len(f.bytes(big)), size)
	atMost(t, "waste", f.sim.Usage().HostBytes-size-100*MiB, 2*MiB)
	stats := f.Stats()
	equal(t, "live in Stats", stats.PinnedLive, size+100*MiB)
	equal(t, "reserved in the snapshot", f.Snapshot().Host().Reserved(), stats.PinnedReserved)
	equal(t, "device memory", stats.Reserved+stats.Live, 0)

	f.Must(errors.Join(small.Free(), big.Free()))
	f.awaitPinned(100 * MiB)
	released, err := f.TrimPinned(0)
	f.Must(err)
	equal(t, "bytes trimmed", released, 100*MiB)
	equal(t, "pinned then", f.sim.Usage().HostBytes, 0)
}

func TestPendingCopy(t *testing.T) {
	const size = 4 * MiB
	each(t, alloc.Config{PinnedCache: -1}, func(t *testing.T, f fixture) {
		s, reader := f.Lease(), f.Lease()
		dst, src := f.Alloc(reader, size), f.pin(size)
		sent := f.bytes(src)
		copy(sent, testdevice.Pattern(size, 0))
		resume := f.Hold(s)
		var caller errgroup.Group
		caller.Go(func() error { return errors.Join(upload(s, dst, src), src.Free(), s.Release()) })
		noHostWait(t, resume, func() { f.Must(caller.Wait()) })

		next := f.pin(size)
		clear(f.bytes(next))
		equal(t, "reused under the copy", &f.bytes(next)[0] == &sent[0], false)
		equal(t, "pinned meanwhile", f.Stats().PinnedReserved, 2*size)

		resume()
		f.awaitPinned(size)
		f.Sync(f.Lease())
		f.checkAndFree(reader, dst)
		f.Must(next.Free())
	})
}

func TestPinnedBufferIsReusedAfterItsCopy(t *testing.T) {
	each(t, alloc.Config{}, func(t *testing.T, f fixture) {
		s := f.Lease()
		dst := f.Alloc(s, 2*MiB)
		for seed := range uint32(3) {
			src := f.pin(2 * MiB)
			copy(f.bytes(src), testdevice.Pattern(2*MiB, seed))
			f.Must(errors.Join(upload(s, dst, src), src.Free()))
			f.Check(s, dst, seed)
			f.Sync(s)
		}
		equal(t, "pinned", f.Stats().PinnedReserved, 2*MiB)
		f.Free(dst)
	})
}

// The driver unpins only once every stream is idle, which must hold up no caller.
func TestPinnedCapHoldsAfterAStuckCopy(t *testing.T) {
	f := openSim(t, sim.Config{HostPointerForRegisteredMem: true}, alloc.Config{PinnedCache: 2 * MiB})
	s := f.Lease()
	dst, stuck := f.Alloc(s, 4*MiB), f.pin(4*MiB)
	defer f.Free(dst)
	resume := f.Hold(s)
	f.Must(errors.Join(upload(s, dst, stuck), stuck.Free()))
	wantError(t, "the copy", s.Sync(soon(t)), context.DeadlineExceeded)
	f.Must(f.pin(8 * MiB).Free())
	f.Must(f.pin(16 * MiB).Free())
	resume()
	f.awaitPinned(0)
}

func TestPinnedViewsAndMisuse(t *testing.T) {
	each(t, alloc.Config{}, func(t *testing.T, f fixture) {
		s, p, neighbour := f.Lease(), f.pin(1000), f.pin(1000)
		equal(t, "two small buffers' pinned bytes", f.Stats().PinnedReserved, 2*MiB)
		view, err := p.Slice(100, 4)
		f.Must(err)
		copy(f.bytes(view), "view")
		equal(t, "the bytes under a view", bytes.Equal(f.bytes(p)[100:104], []byte("view")), true)
		equal(t, "the capacity of a view's bytes", cap(f.bytes(view)), 4)
		address, err := p.On(s)
		f.Must(err)
		equal(t, "alignment", address%256, 0)

		wantError(t, "slicing past the end", errOf(p.Slice(1, 1000)), alloc.ErrBounds)
		wantError(t, "freeing a view", view.Free(), alloc.ErrView)
		wantError(t, "freeing it as device memory", f.FreeAddress(address), alloc.ErrUnknownAddress)
		f.Must(errors.Join(p.Free(), neighbour.Free()))
		wantError(t, "a second free", p.Free(), alloc.ErrFreed)
		wantError(t, "a stale view's bytes", errOf(view.Bytes()), alloc.ErrFreed)

		empty := f.pin(0)
		equal(t, "the empty buffer's length", len(f.bytes(empty)), 0)
		f.Must(empty.Free())
	})
}

func TestPinningGivesUpTheCacheBeforeItFails(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	f.Must(f.pin(4 * MiB).Free())
	f.sim.Fail(sim.Failure{Method: "MemHostAlloc", Result: cuda.ErrOutOfMemory})
	p := f.pin(8 * MiB)
	equal(t, "pinned", f.Stats().PinnedReserved, 8*MiB)

	f.sim.Fail(sim.Failure{Method: "MemHostAlloc", Result: cuda.ErrOutOfMemory, Persist: true})
	wantError(t, "pinning more", errOf(f.AllocPinned(MiB)), alloc.ErrOutOfMemory)
	equal(t, "live after the failure", f.Stats().PinnedLive, 8*MiB)
	f.Must(p.Free())
}

func TestSmallPinnedBufferDoesNotKeepAHugeRegion(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{PinnedCache: 64 * MiB})
	f.Must(f.pin(64 * MiB).Free())
	var kept []alloc.Pinned
	for range 8 {
		kept = append(kept, f.pin(2*MiB))
		f.Must(f.pin(64 * MiB).Free())
	}
	f.Must(errOf(f.TrimPinned(64 * MiB)))
	stats := f.Stats()
	atMost(t, "idle pinned bytes", stats.PinnedReserved-stats.PinnedLive, 64*MiB)
	for _, p := range kept {
		f.Must(p.Free())
	}
}
