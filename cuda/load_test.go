//go:build linux

package cuda

import (
	"errors"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"testing"
)

func TestNoDriver(t *testing.T) {
	if d, err := load(filepath.Join(t.TempDir(), "absent.so")); d != nil || !errors.Is(err, ErrNoDriver) {
		t.Errorf("with no library: %v, %v", d, err)
	}
	const noDevice Result = 100
	s := newStub(t)
	s.result = uint64(noDevice)
	if d, err := load(s.path); d != nil || !errors.Is(err, ErrNoDriver) || !errors.Is(err, noDevice) {
		t.Errorf("with no GPU: %v, %v", d, err)
	}
}

// Libraries such as NCCL are configured through C's environment.
func TestSetenvReachesC(t *testing.T) {
	hasEnv := newStub(t).symbol(t, "stubHasEnv")
	expect(t, "<nil>")(call(hasEnv))
	t.Setenv("GPUMEM_STUB", "1")
	expect(t, Result(1).Error())(call(hasEnv))
}

func TestCallsDoNotAllocate(t *testing.T) {
	if info, _ := debug.ReadBuildInfo(); slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("the race detector makes sync.Pool drop items")
	}
	s := newStub(t, "cuMemCreate", "cuMemSetAccess", "cuEventRecord", "cuEventQuery", "cuMemGetInfo_v2", "cuMemcpyBatchAsync",
		"cuMemcpyHtoDAsync_v2", "cuStreamSynchronize", "cuCtxGetCurrent", "cuCtxSetCurrent", "cuThreadExchangeStreamCaptureMode")
	var d Driver = s.driver
	devs, args, ptrs, sizes := []Device{0, 1}, []uint64{1, 2}, []DevicePtr{1}, []int64{0}
	attrs, nodes, buffer := make([]CopyAttributes, 1), make([]GraphNode, 0, 64), make([]byte, 64)
	second := func(_ any, err error) error { return err }
	for name, calls := range map[string]func() error{
		"MemCreate":        func() error { return second(d.MemCreate(1, 0)) },
		"MemSetAccess":     func() error { return d.MemSetAccess(1, 1, devs) },
		"MemGetInfo":       func() error { _, _, err := d.MemGetInfo(); return err },
		"IpcOpenMemHandle": func() error { return second(d.IpcOpenMemHandle(IPCHandle{})) },
		"EventRecord":      func() error { return d.EventRecord(1, 1) },
		"EventQuery":       func() error { s.result = uint64(ErrNotReady); return second(d.EventQuery(1)) },
		"LaunchKernel":     func() error { return d.LaunchKernel(1, LaunchShape{}, 1, args...) },
		"MemcpyBatchAsync": func() error { return d.MemcpyBatchAsync(ptrs, ptrs, sizes, attrs, sizes, 1) },
		"MemcpyHtoDAsync":  func() error { return d.MemcpyHtoDAsync(1, buffer, 1) },
		"CaptureInfo":      func() error { s.captureStatus = 1; return second(d.StreamGetCaptureInfo(1, nodes)) },
		"Nodes":            func() error { return second(d.GraphGetNodes(40, nodes)) },
		"Dependencies":     func() error { return second(d.GraphNodeGetDependencies(40, nodes)) },
		"KernelArguments":  func() error { return second(d.GraphKernelNodeGetParams(0, buffer[:0])) },
		"Enter": func() error {
			thread, err := Enter(d, 1)
			if err != nil {
				return err
			}
			return thread.Leave()
		},
	} {
		s.reset()
		var err error
		if n := testing.AllocsPerRun(100, func() { err = calls() }); n != 0 || err != nil {
			t.Errorf("%s: %v allocations, error %v", name, n, err)
		}
	}
}

// Each goroutine calls at ever greater depths, so that its stack moves at many
// points within a call, while collections empty the pool of frames.
func TestCallsSurviveMovingStacks(t *testing.T) {
	s := newStub(t)
	var descend func(depth int)
	descend = func(depth int) {
		var room [4]GraphNode
		nodes, err := s.GraphGetNodes(3, room[:0])
		if err != nil || !slices.Equal(nodes, []GraphNode{1, 2, 3}) {
			t.Errorf("at depth %d: %v, %v", depth, nodes, err)
		} else if depth < 500 {
			descend(depth + 1)
		}
	}
	var wg sync.WaitGroup
	for range 16 {
		wg.Go(func() { descend(0) })
		wg.Go(runtime.GC)
	}
	wg.Wait()
}

// BenchmarkCall measures the way into C and back, with nothing to do there.
func BenchmarkCall(b *testing.B) {
	s := newStub(b)
	s.cu.EventRecord = s.symbol(b, "stubFast")
	s.cu.LaunchKernel = s.cu.EventRecord
	for name, calls := range map[string]func() error{
		"EventRecord":       func() error { return s.EventRecord(1, 2) },
		"StreamIsCapturing": func() error { _, err := s.StreamIsCapturing(1); return err },
		"LaunchKernel":      func() error { return s.LaunchKernel(1, LaunchShape{}, 2, 3, 4, 5) },
	} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				if err := calls(); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
