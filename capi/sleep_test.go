//go:build linux && cgo

package capi

import (
	"errors"
	"sync"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capi/internal/service"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

// onTwoDevices returns a caller whose buffers its test need not free.
func onTwoDevices(t *testing.T) (caller, *testdevice.Device) {
	d := testdevice.Sim(t, sim.Config{Devices: 2})
	s, err := service.Open(d.Sim, nil)
	c := caller{t: t, sim: d.Sim, Service: s}
	c.must(err)
	t.Cleanup(func() { _, _ = c.Close() })
	return c, d
}

// While a graph lives that nobody announced, a sleep saves a pool's free memory too, by its address.
func TestAWakeRestoresNothingToMemoryThatHasLeftItsPool(t *testing.T) {
	c, d := onTwoDevices(t)
	on, weights := c.undeclared(0), c.pool("weights", service.SleepablePool)
	old := c.allocIn(on, inputSize, weights)
	_, destroy := c.captureUnannounced(c.allocIn(on, inputSize, 0), func(service.Stream) {})
	c.must(c.Sleep(weights, alloc.KeepContents))
	destroy()
	c.must(errors.Join(c.Free(old, 0), c.Synchronize(0), c.Trim(0, nil, 0)))
	fresh := c.allocIn(on, inputSize, 0)
	testalloc.Equal(t, "the new buffer's address", fresh, old)
	c.raw(0, func() error { return d.Fill(on.Handle, fresh, inputSize, 2) })
	c.must(errors.Join(second(c.SleepAll(nil)), c.WakeAll(nil)))
	c.raw(0, func() error { return d.Check(on.Handle, fresh, inputSize, 2) })
	c.must(c.Synchronize(0))
	testalloc.Equal(t, "wrong words", d.WrongWords(), 0)
}

func TestAPoolThatWasClosedAsleepStopsUnknownGraphsOnlyWhileItHasBuffers(t *testing.T) {
	c, _ := onTwoDevices(t)
	kv := c.pool("kv", service.SleepablePool)
	p := c.allocIn(c.undeclared(0), miB, kv)
	c.must(errors.Join(c.Sleep(kv, alloc.DiscardContents), c.ClosePool(kv), c.WakeAll(nil)))
	testalloc.WantError(t, "with a buffer", c.CheckAwake(0), alloc.ErrAsleep)
	c.must(errors.Join(c.Free(p, 0), c.CheckAwake(0)))
}

func TestDevicesSleepAllOrNoneAndCanSleepAgainAfterHalfAWake(t *testing.T) {
	c, _ := onTwoDevices(t)
	for device := range cuda.Device(2) {
		c.allocIn(c.undeclared(device), 4*miB, 0)
	}
	pins := 0
	c.sim.SetHook(func(method string) {
		if method == "MemHostAlloc" {
			if pins++; pins == 2 { // the second device's
				c.sim.Fail(sim.Failure{Method: method, Result: cuda.ErrOutOfMemory})
			}
		}
	})
	testalloc.WantError(t, "sleeping with no host memory", second(c.SleepAll(nil)), alloc.ErrOutOfMemory)
	c.must(c.CheckAwake(0))
	testalloc.Equal(t, "the host's bytes after that", c.sim.Usage().HostBytes, 0)
	c.must(errors.Join(second(c.SleepAll(nil)), c.SetLimit(1, 2*miB)))
	testalloc.WantError(t, "waking", c.WakeAll(nil), alloc.ErrOutOfMemory)
	c.must(second(c.SleepAll(nil)))
	testalloc.Equal(t, "the devices' bytes", c.sim.Usage().PhysicalBytes, 0)
}

func TestContentsThatKeepGrowingLeaveNoIdleHostMemory(t *testing.T) {
	c, _ := onTwoDevices(t)
	c.must(c.SetHostCache(1 << 40))
	on := c.undeclared(0)
	for round := range int64(10) {
		c.allocIn(on, 2*miB, 0)
		for range 2 {
			c.must(errors.Join(second(c.SleepAll(nil)), c.WakeAll(nil)))
		}
		testalloc.Equal(t, "the host's bytes", c.sim.Usage().HostBytes, (round+1)*2*miB)
	}
	testalloc.Equal(t, "calls that pinned", c.sim.Calls("MemHostAlloc"), 10)
	c.must(c.SetHostCache(0))
	testalloc.Equal(t, "the host's bytes with no cache", c.sim.Usage().HostBytes, 0)
}

func TestSleepBesideBudgetsPoolsAndElasticBuffers(t *testing.T) {
	c, _ := onTwoDevices(t)
	on, onSecond := service.Stream{Flags: service.UndeclaredUses}, service.Stream{Device: 1, Flags: service.UndeclaredUses}
	e, err := c.AllocElastic(on, 64*miB, 0)
	c.must(err)
	pool := c.pool("weights", service.ReadOnlyPool)
	c.allocIn(on, 1000, pool)
	var all sync.WaitGroup
	for _, call := range []func() error{
		func() error { return second(c.SleepAll(nil)) },
		func() error { return c.WakeAll(nil) },
		func() error { return errors.Join(c.Back(e, on, 100, miB), c.GiveBack(e, 0, 4*miB)) },
		func() error {
			p, err := c.Alloc(onSecond, 1000, 0, 0)
			return errors.Join(err, c.Free(p, 0))
		},
		func() error { return errors.Join(c.Sleep(pool, alloc.KeepContents), c.Wake(pool)) },
		func() error {
			if err := c.BeginBudget(0); err != nil {
				return err
			}
			return c.EndBudget(0, new(int64))
		},
		func() error { return errors.Join(c.SetHostCache(0), c.SetHeadroom(0, miB), c.CheckAwake(0)) },
	} {
		all.Go(func() {
			for range 100 {
				if err := call(); err != nil && !isOneOf(err, alloc.ErrAsleep, alloc.ErrBusy) {
					t.Error(err)
					return
				}
			}
		})
	}
	all.Wait()
	c.must(errors.Join(c.WakeAll(nil), c.CheckAwake(0)))
}
