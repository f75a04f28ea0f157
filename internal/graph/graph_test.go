package graph_test

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/graph"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/stream/lease"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

const mib = 1 << 20

// A rig is a set on a device that runs work only when the host waits.
type rig struct {
	t      *testing.T
	device *testdevice.Device
	heap   *heap.Heap
	set    *graph.Set
	pool   *graph.Pool
	s      heap.Stream
}

func newRig(t *testing.T, options ...heap.PoolOption) *rig {
	r := &rig{t: t, device: testdevice.Sim(t, sim.Config{Lazy: true})}
	a := must(core.Open(core.Config{Driver: r.device.Driver, Log: slog.New(slog.DiscardHandler)}))
	t.Cleanup(func() {
		r.ok(a.Check())
		must(a.Close(context.Background()))
	})
	r.heap, r.set = a.Heap(), a.Graphs()
	r.pool, r.s = must(graph.NewPool(r.set, "graphs", options)), r.lease()
	return r
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func (r *rig) ok(err error) { r.t.Helper(); r.want(err, nil) }

func (r *rig) want(err, want error) {
	r.t.Helper()
	if !errors.Is(err, want) {
		r.t.Errorf("got error %v, want %v", err, want)
	}
}

func (r *rig) lease() heap.Stream { return must(r.heap.Lease(r.t.Context(), lease.Options{})) }

func (r *rig) fill(p cuda.DevicePtr) {
	r.ok(r.s.Do(func(raw cuda.Stream) error { return r.device.Fill(raw, p, 4, 1) }))
}

func (r *rig) run(body func(*graph.Capture)) *graph.Graph {
	return must(graph.Run(r.t.Context(), r.s, r.pool, func(c *graph.Capture) error { body(c); return nil }))
}

func (r *rig) describe() (all []heap.GraphInfo) {
	r.heap.Inspect(func(st *heap.State) { all = r.set.Describe(st) })
	return all
}

func TestAFootprintLastsAsLongAsItsMemory(t *testing.T) {
	r := newRig(t)
	var out heap.Buffer
	var scope *graph.Capture
	g := r.run(func(c *graph.Capture) {
		scope, out = c, must(r.s.Alloc(mib))
		if all := r.describe(); len(all) != 1 || !all[0].Capturing {
			t.Errorf("during the capture the set has %+v", all)
		}
	})
	r.want(scope.Keep(out), fault.ErrOutsideCapture)
	r.ok(errors.Join(g.Launch(t.Context(), r.s), g.Close(), r.s.Sync(context.Background())))
	if all := r.describe(); len(all) != 1 || !all[0].Closed || all[0].Private == 0 {
		t.Errorf("with only its output left, the set has %+v", all)
	}
	r.ok(errors.Join(out.Free(), r.s.Sync(context.Background())))
	must(r.heap.Trim(0))
	if all := r.describe(); len(all) != 0 {
		t.Errorf("at the end the set has %+v", all)
	}
}

func TestOnlyNamedBuffersAreHeld(t *testing.T) {
	r := newRig(t)
	side := r.lease()
	live, freed, unused := must(side.Alloc(mib)), must(side.Alloc(mib)), must(side.Alloc(mib))
	r.run(func(c *graph.Capture) {
		r.fill(freed.Addr())
		r.ok(errors.Join(freed.Free(), unused.Free(), c.Split(nil)))
		r.fill(live.Addr().Add(mib - 4))
	})
	if holds := r.describe()[0].Holds; holds != 2 {
		t.Errorf("the graph holds %d buffers, want 2", holds)
	}
	if next := must(side.Alloc(mib)); next.Addr() != unused.Addr() {
		t.Errorf("the next buffer is at %#x, and not where the unused one was, %#x", next.Addr(), unused.Addr())
	}
}

// A failure to read the nodes as the capture goes must not let go of what they name.
func TestAFailedReadingKeepsItsHolds(t *testing.T) {
	for _, method := range []string{"GraphGetNodeCount", "GraphNodeGetDependencies", "GraphNodeGetType", "GraphKernelNodeGetParams"} {
		r := newRig(t)
		b := must(r.lease().Alloc(mib))
		r.run(func(*graph.Capture) {
			r.fill(b.Addr())
			r.ok(b.Free())
			r.device.Sim.Fail(sim.Failure{Method: method})
			must(r.s.Alloc(1))
			must(r.s.Alloc(1))
		})
		if holds, failed := r.describe()[0].Holds, r.device.Sim.Injected(); holds != 1 || failed != 1 {
			t.Errorf("after %d failures of %s the graph holds %d buffers", failed, method, holds)
		}
	}
}

func TestWorkOnAPool(t *testing.T) {
	r := newRig(t)
	workOn := func() (pending bool, err error) {
		r.heap.Inspect(func(st *heap.State) {
			fences, workErr := r.set.WorkOn(st, r.pool.Handle().Pool())
			fences.Merge(r.pool.Handle().Pool().AllWork())
			pending, err = slices.ContainsFunc(fences, func(f timeline.Fence) bool { return f.Line != r.s.Entry().Line && !f.Finished() }), workErr
		})
		return pending, err
	}
	busy := func() { _, err := workOn(); r.want(err, fault.ErrBusy) }
	g := r.run(func(c *graph.Capture) {
		busy()
		r.fill(must(r.s.Alloc(mib)).Addr())
		r.ok(c.Split(func(heap.Stream) error { busy(); return nil }))
	})
	if must(workOn()) {
		t.Error("there is work before the first launch")
	}
	r.ok(errors.Join(g.Launch(t.Context(), r.lease()), g.Close()))
	if !must(workOn()) {
		t.Error("a closed graph's launch does not count")
	}
}

func TestAnOrderedCacheGoesBackToItsStream(t *testing.T) {
	r := newRig(t, func(o *heap.PoolOptions) { o.Ordered = true })
	b := must(r.pool.Alloc(r.s, nil, arena.Request{N: mib}))
	onLane := func() (lane bool) {
		r.heap.Inspect(func(*heap.State) { lane = r.pool.Handle().Pool().Caches()[0].Line().IsLane() })
		return lane
	}
	f := must(graph.Announce(r.s, r.pool))
	r.ok(r.s.Do(func(raw cuda.Stream) error {
		r.ok(errors.Join(r.device.Driver.StreamBeginCapture(raw, cuda.CaptureRelaxed), b.Free()))
		if again := must(r.s.Alloc(mib)); again.Addr() != b.Addr() || !onLane() {
			t.Error("the capture does not use the stream's cache, on its lane")
		}
		return r.device.Driver.GraphDestroy(must(r.device.Driver.StreamEndCapture(raw)))
	}))
	r.ok(f.Close())
	if onLane() {
		t.Error("the cache is still on the lane of a capture that was given up")
	}
}

func TestALastingBufferIsFreedIfItsCaptureEndsDuringTheCall(t *testing.T) {
	var meanwhile func()
	f := testalloc.OpenParts(t, sim.Config{}, alloc.Config{Limit: 8 * mib, OnOutOfMemory: func(int64) { meanwhile() }})
	s := f.Lease()
	inTheWay := f.Alloc(s, 8*mib)
	pool := must(capture.NewPool(f.Allocator, "graphs"))
	foreign := must(capture.Announce(s, pool))
	meanwhile = func() { f.Must(errors.Join(foreign.Close(), inTheWay.Free())) }
	_, err := foreign.Scope().AllocLasting(4 * mib)
	testalloc.WantError(t, "AllocLasting", err, alloc.ErrOutsideCapture)
	testalloc.Equal(t, "live", f.Stats().Live, 0)
	f.Must(pool.Close())
}
