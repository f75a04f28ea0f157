package lease_test

import (
	"context"
	"errors"
	"log/slog"
	"testing"
	"time"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/stream/lease"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

type rig struct {
	*lease.Table
	t   *testing.T
	sim *sim.Driver
}

func newRig(t *testing.T, most int) rig {
	d := testdevice.Sim(t, sim.Config{})
	device := timeline.NewDevice(d.Driver, 0, d.Enter(), slog.New(slog.DiscardHandler))
	r := rig{lease.NewTable(device, most), t, d.Sim}
	r.must(device.Connect(nil))
	t.Cleanup(func() {
		device.Close()
		r.Close()
	})
	return r
}

func (r rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r rig) lease(options lease.Options) (*lease.Stream, lease.Number) {
	r.t.Helper()
	s, surplus, err := r.Acquire(r.t.Context(), r.t.Context(), options)
	r.must(err)
	if surplus != nil {
		r.Remove(surplus)
	}
	if s == nil {
		s = new(lease.Stream)
		r.must(r.Create(s, options))
	}
	return s, s.Begin()
}

func (r rig) end(s *lease.Stream, n lease.Number) {
	r.t.Helper()
	_, err := s.End(n)
	r.must(err)
}

func TestOldNumbersAreRefused(t *testing.T) {
	r := newRig(t, 0)
	s, old := r.lease(lease.Options{})
	r.end(s, old)
	again, current := r.lease(lease.Options{})
	testalloc.Equal(t, "the idle stream is lent again", again, s)
	testalloc.Equal(t, "fast, by the old and the new number", [2]bool{s.Fast(old), s.Fast(current)}, [2]bool{false, true})
	_, err := s.End(old)
	testalloc.WantError(t, "ending the old lease", err, fault.ErrReleased)
	s.Slow(1)
	testalloc.Equal(t, "fast, with a reason not to be", s.Fast(current), false)
	testalloc.Equal(t, "the number, with such a reason", s.Current(), current)
	s.CountCapture(1)
	_, err = s.End(current)
	testalloc.WantError(t, "ending a lease in a capture", err, fault.ErrCapturing)
}

func TestBoundHoldsAcrossOptions(t *testing.T) {
	r := newRig(t, 1)
	s, n := r.lease(lease.Options{})
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	if _, _, err := r.Acquire(ctx, t.Context(), lease.Options{}); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a second lease: got %v, want it to wait", err)
	}
	r.end(s, n)
	urgent, _ := r.lease(lease.Options{Priority: -1})
	testalloc.Equal(t, "a stream of another priority served", urgent == s, false)
	testalloc.Equal(t, "streams in the driver", r.sim.Usage().Streams, 1)
}

func TestOnlyTheSameStreamOnTheSameTermsIsReadopted(t *testing.T) {
	r := newRig(t, 0)
	raw, err := r.sim.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
	r.must(err)
	identify := func(exposed bool) lease.Foreign {
		f, err := r.Identify(raw, lease.Options{}, exposed)
		r.must(err)
		return f
	}
	s := new(lease.Stream)
	r.must(r.Adopt(s, identify(true)))
	testalloc.WantError(t, "adopting it twice", r.Adopt(new(lease.Stream), identify(true)), fault.ErrBusy)
	r.end(s, s.Begin())
	testalloc.Equal(t, "on other terms", r.Readopt(identify(false)), nil)
	testalloc.Equal(t, "on the same terms", r.Readopt(identify(true)), s)
	r.end(s, s.Begin())

	r.must(r.sim.StreamDestroy(raw))
	recycled, err := r.sim.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
	r.must(err)
	testalloc.Equal(t, "the new stream's handle", recycled, raw)
	testalloc.Equal(t, "a new stream with the old handle", r.Readopt(identify(true)), nil)
	r.must(r.sim.StreamDestroy(raw))
}
