package cuda_test

// The conformance suite states how the driver behaves. It runs on the simulated
// device and on a GPU, which keeps the first true to the second.

import (
	"errors"
	"testing"
	"time"
	"unsafe"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

const page = 2 << 20

// rig is one case's device, on a thread with a context and the global capture
// mode. What its helpers make is released when the case ends.
type rig struct {
	cuda.Driver
	t       *testing.T
	kernels *testdevice.Device
	ctx     cuda.Context
}

func conform(t *testing.T, name string, body func(r *rig)) {
	t.Run(name, func(t *testing.T) {
		testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
			r := &rig{Driver: d.Driver, t: t, kernels: d, ctx: d.Enter()}
			r.setMode(cuda.CaptureGlobal)
			body(r)
		})
	})
}

// must stops the case if a step that it builds on failed.
func (r *rig) must(errs ...error) {
	r.t.Helper()
	for i, err := range errs {
		if err != nil {
			r.t.Fatalf("step %d: %v", i+1, err)
		}
	}
}

// want notes a result other than the one expected, and goes on.
func (r *rig) want(what string, got, want error) {
	r.t.Helper()
	if !errors.Is(got, want) {
		r.t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func same[T comparable](r *rig, what string, got, want T) {
	r.t.Helper()
	if got != want {
		r.t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func errorOf[T any](_ T, err error) error { return err }

// later releases something at the end of the case, once the device is idle.
func (r *rig) later(what string, release func() error) {
	r.t.Cleanup(func() {
		r.want("CtxSynchronize before "+what, r.CtxSynchronize(), nil)
		r.want(what, release(), nil)
	})
}

func (r *rig) setMode(mode cuda.CaptureMode) {
	r.want("ThreadExchangeStreamCaptureMode", errorOf(r.ThreadExchangeStreamCaptureMode(mode)), nil)
}

// goElsewhere starts body on another OS thread, with the given context and mode.
func (r *rig) goElsewhere(ctx cuda.Context, mode cuda.CaptureMode, body func()) <-chan struct{} {
	done := make(chan struct{})
	go func() {
		defer close(done)
		thread, err := cuda.Enter(r, ctx)
		r.want("Enter", err, nil)
		if err == nil {
			r.setMode(mode)
			body()
			r.want("Leave", thread.Leave(), nil)
		}
	}()
	return done
}

func (r *rig) elsewhere(mode cuda.CaptureMode, body func()) { <-r.goElsewhere(r.ctx, mode, body) }

// waitsForHeldWork checks that call returns only after s is resumed.
func (r *rig) waitsForHeldWork(what string, s cuda.Stream, call func() error) {
	r.t.Helper()
	resume := r.kernels.Hold(s)
	done := r.goElsewhere(r.ctx, cuda.CaptureGlobal, func() { r.want(what, call(), nil) })
	select {
	case <-done:
		r.t.Errorf("%s did not wait for a held stream", what)
	case <-time.After(30 * time.Millisecond):
	}
	resume()
	<-done
}

func (r *rig) streamWith(flags cuda.StreamFlags) cuda.Stream {
	s, err := r.StreamCreateWithPriority(flags, 0)
	r.must(err)
	r.later("StreamDestroy", func() error { return r.StreamDestroy(s) })
	return s
}

func (r *rig) stream() cuda.Stream { return r.streamWith(cuda.StreamNonBlocking) }

func (r *rig) event() cuda.Event {
	e, err := r.EventCreate(cuda.EventDisableTiming)
	r.must(err)
	r.later("EventDestroy", func() error { return r.EventDestroy(e) })
	return e
}

// memory returns one page of plain memory.
func (r *rig) memory() cuda.DevicePtr {
	p, err := r.MemAlloc(page)
	r.must(err)
	r.later("MemFree", func() error { return r.MemFree(p) })
	return p
}

func hostPtr(p unsafe.Pointer) cuda.DevicePtr { return cuda.DevicePtr(uintptr(p)) }

// pinned returns one page of pinned memory.
func (r *rig) pinned() (cuda.DevicePtr, []byte) {
	p, err := r.MemHostAlloc(page)
	r.must(err)
	r.later("MemFreeHost", func() error { return r.MemFreeHost(p) })
	return hostPtr(p), unsafe.Slice((*byte)(p), page)
}

// holds checks, after the work on s, that memory has a seed's pattern.
func (r *rig) holds(what string, s cuda.Stream, p cuda.DevicePtr, size int64, seed uint32) {
	r.t.Helper()
	r.must(r.kernels.Check(s, p, size, seed), r.StreamSynchronize(s))
	same(r, "wrong words "+what, r.kernels.WrongWords(), 0)
}

func (r *rig) wantDone(what string, e cuda.Event, want bool) {
	r.t.Helper()
	done, err := r.EventQuery(e)
	r.want(what, err, nil)
	same(r, what+" is done", done, want)
}

func TestConformanceThreads(t *testing.T) {
	conform(t, "the context and the capture mode belong to the thread", func(r *rig) {
		r.setMode(cuda.CaptureThreadLocal)
		<-r.goElsewhere(0, cuda.CaptureRelaxed, func() {
			ctx, err := r.CtxGetCurrent()
			r.want("CtxGetCurrent", err, nil)
			same(r, "the other thread's context", ctx, 0)
			r.want("MemAlloc", errorOf(r.MemAlloc(page)), cuda.ErrInvalidContext)
			r.want("StreamCreate", errorOf(r.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)), cuda.ErrInvalidContext)
		})
		ctx, ctxErr := r.CtxGetCurrent()
		mode, modeErr := r.ThreadExchangeStreamCaptureMode(cuda.CaptureGlobal)
		r.must(ctxErr, modeErr)
		same(r, "this thread's context", ctx, r.ctx)
		same(r, "this thread's mode", mode, cuda.CaptureThreadLocal)
	})

	type objects struct {
		s cuda.Stream
		e cuda.Event
		x cuda.GraphExec
	}
	for name, call := range map[string]func(*rig, objects) error{
		"StreamIsCapturing": func(r *rig, o objects) error { return errorOf(r.StreamIsCapturing(o.s)) },
		"EventRecord":       func(r *rig, o objects) error { return r.EventRecord(o.e, o.s) },
		"EventQuery":        func(r *rig, o objects) error { return errorOf(r.EventQuery(o.e)) },
		"StreamWaitEvent":   func(r *rig, o objects) error { return r.StreamWaitEvent(o.s, o.e) },
		"GraphLaunch":       func(r *rig, o objects) error { return r.GraphLaunch(o.x, o.s) },
	} {
		conform(t, name+" needs no current context", func(r *rig) {
			s, e, p := r.stream(), r.event(), r.memory()
			x := r.instantiate(r.capture(s, func() { r.must(r.kernels.Fill(s, p, page, 1)) }))
			r.must(r.EventRecord(e, s))
			<-r.goElsewhere(0, cuda.CaptureGlobal, func() { r.want(name, call(r, objects{s, e, x}), nil) })
			if name == "GraphLaunch" {
				r.holds("after the launch", s, p, page, 1)
			}
		})
	}
}

func TestConformanceStreams(t *testing.T) {
	conform(t, "an event on an idle stream is done at once", func(r *rig) {
		s, e := r.stream(), r.event()
		r.wantDone("an event never recorded", e, true)
		r.must(r.EventRecord(e, s))
		r.wantDone("an event on an idle stream", e, true)
	})
	conform(t, "an event orders two streams", func(r *rig) {
		s, other, first, second, p := r.stream(), r.stream(), r.event(), r.event(), r.memory()
		resume := r.kernels.Hold(s)
		r.must(r.kernels.Fill(s, p, page, 1), r.EventRecord(first, s), r.StreamWaitEvent(other, first),
			r.kernels.Add(other, p, p, page, 1), r.EventRecord(second, other))
		r.wantDone("the held event", first, false)
		r.wantDone("the event behind it", second, false)
		resume()
		r.holds("after both streams", other, p, page, 2)
		r.wantDone("the resumed event", first, true)
	})
	conform(t, "synchronizing waits", func(r *rig) {
		s, e := r.stream(), r.event()
		r.waitsForHeldWork("StreamSynchronize", s, func() error { return r.StreamSynchronize(s) })
		r.waitsForHeldWork("EventSynchronize", s, func() error { return errors.Join(r.EventRecord(e, s), r.EventSynchronize(e)) })
	})
	conform(t, "the legacy stream waits for blocking streams only", func(r *rig) {
		free, blocking, e := r.stream(), r.streamWith(0), r.event()
		r.kernels.Hold(free)
		r.must(r.EventRecord(e, cuda.StreamLegacy), r.EventSynchronize(e))
		r.kernels.Hold(blocking)
		r.must(r.EventRecord(e, cuda.StreamLegacy))
		r.wantDone("an event on the legacy stream", e, false)
	})
	conform(t, "destroying a stream or an event leaves its work running", func(r *rig) {
		other, p := r.stream(), r.memory()
		s, streamErr := r.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
		e, eventErr := r.EventCreate(cuda.EventDisableTiming)
		r.must(streamErr, eventErr)
		resume := r.kernels.Hold(s)
		r.must(r.kernels.Fill(s, p, page, 3), r.EventRecord(e, s), r.StreamWaitEvent(other, e), r.EventDestroy(e), r.StreamDestroy(s))
		done, err := r.StreamQuery(other)
		r.must(err)
		same(r, "the waiting stream is done", done, false)
		resume()
		r.holds("from the destroyed stream", other, p, page, 3)
	})
	conform(t, "priorities are clamped to the range", func(r *rig) {
		_, greatest, rangeErr := r.CtxGetStreamPriorityRange()
		s, err := r.StreamCreateWithPriority(cuda.StreamNonBlocking, -100)
		r.must(rangeErr, err)
		priority, priorityErr := r.StreamGetPriority(s)
		ctx, ctxErr := r.StreamGetCtx(s)
		r.must(priorityErr, ctxErr, r.StreamDestroy(s))
		same(r, "priority", priority, greatest)
		same(r, "context", ctx, r.ctx)
	})
}
