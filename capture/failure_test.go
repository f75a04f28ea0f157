package capture_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/snapshot"
)

var (
	errBody   = errors.New("the body failed")
	errGoexit = errors.New("the goroutine exited")
)

// outcome calls f on its own goroutine, and reports a panic or an exit as an error.
func outcome(f func() error) (err error) {
	err = errGoexit
	together(func() {
		defer func() {
			if p := recover(); p != nil {
				err = fmt.Errorf("panic: %w", p.(error))
			}
		}()
		err = f()
	})
	return err
}

// books are what a failed call must leave as it was.
type books struct {
	pool                          snapshot.Pool
	reserved, live, held, pending int64
	graphs                        int
	driver                        sim.Usage
}

func (r *rig) books() books {
	r.settle()
	s := r.Stats()
	b := books{pool: r.pool.Stats().Pool, reserved: s.Reserved, live: s.Live, held: s.Held, pending: s.Pending, graphs: len(r.Snapshot().Graphs)}
	if d := r.Device.Sim; d != nil {
		b.driver = d.Usage()
		b.driver.PeakPhysicalBytes, b.driver.Events = 0, 0 // events are kept for reuse
	}
	return b
}

// busyBody gives a capture some of everything that a failure has to unwind.
func (r *rig) busyBody(c *capture.Scope, in alloc.Buffer, side alloc.Stream) (out alloc.Buffer, err error) {
	var tmp alloc.Buffer
	add := func(s alloc.Stream, dst, src alloc.Buffer) error {
		to, toErr := dst.On(s)
		from, fromErr := src.On(s)
		if err := errors.Join(toErr, fromErr); err != nil {
			return err
		}
		return s.Do(func(raw cuda.Stream) error { return r.Device.Add(raw, to, from, in.Size(), 1) })
	}
	for _, step := range []func() error{
		func() error { return errorOf(c.AllocLasting(MiB)) },
		func() (err error) { tmp, err = r.s.Alloc(20 * MiB); return err },
		func() error { return add(r.s, tmp, in) },
		func() error { return c.Eager(nil) },
		func() error { return order(side, r.s) },
		func() (err error) { out, err = side.Alloc(in.Size()); return err },
		func() error { return add(side, out, tmp) },
		func() error { return order(r.s, side) },
	} {
		if err := step(); err != nil {
			return out, err
		}
	}
	return out, tmp.Free()
}

func TestFailedCapture(t *testing.T) {
	breakCapture := func(r *rig) {
		r.wantError("synchronizing", r.s.Do(r.Driver().StreamSynchronize), cuda.ErrCaptureUnsupported)
	}
	for name, c := range map[string]struct {
		fail func(r *rig, c *capture.Scope, side alloc.Stream) error
		want error
	}{
		"error":         {func(*rig, *capture.Scope, alloc.Stream) error { return errBody }, errBody},
		"panic":         {func(*rig, *capture.Scope, alloc.Stream) error { panic(errBody) }, errBody},
		"Goexit":        {func(*rig, *capture.Scope, alloc.Stream) error { runtime.Goexit(); return nil }, errGoexit},
		"out of memory": {func(r *rig, _ *capture.Scope, _ alloc.Stream) error { return errorOf(r.s.Alloc(1 << 39)) }, alloc.ErrOutOfMemory},
		"broken":        {func(r *rig, _ *capture.Scope, _ alloc.Stream) error { breakCapture(r); return nil }, cuda.ErrCaptureInvalidated},
		"broken piece ignored": {func(r *rig, c *capture.Scope, _ alloc.Stream) error {
			breakCapture(r)
			r.wantError("splitting", c.Eager(nil), cuda.ErrCaptureInvalidated)
			r.wantError("splitting again", c.Eager(nil), cuda.ErrCaptureInvalidated)
			return nil
		}, cuda.ErrCaptureInvalidated},
		"unjoined": {func(r *rig, _ *capture.Scope, side alloc.Stream) error {
			r.filled(side, MiB, junk)
			return nil
		}, cuda.ErrCaptureUnjoined},
		"unjoined and error": {func(r *rig, _ *capture.Scope, side alloc.Stream) error {
			r.filled(side, MiB, junk)
			return errBody
		}, errBody},
	} {
		t.Run(name, func(t *testing.T) {
			each(t, anywhere, func(r *rig) {
				in, side := r.filled(r.s, MiB, 1), r.stream()
				survivor, result := r.stepGraph(r.pool, in, 8*MiB)
				before := r.books()
				for range r.repeats(100) {
					var out alloc.Buffer
					r.wantError("the capture", outcome(func() error {
						return errorOf(r.try(r.s, r.pool, func(scope *capture.Scope) (err error) {
							if out, err = r.busyBody(scope, in, side); err != nil {
								return err
							}
							return c.fail(r, scope, side)
						}))
					}), c.want)
					r.wantError("freeing its buffer", out.Free(), alloc.ErrFreed)
				}
				equal(r, "the books", r.books(), before)
				r.scratch(side, MiB, 3)
				r.launch(r.s, survivor)
				r.expect(r.s, result, 2)
			})
		})
	}
}

