package alloc_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"
	"weak"

	"golang.org/x/sys/unix"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/transfer"
)

var registering = sim.Config{HostPointerForRegisteredMem: true}

func eachRegistering(t *testing.T, test func(*testing.T, fixture)) {
	t.Run("sim", func(t *testing.T) { test(t, openSim(t, registering, alloc.Config{})) })
	t.Run("gpu", func(t *testing.T) { test(t, open(t, testdevice.GPU(t), alloc.Config{})) })
}

func TestPinReadOnlyMappedFile(t *testing.T) {
	eachRegistering(t, func(t *testing.T, f fixture) {
		const header, size = 24, 3 * MiB
		path := filepath.Join(t.TempDir(), "weights")
		f.Must(os.WriteFile(path, append(make([]byte, header), testdevice.Pattern(size, 0)...), 0o600))
		file, err := os.Open(path)
		f.Must(err)
		mapped, err := unix.Mmap(int(file.Fd()), 0, header+size, unix.PROT_READ, unix.MAP_SHARED)
		f.Must(errors.Join(err, file.Close()))
		r, err := f.PinReadOnly(mapped[header:])
		f.Must(err)
		s := f.Lease()
		b := f.Alloc(s, size)
		f.Must(errOf(transfer.Copy(s, b, r.Pinned())))
		wantError(t, "copying to it", errOf(transfer.Copy(s, r.Pinned(), b)), alloc.ErrInvalid)
		wantError(t, "uploading to it", errOf(transfer.Upload(t.Context(), s, r.Pinned(), make([]byte, size))), alloc.ErrInvalid)
		wantError(t, "filling it", errOf(transfer.Fill(s, r.Pinned(), byte(0))), alloc.ErrInvalid)
		wantError(t, "freeing it", r.Pinned().Free(), alloc.ErrView)
		f.CheckBooks()
		f.Must(errors.Join(r.Unpin(t.Context()), unix.Munmap(mapped)))
		f.checkAndFree(s, b)
		wantError(t, "using it afterwards", errOf(r.Pinned().On(s)), alloc.ErrFreed)
		wantError(t, "unpinning twice", r.Unpin(t.Context()), alloc.ErrFreed)
		equal(t, "pinned bytes", f.Stats().PinnedLive, 0)
	})
}

func TestUnpinWaitsForCopiesAndRefusesUnderAGraph(t *testing.T) {
	eachRegistering(t, func(t *testing.T, f fixture) {
		s, memory := f.Lease(), make([]byte, MiB)
		r, err := f.Pin(memory)
		f.Must(err)
		wantError(t, "pinning a part again", errOf(f.Pin(memory[KiB:])), alloc.ErrInvalid)
		b := f.Alloc(s, MiB)
		f.Fill(s, b, 3)
		g := f.capture(s, f.graphPool(), func() {
			f.Must(errOf(transfer.Copy(s, r.Pinned(), b)))
			wantError(t, "in a capture", r.Unpin(t.Context()), alloc.ErrBusy)
		})
		wantError(t, "under a graph", r.Unpin(t.Context()), alloc.ErrBusy)
		resume := f.Hold(s)
		f.Must(errors.Join(g.Launch(s), g.Close()))
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		wantError(t, "behind a launch", r.Unpin(ctx), context.DeadlineExceeded)
		resume()
		f.Must(r.Unpin(t.Context()))
		equal(t, "the bytes arrived", string(memory) == string(testdevice.Pattern(MiB, 3)), true)
		f.Free(b)
	})
}

func TestPinMisuse(t *testing.T) {
	f := openSim(t, registering, alloc.Config{})
	wantError(t, "no memory", errOf(f.Pin(nil)), alloc.ErrInvalid)
	wantError(t, "a nil registration", (*alloc.Registration)(nil).Unpin(t.Context()), alloc.ErrInvalid)
	cached := f.pin(KiB)
	bytes, err := cached.Bytes()
	f.Must(err)
	wantError(t, "memory from AllocPinned", errOf(f.Pin(bytes)), alloc.ErrInvalid)
	f.Must(cached.Free())

	memory := make([]byte, 100)
	f.sim.Fail(sim.Failure{Method: "MemHostRegister"})
	equal(t, "the driver's refusal is an error", errOf(f.Pin(memory)) != nil, true)
	f.Must(errOf(f.Pin(memory)))
	_, leaked := errors.AsType[*alloc.LeakError](f.Close())
	equal(t, "Close reports it", leaked, true)
	equal(t, "registrations after Close", f.sim.Usage().HostRegistrations, 0)

	other := openSim(t, sim.Config{}, alloc.Config{})
	wantError(t, "where the address would differ", errOf(other.Pin(memory)), alloc.ErrUnsupported)
}

func TestPinnedSliceOutlivesADroppedAllocator(t *testing.T) {
	a, err := alloc.Open(alloc.Config{Driver: sim.New(registering)})
	memory := make([]byte, MiB)
	if err := errors.Join(err, errOf(a.Pin(memory))); err != nil {
		t.Fatal(err)
	}
	remembered := weak.Make(&memory[0])
	for range 3 {
		runtime.GC()
	}
	equal(t, "the slice is still there", remembered.Value() != nil, true)
}
