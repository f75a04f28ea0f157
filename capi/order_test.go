//go:build linux && cgo

package capi

import (
	"errors"
	"testing"

	"github.com/gpumem/gpumem/capi/internal/service"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

// A caller plays a C program on two simulated devices, whose race detector judges it.
type caller struct {
	*service.Service
	t   *testing.T
	sim *sim.Driver
}

const callerSize = 4 << 20

func newCaller(t *testing.T) caller {
	c := caller{t: t, sim: testdevice.Sim(t, sim.Config{Devices: 2, Lazy: true}).Sim}
	var err error
	c.Service, err = service.Open(c.sim, nil)
	c.must(err)
	t.Cleanup(func() {
		_, err := c.Close()
		c.must(err)
	})
	return c
}

func (c caller) must(err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatal(err)
	}
}

func (c caller) stream(device cuda.Device) service.Stream {
	on, err := c.CreateStream(device)
	c.must(err)
	return on
}

func (c caller) written(on service.Stream) cuda.DevicePtr {
	p, err := c.Alloc(on, callerSize, 0, 0)
	c.must(errors.Join(err, c.sim.Enqueue(on.Handle, sim.Write(p, callerSize))))
	return p
}

// Memory of a stream with undeclared uses goes only after a wait for the whole device.
func TestTrimInsideGraphRecordLeavesTheCaptureWhole(t *testing.T) {
	c := newCaller(t)
	on, other := c.stream(0), c.stream(0)
	other.Flags |= service.UndeclaredUses
	c.must(c.Free(c.written(other), 0))
	pool, err := c.OpenPool(0, "graphs", service.ScratchPool)
	c.must(err)
	graph, err := c.Record(on, pool, func() error {
		if err := c.Synchronize(0); err == nil {
			t.Error("the whole device was waited for during the capture")
		}
		return errors.Join(c.Free(c.written(on), 0), c.Trim(0, nil, 0))
	})
	c.must(err)
	c.must(errors.Join(c.Launch(graph, on), c.ClosePool(pool)))
}

func TestUseWaitsForThePreviousLifeOnAnyStream(t *testing.T) {
	for name, user := range map[string]service.Stream{
		"lasting": {}, "fleeting": {Flags: service.Fleeting}, "a peer's": {Device: 1}, "a peer's fleeting": {Device: 1, Flags: service.Fleeting},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCaller(t)
			c.must(c.AddPeer(0, 1))
			home := c.stream(0)
			user.Handle = c.stream(user.Device).Handle
			old := c.written(home)
			c.must(c.Free(old, 0))
			p, err := c.Alloc(home, callerSize, 0, 0)
			c.must(err)
			if p != old {
				t.Fatal("the block was not reused")
			}
			c.must(errors.Join(c.Use(p, user), c.sim.Enqueue(user.Handle, sim.Write(p, callerSize)), c.Free(p, 0)))
		})
	}
}
