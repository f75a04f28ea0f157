//go:build linux && cgo

package capi

// Nobody tells gpumem what an unannounced graph uses, so a dropped input must stay where it is
// for as long as it would on PyTorch's and CuPy's own allocators.

import (
	"errors"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capi/internal/service"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

const inputSize = 64 * miB

// undeclared makes a stream as CuPy names them.
func (c caller) undeclared(device cuda.Device) service.Stream {
	on := service.Stream{Device: device, Flags: service.UndeclaredUses | service.Fleeting}
	c.raw(device, func() (err error) {
		on.Handle, err = c.sim.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
		return err
	})
	c.t.Cleanup(func() { c.raw(device, func() error { return c.sim.StreamDestroy(on.Handle) }) })
	return on
}

// captureUnannounced makes a graph of device 0 that writes input. It calls during within the capture.
func (c caller) captureUnannounced(input cuda.DevicePtr, during func(service.Stream)) (launch, destroy func()) {
	on := c.undeclared(0)
	var exec cuda.GraphExec
	c.raw(0, func() error {
		c.must(c.sim.StreamBeginCapture(on.Handle, cuda.CaptureRelaxed))
		c.allocIn(on, 0, 0)
		c.must(c.sim.Enqueue(on.Handle, sim.Write(input, inputSize)))
		during(on)
		made, err := c.sim.StreamEndCapture(on.Handle)
		c.must(err)
		exec, err = c.sim.GraphInstantiate(made)
		return errors.Join(err, c.sim.GraphDestroy(made))
	})
	c.allocIn(on, 0, 0)
	launch = func() { c.raw(0, func() error { return c.sim.GraphLaunch(exec, on.Handle) }) }
	return launch, func() {
		c.raw(0, func() error { return c.sim.GraphExecDestroy(exec) })
		c.sim.Finish()
	}
}

// dropInput is captureUnannounced, and then frees the input.
func (c caller) dropInput(input cuda.DevicePtr) (launch, destroy func()) {
	launch, destroy = c.captureUnannounced(input, func(service.Stream) {})
	c.must(c.Free(input, 0))
	return launch, destroy
}

func (c caller) pool(name string, kind service.PoolKind) service.ID {
	pool, err := c.OpenPool(0, name, kind)
	c.must(err)
	return pool
}

func TestUnannouncedGraphsInputGoesToNoOtherStream(t *testing.T) {
	for name, home := range map[string]cuda.Device{"its own device's": 0, "a peer's": 1} {
		t.Run(name, func(t *testing.T) {
			c := newCaller(t)
			c.must(c.AddPeer(1, 0))
			input := c.allocIn(c.undeclared(home), inputSize, 0)
			_, destroy := c.dropInput(input)
			c.must(errors.Join(c.Synchronize(0), c.Synchronize(1)))
			first := c.allocIn(c.undeclared(home), inputSize, 0)
			destroy()
			c.must(errors.Join(c.Synchronize(0), c.Synchronize(1)))
			second := c.allocIn(c.undeclared(home), inputSize, 0)
			if first == input || second != input {
				t.Errorf("the input was at %#x; other streams got %#x while the graph lived, and %#x afterwards", input, first, second)
			}
			c.must(errors.Join(c.Free(first, 0), c.Free(second, 0)))
		})
	}
}

func TestUnannouncedGraphsInputLeavesOnlyForItsOwnLibrary(t *testing.T) {
	const torch, cupy = "PyTorch", "CuPy"
	short := func(c caller, pool service.ID) {
		c.must(c.SetLimit(0, inputSize))
		p, err := c.Alloc(c.undeclared(0), inputSize, pool, 0)
		if err == nil {
			c.must(errors.Join(c.Free(p, 0), c.TrimFor(c.pool("nobody's", service.EagerPool), 0)))
		} else if !errors.Is(err, alloc.ErrOutOfMemory) || !strings.Contains(err.Error(), "64MiB that other pools have freed and a graph may still use") ||
			!strings.Contains(err.Error(), "because graphs kept") {
			c.t.Fatal(err)
		}
	}
	calls := map[string]struct {
		by   string // the library whose input it takes
		call func(c caller, ofCuPy service.ID)
	}{
		"trim":                     {torch, func(c caller, _ service.ID) { c.must(c.Trim(0, nil, 0)) }},
		"trim from Go":             {torch, func(c caller, _ service.ID) { c.must(second(c.Allocators()[0].Trim(0))) }},
		"shortage":                 {torch, func(c caller, _ service.ID) { short(c, 0) }},
		"shortage in a graph pool": {torch, func(c caller, _ service.ID) { short(c, c.graphPool("graphs")) }},
		"trim for a pool":          {cupy, func(c caller, pool service.ID) { c.must(c.TrimFor(pool, 0)) }},
		"trim of a pool":           {cupy, func(c caller, _ service.ID) { c.must(c.Trim(0, new(cupy), 0)) }},
		"shortage in a pool":       {cupy, short},
		"available":                {"", func(c caller, _ service.ID) { c.must(second(c.Available(0))) }},
		"a lower limit":            {"", func(c caller, _ service.ID) { c.must(c.SetLimit(0, miB)) }},
		"trim of another pool": {"", func(c caller, _ service.ID) {
			c.must(errors.Join(c.Free(c.allocIn(c.stream(0), inputSize, c.graphPool("other")), 0), c.Trim(0, new("other"), 0)))
		}},
		"shortage that other memory cures": {"", func(c caller, _ service.ID) {
			pool := c.pool("other", service.EagerPool)
			c.must(errors.Join(c.SetLimit(0, 2*inputSize), c.Free(c.allocIn(c.undeclared(0), inputSize, pool), 0)))
			c.must(c.Free(c.allocIn(c.undeclared(0), inputSize, pool), 0))
		}},
		"another pool's sleep": {"", func(c caller, _ service.ID) {
			pool := c.pool("other", service.SleepablePool)
			c.must(errors.Join(c.Sleep(pool, alloc.Contents(true)), c.Wake(pool)))
		}},
	}
	for name, test := range calls {
		for _, owner := range []string{torch, cupy} {
			for state, finished := range map[string]bool{"idle": true, "busy": false} {
				t.Run(name+"/"+owner+"/"+state, func(t *testing.T) {
					c := newCaller(t)
					pools := map[string]service.ID{cupy: c.pool(cupy, service.EagerPool)}
					launch, destroy := c.dropInput(c.allocIn(c.undeclared(0), inputSize, pools[owner]))
					defer destroy()
					if finished {
						c.must(c.Synchronize(0))
					}
					test.call(c, pools[cupy])
					var left int64
					for _, p := range c.Allocators()[0].Stats().Pools {
						if (p.ID == 0) == (owner == torch) && (p.ID == 0 || p.Name == cupy) {
							left = p.Reserved
						}
					}
					if stays := test.by != owner; stays != (left == inputSize) {
						t.Fatalf("%d bytes are left in the input's pool; the input should stay: %v", left, stays)
					} else if stays {
						launch()
					}
				})
			}
		}
	}
}

func TestUnannouncedGraphsInputLeavesOnlyAfterItsLaunches(t *testing.T) {
	for name, take := range map[string]func(caller){
		"trim": func(c caller) { c.must(c.Trim(0, nil, 0)) },
		"shortage": func(c caller) {
			on := c.stream(0)
			c.must(c.SetLimit(0, inputSize))
			p := c.allocIn(on, inputSize, 0)
			c.must(errors.Join(c.sim.Enqueue(on.Handle, sim.Write(p, inputSize)), c.Free(p, 0), c.Trim(0, nil, 0)))
		},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCaller(t)
			launch, destroy := c.dropInput(c.allocIn(c.undeclared(0), inputSize, 0))
			defer destroy()
			c.must(c.Synchronize(0))
			launch()
			if take(c); c.Allocators()[0].Stats().Reserved != 0 {
				t.Error("the input's memory stayed")
			}
		})
	}
}

