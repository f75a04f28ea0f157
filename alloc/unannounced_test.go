package alloc_test

import (
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

func (f fixture) endCapture(raw cuda.Stream) {
	f.tb.Helper()
	f.inContext(func(d cuda.Driver) error {
		graph, err := d.StreamEndCapture(raw)
		if err != nil {
			return err
		}
		return d.GraphDestroy(graph)
	})
}

func TestCaptureBegunInDoIsSeen(t *testing.T) {
	each(t, alloc.Config{}, func(t *testing.T, f fixture) {
		s, other := f.Lease(), f.Lease()
		raw, b := f.Raw(s), f.Alloc(s, MiB)
		f.churn(s, 64*MiB)
		refused := func(when string) {
			wantError(t, "Alloc "+when, errOf(s.Alloc(MiB)), alloc.ErrForeignCapture)
			wantError(t, "On "+when, errOf(b.On(s)), alloc.ErrForeignCapture)
			capturing, err := s.Capturing()
			f.Must(err)
			equal(t, "capturing "+when, capturing, true)
			f.churn(other, 128*MiB) // its miss would like the memory that s has freed
			f.trim(0)
		}
		f.Must(s.Do(func(raw cuda.Stream) error {
			f.Must(f.Driver().StreamBeginCapture(raw, cuda.CaptureRelaxed))
			refused("inside Do")
			return nil
		}))
		refused("after Do")
		wantError(t, "Release", s.Release(), alloc.ErrCapturing)
		wantError(t, "Close", f.Close(), alloc.ErrBusy)
		f.endCapture(raw) // it fails if anything broke the capture
		f.churn(s, MiB)
		if f.sim != nil {
			before := f.sim.Calls()
			f.Free(f.Alloc(s, MiB))
			equal(t, "driver calls of a hit afterwards", f.sim.Calls(), before)
		}
		f.Free(b)
	})
}

func TestCloseRefusesWhileDoRuns(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{})
	wantError(t, "in Stream.Do", f.Lease().Do(func(cuda.Stream) error { return f.Close() }), alloc.ErrBusy)
	wantError(t, "in Allocator.Do", f.Do(f.Close), alloc.ErrBusy)
	f.churn(f.Lease(), MiB)
}

func TestStreamDestroyedBeforeItsReleaseLeaksNothing(t *testing.T) {
	f := openSim(t, sim.Config{Memory: 64 * MiB, Lazy: true, UniqueStreamHandles: true}, alloc.Config{})
	raw, destroy := f.foreignStream()
	s := f.adopt(raw)
	f.churn(s, 64*MiB) // the device is full
	destroy()
	if s.Release() == nil {
		t.Error("released a stream that is gone")
	}
	f.Must(f.Close()) // the simulated device reports a leak, or memory taken from under the kernel
}
