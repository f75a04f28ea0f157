//go:build linux

package service

import (
	"errors"
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

const mib = 1 << 20

// A rig plays a C program on two lazy simulated devices, whose race detector judges
// every reuse of memory.
type rig struct {
	*Service
	t   *testing.T
	sim *sim.Driver
}

func newRig(t *testing.T) *rig {
	return newRigOn(t, sim.Config{Devices: 2, Memory: 1 << 30, Lazy: true, ReportDestroyedStreams: true})
}

func newRigOn(t *testing.T, machine sim.Config) *rig {
	r := &rig{t: t, sim: sim.New(machine)}
	r.Service = must(Open(r.sim, nil))
	t.Cleanup(func() {
		if _, err := r.Close(); err != nil && !errors.Is(err, ErrLeaked) {
			t.Error(err)
		}
		r.sim.Finish()
		if err := r.sim.Err(); err != nil {
			t.Error(err)
		}
	})
	return r
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func (r *rig) ok(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

// in makes the program's own driver calls.
func (r *rig) in(ordinal cuda.Device, f func() error) {
	r.t.Helper()
	r.ok(must(r.open(ordinal)).Do(f))
}

func (r *rig) stream(ordinal cuda.Device, flags StreamFlags) Stream {
	on := Stream{Device: ordinal, Flags: flags}
	r.in(ordinal, func() (err error) {
		on.Handle, err = r.sim.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
		return err
	})
	return on
}

func (r *rig) destroy(on Stream) {
	r.in(on.Device, func() error { return r.sim.StreamDestroy(on.Handle) })
}

func (r *rig) kernel(on Stream, accesses ...sim.Access) {
	r.t.Helper()
	r.in(on.Device, func() error { return r.sim.Enqueue(on.raw(), accesses...) })
}

// written allocates a buffer, and queues a kernel that writes it.
func (r *rig) written(on Stream, size int64, from ID) cuda.DevicePtr {
	r.t.Helper()
	p, err := r.Alloc(on, uint64(size), from, 0)
	r.ok(err)
	r.kernel(on, sim.Write(p, size))
	return p
}

func (r *rig) sync(on Stream) {
	r.in(on.Device, func() error { return r.sim.StreamSynchronize(on.raw()) })
}

func (r *rig) stats() Stats { return must(r.Stats(0)) }

// capture captures what body queues on a stream.
func (r *rig) capture(on Stream, into ID, body func()) (id ID, exec cuda.GraphExec) {
	r.t.Helper()
	id = must(r.BeginCapture(on, into))
	r.in(on.Device, func() error { return r.sim.StreamBeginCapture(on.Handle, cuda.CaptureRelaxed) })
	body()
	var graph cuda.Graph
	r.in(on.Device, func() error {
		graph = must(r.sim.StreamEndCapture(on.Handle))
		return nil
	})
	r.ok(r.EndCapture(id, graph))
	r.in(on.Device, func() error {
		exec = must(r.sim.GraphInstantiate(graph))
		return r.sim.GraphDestroy(graph)
	})
	return id, exec
}

func (r *rig) launch(exec cuda.GraphExec, on Stream) {
	r.t.Helper()
	r.in(on.Device, func() error { return r.sim.GraphLaunch(exec, on.raw()) })
}