// Each driver call of a capture fails in turn. The capture then either fails
// cleanly, or gives a graph that works.
func TestCaptureWithFailingDriver(t *testing.T) {
	for _, method := range []string{
		"MemCreate", "MemMap", "MemSetAccess", "MemGetInfo", "EventCreate", "EventRecord", "EventQuery", "StreamWaitEvent",
		"StreamBeginCapture", "StreamEndCapture", "StreamIsCapturing", "StreamGetCaptureInfo", "GraphInstantiateWithFlags",
		"GraphGetNodes", "GraphNodeGetType", "GraphKernelNodeGetParams", "GraphNodeGetEdges", "StreamGetPriority", "GraphKernelNodeGetPriority",
	} {
		t.Run(method, func(t *testing.T) {
			for nth, reached := 1, true; reached && !t.Failed(); nth++ {
				reached = false
				onSim[0].run(t, func(r *rig) {
					in, side, d := r.filled(r.s, MiB, 1), r.stream(), r.Device.Sim
					before := r.books()
					d.Fail(sim.Failure{Method: method, Nth: nth})
					var out alloc.Buffer
					g, err := r.try(r.s, r.pool, func(c *capture.Scope) (err error) {
						out, err = r.busyBody(c, in, side)
						return err
					})
					d.Heal()
					if reached = d.Injected() > 0; err == nil {
						r.launch(r.s, g, r.hungry(r.s, r.pool, 64*MiB))
						r.expect(r.s, out, 3)
						return
					}
					r.wantError(fmt.Sprint("failing call ", nth), err, cuda.ErrUnknown)
					equal(r, fmt.Sprint("the books after failing call ", nth), r.books(), before)
					r.scratch(r.s, MiB, 2)
					r.scratch(side, MiB, 3)
				})
			}
		})
	}
}

func TestFailedLaunch(t *testing.T) {
	each(t, onSim, func(r *rig) {
		g, out := r.stepGraph(r.pool, r.filled(r.s, MiB, 1), 32*MiB)
		other := r.stream()
		r.launch(r.s, g)
		for _, method := range []string{"StreamWaitEvent", "GraphLaunch"} {
			r.Device.Sim.Fail(sim.Failure{Method: method})
			r.wantError("a launch whose "+method+" fails", g.Launch(other), cuda.ErrUnknown)
		}
		r.launch(other, g)
		r.expect(other, out, 2)
	})
}

// logLines hands over each line that is logged.
type logLines chan string

func (l logLines) Write(line []byte) (int, error) {
	l <- string(bytes.TrimSpace(line))
	return len(line), nil
}

func TestStuckCapture(t *testing.T) {
	lines := make(logLines, 1)
	settings := slices.Clone(simAndGPU)
	for i := range settings {
		settings[i].logger = slog.New(slog.NewTextHandler(lines, nil))
	}
	each(t, settings, func(r *rig) {
		other := r.stream()
		r.hungry(r.s, r.pool, MiB)
		before := r.books()
		ctx, cancel := context.WithTimeout(context.Background(), 50*time.Millisecond)
		defer cancel()
		_, err := capture.Run(ctx, r.s, r.pool, func(c *capture.Scope) error {
			r.Must(c.SetName("all-reduce"))
			r.filled(r.s, 32*MiB, 1)
			line := <-lines
			for _, want := range []string{"capture=all-reduce", "age=", "failure_test.go"} {
				equal(r, fmt.Sprintf("%q contains %q", line, want), strings.Contains(line, want), true)
			}
			s := r.Snapshot()
			g := s.Graphs[1]
			if g.Name != "all-reduce" || !g.Capturing || !g.Overdue || !g.Began.Before(s.Time) || !strings.HasSuffix(g.Origin.File, "failure_test.go") {
				r.tb.Errorf("the snapshot describes the capture as %+v", g)
			}
			b := r.filled(other, MiB, 2)
			r.expect(other, b, 2)
			r.Free(b)
			return nil
		})
		r.wantError("the capture", err, context.DeadlineExceeded)
		equal(r, "the books", r.books(), before)
		r.wantError("a capture whose context has ended", errorOf(capture.Run(ctx, r.s, r.pool, nothing)), context.DeadlineExceeded)
	})
}
