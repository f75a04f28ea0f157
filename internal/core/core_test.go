package core_test

import (
	"context"
	"testing"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
)

type detach func() error

func (d detach) Detach() error { return d() }

func TestAttachmentsAreMadeOnceAndDetachedAfterAllWork(t *testing.T) {
	f := testalloc.OpenParts(t, sim.Config{Lazy: true}, alloc.Config{})
	s := f.Lease()
	f.Churn(s, testalloc.MiB)
	raw, made, idleAtDetach := f.Raw(s), 0, false
	for range 2 {
		_, err := f.Core.Attach("key", func() core.Attachment {
			made++
			return detach(func() (err error) {
				idleAtDetach, err = f.Sim.StreamQuery(raw)
				return err
			})
		})
		f.Must(err)
	}
	f.Must(f.Close())
	testalloc.Equal(t, "made", made, 1)
	testalloc.Equal(t, "the stream was idle", idleAtDetach, true)
}

// cuMemFree waits for other code's streams too, which Close cannot wait for beforehand.
func TestCloseGoesOnInTheBackgroundBehindAStreamThatItDoesNotKnow(t *testing.T) {
	f := testalloc.OpenParts(t, sim.Config{}, alloc.Config{NoVirtualMemory: true})
	f.Churn(f.Lease(), testalloc.MiB)
	f.Device.Enter()
	raw, err := f.Sim.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
	f.Must(err)
	resume := f.Sim.Hold(raw)
	ctx, cancel := context.WithCancel(t.Context())
	f.Sim.SetHook(func(call string) {
		if call == "MemFree" {
			cancel()
		}
	})
	_, err = f.Core.Close(ctx)
	testalloc.WantError(t, "Close", err, context.Canceled)
	testalloc.WantError(t, "a later call", f.Heap.Err(), alloc.ErrClosed)
	resume()
	f.Must(f.Sim.StreamDestroy(raw))
	for deadline := time.Now().Add(5 * time.Second); f.Sim.Calls("DevicePrimaryCtxRelease") == 0; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("Close never ended")
		}
	}
	testalloc.Equal(t, "device memory", f.Sim.Usage().PhysicalBytes, 0)
}