func TestAvailableCountsItsOwnPoolsAnchoredMemory(t *testing.T) {
	c := newCaller(t)
	c.must(c.SetLimit(0, inputSize))
	_, destroy := c.dropInput(c.allocIn(c.undeclared(0), inputSize, 0))
	defer destroy()
	if bytes, err := c.Available(0); bytes != inputSize {
		t.Errorf("%d bytes are available with error %v, want %d", bytes, err, inputSize)
	}
}

func TestUnannouncedGraphsInputKeepsItsPagesWhenMemoryIsNearlyFull(t *testing.T) {
	c := newCaller(t)
	home := c.undeclared(0)
	var parts [5]cuda.DevicePtr
	for i := range parts {
		parts[i] = c.allocIn(home, 32*miB, 0)
	}
	c.must(errors.Join(c.Free(parts[0], 0), c.Free(parts[2], 0)))
	launch, destroy := c.dropInput(c.allocIn(home, inputSize, 0))
	defer destroy()
	c.must(errors.Join(c.Free(parts[4], 0), c.Synchronize(0), c.SetLimit(0, 162*miB)))
	launch()
	c.must(c.Free(c.allocIn(home, 96*miB, 0), 0))
	if stats := c.Allocators()[0].Stats(); stats.KeptMappings != 2 {
		t.Errorf("%d mappings are kept, want the input's and the new one", stats.KeptMappings)
	}
	c.must(errors.Join(c.Free(parts[1], 0), c.Free(parts[3], 0)))
}

