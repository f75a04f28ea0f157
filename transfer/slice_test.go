package transfer_test

import (
	"context"
	"errors"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/transfer"
)

const stagingLimit = 64 * MiB

// briefly returns a context for a call that is expected to wait for ever.
func briefly(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

func TestGoSlice(t *testing.T) {
	each(t, func(t *testing.T, r *rig) {
		for _, size := range []int64{1, 4 * KiB, 7*MiB + 3} {
			x, data := r.device(zeros(size)), noise(size, 1)
			resume := r.Hold(r.s)
			done := r.queued(transfer.Upload(r.ctx, r.s, x, data))
			clear(data)
			runtime.GC()
			other := r.Lease() // it would take the staging memory if that were free
			y := r.Alloc(other, size)
			r.queued(transfer.Upload(r.ctx, other, y, noise(size, 2)))
			if must(done.Done()) {
				t.Error("the upload is done on a held stream")
			}
			resume()
			r.holds("the upload", x, noise(size, 1))
			r.Free(y)
		}
	})
}

func TestSlicesOfStructs(t *testing.T) {
	type point struct {
		Kind uint8
		At   [2]complex64
	}
	each(t, func(t *testing.T, r *rig) {
		want := [3]point{{1, [2]complex64{1i, 2}}, {}, {3, [2]complex64{4, 5i}}}
		var fromDevice, fromHost [3]point
		x, host := r.device(zeros(60)), r.pinned(zeros(60))
		r.queued(transfer.Upload(r.ctx, r.s, x, want[:]))
		r.queued(transfer.Upload(r.ctx, r.s, host, want[:]))
		r.Must(transfer.Download(r.ctx, r.s, fromDevice[:], x))
		r.Must(transfer.Download(r.ctx, r.s, fromHost[:], host))
		if fromDevice != want || fromHost != want {
			t.Errorf("got %v and %v, want %v", fromDevice, fromHost, want)
		}
	})
}

// The lazy simulator runs a copy only when the host waits for it, so a slot that
// is reused too soon gives wrong bytes.
func TestLargeSlicesReuseTheirStaging(t *testing.T) {
	test := func(t *testing.T, r *rig) {
		const size = stagingLimit + 13*MiB + 5
		data, x := noise(size, 3), r.Alloc(r.s, size)
		r.queued(transfer.Upload(r.ctx, r.s, x, data))
		r.holds("the upload", x, data)
		got := zeros(size)
		r.Must(transfer.Download(r.ctx, r.s, got, x))
		r.equal("the download", got, data)
		if s := r.Stats(); s.PinnedReserved > stagingLimit || s.PinnedLive != 0 {
			t.Errorf("%d bytes are pinned and %d live, want at most %d and 0", s.PinnedReserved, s.PinnedLive, stagingLimit)
		}
		r.Free(x)
	}
	t.Run("sim", func(t *testing.T) {
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(3)) // workers with unequal shares
		test(t, simRig(t, sim.Config{Lazy: true}))
	})
	t.Run("gpu", func(t *testing.T) { test(t, gpuRig(t)) })
}

func TestUploadsToAHeldStreamAreBounded(t *testing.T) {
	each(t, func(t *testing.T, r *rig) {
		const size = stagingLimit / 4
		data, other := zeros(size), r.Lease()
		x, y := r.Alloc(r.s, size), r.Alloc(other, size)
		resume := r.Hold(r.s)
		for range 4 {
			r.queued(transfer.Upload(r.ctx, r.s, x, data))
		}
		r.refused("past the bound", context.DeadlineExceeded)(transfer.Upload(briefly(t), r.s, x, data))
		if got := r.Stats().PinnedReserved; got != stagingLimit {
			t.Errorf("%d bytes are pinned, want %d", got, stagingLimit)
		}
		r.queued(transfer.Upload(r.ctx, other, y, data))
		r.refused("after another stream's upload", context.DeadlineExceeded)(transfer.Upload(briefly(t), r.s, x, data))
		resume()
		r.queued(transfer.Upload(r.ctx, r.s, x, data))
		r.Free(x, y)
	})
}

func TestCancelledDownloadLeavesTheSliceAlone(t *testing.T) {
	each(t, func(t *testing.T, r *rig) {
		const size = 25 * MiB
		x, got := r.Alloc(r.s, size), zeros(size)
		defer r.Free(x)
		r.Fill(r.s, x, 1)
		resume := r.Hold(r.s)
		for range 4 {
			testalloc.WantError(t, "downloading", transfer.Download(briefly(t), r.s, got, x), context.DeadlineExceeded)
		}
		if pinned := r.Stats().PinnedReserved; pinned > stagingLimit {
			t.Errorf("the abandoned copies hold %d pinned bytes", pinned)
		}
		resume()
		r.Sync(r.s)
		r.equal("the slice", got, zeros(size))
	})
}

func TestSliceInCapture(t *testing.T) {
	each(t, func(t *testing.T, r *rig) {
		x, host := r.device(zeros(16)), r.pinned(noise(16, 1))
		g := r.capture(func() {
			_, uploading := transfer.Upload(r.ctx, r.s, x, zeros(16))
			for _, err := range []error{uploading, transfer.Download(r.ctx, r.s, zeros(16), x)} {
				if !errors.Is(err, transfer.ErrSliceInCapture) || !errors.Is(err, alloc.ErrCapturing) || !strings.Contains(err.Error(), "pinned buffer") {
					t.Errorf("got error %v, want one that points to pinned buffers", err)
				}
			}
			r.queued(transfer.Copy(r.s, x, host))
		})
		r.Must(g.Launch(r.s))
		r.holds("the capture is unharmed", x, noise(16, 1))
		r.Must(g.Close())
	})
}
