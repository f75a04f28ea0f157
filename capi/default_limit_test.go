//go:build linux && cgo

package capi

// The default limit is PyTorch's memory fraction. It must bound PyTorch, and know nothing of CuPy's pool.

import (
	"errors"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capi/internal/service"
	"github.com/gpumem/gpumem/cuda"
)

func TestDefaultLimitLeavesOutWhatAnotherLibraryHolds(t *testing.T) {
	c := newCaller(t)
	cupy, on := c.pool("cupy", service.EagerPool), c.undeclared(0)
	c.must(c.SetDefaultLimit(0, inputSize))
	array, input := c.allocIn(on, 2*inputSize, cupy), c.allocIn(on, inputSize, cupy)
	var temporary cuda.DevicePtr
	launch, destroy := c.captureUnannounced(input, func(capturing service.Stream) { temporary = c.allocIn(capturing, inputSize, cupy) })
	defer destroy()
	c.must(errors.Join(c.Free(input, 0), c.Free(temporary, 0)))

	tensor := c.allocIn(on, inputSize, 0)
	for _, pool := range []service.ID{0, c.graphPool("graphs")} {
		if _, err := c.Alloc(on, 2*miB, pool, 0); !errors.Is(err, alloc.ErrOutOfMemory) || strings.Contains(err.Error(), "delete the graph") {
			t.Errorf("a request past the default limit gave %v", err)
		}
	}
	launch()
	c.must(c.SetLimit(0, 5*inputSize))
	if _, err := c.Alloc(on, 2*inputSize, cupy, 0); !errors.Is(err, alloc.ErrOutOfMemory) {
		t.Errorf("the other library's request past the device's limit gave %v", err)
	}
	c.must(errors.Join(c.Free(tensor, 0), c.Free(array, 0)))
}

func TestDefaultLimitGainsNothingFromASleepingPoolAndLetsItWake(t *testing.T) {
	c := newCaller(t)
	pool, on := c.pool("weights", service.SleepablePool), c.stream(0)
	weights := c.allocIn(on, inputSize, pool)
	c.must(errors.Join(c.SetDefaultLimit(0, inputSize), c.Sleep(pool, alloc.Contents(false))))
	tensor := c.allocIn(on, inputSize, 0)
	if _, err := c.Alloc(on, 2*miB, 0, 0); !errors.Is(err, alloc.ErrOutOfMemory) {
		t.Errorf("a request past the default limit gave %v", err)
	}
	c.must(errors.Join(c.Wake(pool), c.Free(tensor, 0), c.Free(weights, 0)))
}

func TestDefaultLimitLeavesOutItsOwnSleepingPool(t *testing.T) {
	c := newCaller(t)
	pool, on := c.pool("scratch", service.ScratchPool), c.stream(0)
	var lasting cuda.DevicePtr
	c.must(c.LendPool(on, pool, func() (err error) {
		lasting, err = c.Alloc(on, inputSize, pool, 0)
		return err
	}))
	c.must(errors.Join(c.SetDefaultLimit(0, inputSize), c.Sleep(pool, alloc.Contents(false))))
	c.must(errors.Join(c.Free(c.allocIn(on, inputSize, 0), 0), c.Free(lasting, 0)))
}

func TestDefaultLimitLeavesOutWhatCuPyStrands(t *testing.T) {
	for name, test := range map[string]struct {
		before, after int64
		big, tensor   uint64
	}{
		"limit set late":  {0, 256 * miB, 1 << 30, 64 * miB},
		"limit set first": {56 << 30, 56 << 30, 8 << 30, 54 << 30},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCaller(t)
			cupy, on := c.pool("cupy", service.EagerPool), c.undeclared(0)
			c.must(c.SetDefaultLimit(0, test.before))
			c.must(c.Free(c.allocIn(on, test.big, cupy), 0))
			arrays := make([]cuda.DevicePtr, test.big/(4*miB))
			for i := range arrays {
				arrays[i] = c.allocIn(on, 4*miB, cupy)
			}
			for i := 0; i < len(arrays); i += 2 {
				c.must(c.Free(arrays[i], 0))
			}
			c.must(errors.Join(c.Synchronize(0), c.SetDefaultLimit(0, test.after)))
			if p, err := c.Alloc(on, test.tensor, 0, 0); err != nil {
				t.Errorf("PyTorch's first tensor: %v", err)
			} else {
				c.must(c.Free(p, 0))
			}
			for i := 1; i < len(arrays); i += 2 {
				c.must(c.Free(arrays[i], 0))
			}
		})
	}
}

func TestDefaultLimitHoldsBesideCuPysTemporaries(t *testing.T) {
	c := newCaller(t)
	cupy, on := c.pool("cupy", service.EagerPool), service.Stream{Flags: service.UndeclaredUses}
	c.must(c.SetDefaultLimit(0, inputSize))
	var tensors []cuda.DevicePtr
	for range 20 {
		c.must(errors.Join(c.Free(c.allocIn(on, inputSize, cupy), 0), c.Synchronize(0)))
		if p, err := c.Alloc(on, inputSize, 0, 0); err == nil {
			tensors = append(tensors, p)
		}
	}
	if len(tensors) != 1 {
		t.Errorf("PyTorch holds %d MiB under a limit of 64, and CuPy never held over 64", 64*len(tensors))
	}
	for _, p := range tensors {
		c.must(c.Free(p, 0))
	}
}
