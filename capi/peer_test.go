//go:build linux && cgo

package capi

import (
	"errors"
	"testing"

	"github.com/gpumem/gpumem/capi/internal/service"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

// raw makes the program's own driver calls on a device.
func (c caller) raw(device cuda.Device, f func() error) {
	c.t.Helper()
	ctx, err := c.sim.DevicePrimaryCtxRetain(device)
	c.must(err)
	thread, err := cuda.Enter(c.sim, ctx)
	c.must(err)
	c.must(errors.Join(f(), thread.Leave(), c.sim.DevicePrimaryCtxRelease(device)))
}

// capture announces a capture of what body queues, and returns the graph's id and its executable.
func (c caller) capture(on service.Stream, pool service.ID, body func()) (id service.ID, exec cuda.GraphExec) {
	c.t.Helper()
	id, err := c.BeginCapture(on, pool)
	c.must(err)
	c.raw(on.Device, func() error { return c.sim.StreamBeginCapture(on.Handle, cuda.CaptureRelaxed) })
	body()
	c.raw(on.Device, func() error {
		made, err := c.sim.StreamEndCapture(on.Handle)
		c.must(err)
		c.must(c.EndCapture(id, made))
		exec, err = c.sim.GraphInstantiate(made)
		return errors.Join(err, c.sim.GraphDestroy(made))
	})
	c.t.Cleanup(func() { c.raw(on.Device, func() error { return c.sim.GraphExecDestroy(exec) }) })
	return id, exec
}

// run launches a graph, and waits for it.
func (c caller) run(exec cuda.GraphExec, on service.Stream) {
	c.t.Helper()
	c.raw(on.Device, func() error {
		return errors.Join(c.sim.GraphLaunch(exec, on.Handle), c.sim.StreamSynchronize(on.Handle))
	})
}

// follow makes a stream wait for another, by the program's own event.
func (c caller) follow(later, earlier service.Stream) {
	var event cuda.Event
	c.raw(earlier.Device, func() (err error) {
		event, err = c.sim.EventCreate(cuda.EventDisableTiming)
		return errors.Join(err, c.sim.EventRecord(event, earlier.Handle))
	})
	c.t.Cleanup(func() { c.raw(earlier.Device, func() error { return c.sim.EventDestroy(event) }) })
	c.raw(later.Device, func() error { return c.sim.StreamWaitEvent(later.Handle, event) })
}

func (c caller) graphPool(name string) service.ID {
	pool, err := c.OpenPool(0, name, service.GraphPool)
	c.must(err)
	return pool
}

func (c caller) wantHeld(device cuda.Device, want int64) {
	c.t.Helper()
	stats, err := c.Stats(device)
	if c.must(err); stats.Held != want {
		c.t.Fatalf("graphs hold %d bytes of device %d, want %d", stats.Held, device, want)
	}
}

func TestGraphKeepsAPeersBufferThatIsFreedDuringItsCapture(t *testing.T) {
	for name, late := range map[string]bool{"peers before the capture": false, "peers from within it": true} {
		t.Run(name, func(t *testing.T) {
			c := newCaller(t)
			on, theirs := c.stream(0), c.stream(1)
			used, unused := c.written(theirs), c.written(theirs)
			if c.must(c.Synchronize(1)); !late {
				c.must(c.AddPeer(1, 0))
			}
			id, exec := c.capture(on, c.graphPool("graphs"), func() {
				c.must(c.AddPeer(1, 0))
				c.must(errors.Join(c.sim.Enqueue(on.Handle, sim.Read(used, callerSize)), c.Free(used, 0), c.Free(unused, 0)))
			})
			c.wantHeld(1, callerSize)
			c.must(c.Trim(1, nil, 0))
			c.run(exec, on)
			c.GraphFinished(id)
			c.must(c.Trim(1, nil, 0))
			c.wantHeld(1, 0)
		})
	}
}

func TestCaptureLeavesAPeersScratchToBeReused(t *testing.T) {
	const size = 32 * miB
	reuse := func(c caller, on service.Stream, pool service.ID) {
		for range 20 {
			p := c.allocIn(on, size, pool)
			c.must(errors.Join(c.sim.Enqueue(on.Handle, sim.Write(p, size)), c.Free(p, 0)))
		}
	}
	for name, body := range map[string]func(c caller, origin service.Stream){
		"in the peer's own capture": func(c caller, _ service.Stream) {
			on := c.stream(1)
			pool, err := c.OpenPool(1, "theirs", service.GraphPool)
			c.must(err)
			c.capture(on, pool, func() { reuse(c, on, pool) })
		},
		"in a fork to the peer": func(c caller, origin service.Stream) {
			on := c.undeclared(1)
			c.follow(on, origin)
			reuse(c, on, 0)
			c.follow(origin, on)
		},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCaller(t)
			c.must(c.AddPeer(1, 0))
			c.must(c.Free(c.written(c.stream(1)), 0))
			origin := c.stream(0)
			c.capture(origin, c.graphPool("graphs"), func() { body(c, origin) })
			if stats, _ := c.Stats(1); stats.Reserved > 2*size {
				t.Errorf("the peer reserves %d bytes for a temporary of %d", stats.Reserved, size)
			}
		})
	}
}

func TestGraphKeepsAnOutputOfAPeersGraphBeyondItsPool(t *testing.T) {
	c := newCaller(t)
	c.must(c.AddPeer(1, 0))
	on, theirs := c.stream(0), c.stream(1)
	pool, err := c.OpenPool(1, "theirs", service.GraphPool)
	c.must(err)
	var output cuda.DevicePtr
	producer, _ := c.capture(theirs, pool, func() { output = c.allocIn(theirs, callerSize, pool) })
	_, exec := c.capture(on, c.graphPool("graphs"), func() {
		c.must(errors.Join(c.sim.Enqueue(on.Handle, sim.Read(output, callerSize)), c.Free(output, 0)))
	})
	c.GraphFinished(producer)
	c.must(errors.Join(c.ClosePool(pool), c.Synchronize(0), c.Trim(1, nil, 0)))
	c.wantHeld(1, callerSize)
	c.run(exec, on)
}

func TestCheckpointIsRestoredDuringAPeersCapture(t *testing.T) {
	for name, freed := range map[string]bool{"over a live buffer": false, "over a freed one": true} {
		t.Run(name, func(t *testing.T) {
			c := newCaller(t)
			c.must(c.AddPeer(0, 1))
			on, pool := c.stream(0), c.graphPool("trees")
			saved := c.allocIn(on, 4*miB, pool)
			checkpoint, err := c.SaveCheckpoint(pool)
			c.must(errors.Join(err, c.Free(saved, 0)))
			inTheWay := c.allocIn(on, 2*miB, pool)
			theirs, err := c.OpenPool(1, "theirs", service.GraphPool)
			c.must(err)
			c.capture(c.stream(1), theirs, func() {
				if freed {
					c.must(c.Free(inTheWay, 0))
				}
				c.must(c.RestoreCheckpoint(checkpoint))
			})
			c.must(c.Free(saved, 0))
		})
	}
}

func TestCaptureHoldsNothingOfADeviceThatIsNoPeer(t *testing.T) {
	c := newCaller(t)
	p := c.written(c.stream(1))
	c.capture(c.stream(0), c.graphPool("graphs"), func() {
		c.must(c.Free(p, 0))
		c.wantHeld(1, 0)
	})
}