func TestShortageInACaptureTakesTheMemoryOfThePoolThatItNames(t *testing.T) {
	c := newCaller(t)
	pool := c.pool("CuPy", service.EagerPool)
	input := c.allocIn(c.undeclared(0), inputSize, pool)
	c.must(errors.Join(c.Free(c.allocIn(c.undeclared(0), inputSize, pool), 0), c.SetLimit(0, 2*inputSize)))
	_, destroy := c.captureUnannounced(input, func(on service.Stream) { c.must(c.Free(c.allocIn(on, inputSize, pool), 0)) })
	destroy()
	c.must(c.Free(input, 0))
}

func TestUnannouncedGraphsStitchedInputKeepsItsMapping(t *testing.T) {
	c := newCaller(t)
	home := c.undeclared(0)
	input, between := c.stitched(home, 0)
	launch, destroy := c.dropInput(input)
	defer destroy()
	c.must(c.Free(c.allocIn(home, inputSize, 0), 0)) // its own stream may use it meanwhile
	// Each round's buffer is stitched from other holes, until the oldest mappings have to go.
	const holes, rounds = 64, 1200
	on, pool := c.stream(0), c.pool("other", service.EagerPool)
	var all [2 * holes]cuda.DevicePtr
	for i := range all {
		all[i] = c.allocIn(on, 32*miB, pool)
	}
	c.must(c.Synchronize(0))
	for round := range rounds {
		first := round % holes
		last := (first + 1 + round/holes) % holes
		c.must(errors.Join(c.Free(all[2*first], 0), c.Free(all[2*last], 0)))
		stitched := c.allocIn(on, 64*miB, pool)
		if c.must(c.Free(stitched, 0)); stitched == input {
			t.Errorf("round %d got the input's address", round)
		}
		all[2*first], all[2*last] = c.allocIn(on, 32*miB, pool), c.allocIn(on, 32*miB, pool)
		if all[2*first] > all[2*last] != (first > last) {
			all[2*first], all[2*last] = all[2*last], all[2*first]
		}
		c.sim.Finish()
	}
	if stats := c.Allocators()[0].Stats(); stats.Stitches == int64(stats.KeptMappings) {
		t.Fatalf("none of %d mappings was dropped", stats.Stitches)
	}
	launch()
	for _, p := range append(all[:], between) {
		c.must(c.Free(p, 0))
	}
}
