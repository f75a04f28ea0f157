//go:build cgo && linux

package nvml

import (
	"errors"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"testing"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock"

	"github.com/gpumem/gpumem/cuda"
)

var testUUID = cuda.UUID{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 0xff}

// machine says how a mocked NVML with one GPU answers.
type machine struct {
	prefix                       string
	find, memory, processes, mps gonvml.Return
}

func (c machine) open(t *testing.T) (*Monitor, *mock.Interface) {
	t.Helper()
	list := func(infos ...gonvml.ProcessInfo) func() ([]gonvml.ProcessInfo, gonvml.Return) {
		if c.processes != gonvml.SUCCESS {
			infos = nil
		}
		return func() ([]gonvml.ProcessInfo, gonvml.Return) { return infos, c.processes }
	}
	device := &mock.Device{
		GetMemoryInfoFunc: func() (gonvml.Memory, gonvml.Return) { return gonvml.Memory{Total: 100, Used: 60}, c.memory },
		GetComputeRunningProcessesFunc: list(
			gonvml.ProcessInfo{Pid: 1, UsedGpuMemory: math.MaxUint64}, gonvml.ProcessInfo{Pid: 2, UsedGpuMemory: 10}),
		GetGraphicsRunningProcessesFunc: list(
			gonvml.ProcessInfo{Pid: 2, UsedGpuMemory: 10}, gonvml.ProcessInfo{Pid: 3, UsedGpuMemory: 40}),
		GetMPSComputeRunningProcessesFunc: func() ([]gonvml.ProcessInfo, gonvml.Return) {
			if c.mps != gonvml.SUCCESS {
				return nil, c.mps
			}
			return list(gonvml.ProcessInfo{Pid: 4, UsedGpuMemory: 50})()
		},
	}
	api := &mock.Interface{
		InitFunc:     func() gonvml.Return { return gonvml.SUCCESS },
		ShutdownFunc: func() gonvml.Return { return gonvml.SUCCESS },
		DeviceGetHandleByUUIDFunc: func(id string) (gonvml.Device, gonvml.Return) {
			if id != c.prefix+"-00010203-0405-0607-0809-0a0b0c0d0eff" {
				return nil, gonvml.ERROR_NOT_FOUND
			}
			return device, c.find
		},
		SystemGetProcessNameFunc: func(pid int) (string, gonvml.Return) {
			if pid == 2 {
				return "server", gonvml.SUCCESS
			}
			return "junk", gonvml.ERROR_NOT_FOUND
		},
	}
	m, err := openLibrary(api)
	check(t, err)
	return m, api
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestUsage(t *testing.T) {
	const unknown, refused, lost = cuda.UnknownBytes, gonvml.ERROR_NO_PERMISSION, gonvml.ERROR_GPU_IS_LOST
	all := []cuda.Process{{PID: 4, Bytes: 50}, {PID: 3, Bytes: 40}, {PID: 2, Name: "server", Bytes: 10}, {PID: 1, Bytes: unknown}}
	for _, c := range []struct {
		machine
		want    cuda.Usage
		wantErr string
	}{
		{machine{prefix: "GPU"}, cuda.Usage{Total: 100, Used: 60, Processes: all}, ""},
		{machine{prefix: "MIG"}, cuda.Usage{Total: 100, Used: 60, Processes: all}, ""},
		{machine{prefix: "GPU", memory: refused}, cuda.Usage{Total: unknown, Used: unknown, Processes: all}, ""},
		{machine{prefix: "GPU", processes: gonvml.ERROR_NOT_SUPPORTED}, cuda.Usage{Total: 100, Used: 60, ProcessesUnknown: true}, ""},
		{machine{prefix: "GPU", find: refused}, cuda.Usage{Total: unknown, Used: unknown, ProcessesUnknown: true}, ""},
		{machine{prefix: "GPU", mps: gonvml.ERROR_NOT_SUPPORTED}, cuda.Usage{Total: 100, Used: 60, Processes: all[1:]}, ""},
		{machine{prefix: "GPU", mps: refused}, cuda.Usage{Total: 100, Used: 60, Processes: all[1:], ProcessesUnknown: true}, ""},
		{machine{prefix: "other"}, cuda.Usage{}, "not found"},
		{machine{prefix: "GPU", memory: lost}, cuda.Usage{}, "lost"},
		{machine{prefix: "GPU", processes: lost}, cuda.Usage{}, "lost"},
	} {
		m, _ := c.open(t)
		got, err := m.Usage(testUUID)
		if !reflect.DeepEqual(got, c.want) || (err == nil) != (c.wantErr == "") || err != nil && !strings.Contains(err.Error(), c.wantErr) {
			t.Errorf("%+v: got %+v, %v", c, got, err)
		}
	}
}

func TestNoCallAfterAFailedInit(t *testing.T) {
	for _, api := range []gonvml.Interface{
		// A mock panics on any call that it was not given.
		&mock.Interface{InitFunc: func() gonvml.Return { return gonvml.ERROR_DRIVER_NOT_LOADED }},
		gonvml.New(gonvml.WithLibraryPath(filepath.Join(t.TempDir(), "absent.so"))),
	} {
		if m, err := openLibrary(api); m != nil || !errors.Is(err, ErrUnavailable) {
			t.Errorf("got %v, %v; want ErrUnavailable", m, err)
		}
	}
}

func TestNoCallAfterClose(t *testing.T) {
	m, api := machine{prefix: "GPU"}.open(t)
	api.ShutdownFunc = func() gonvml.Return {
		api.DeviceGetHandleByUUIDFunc, api.SystemGetProcessNameFunc, api.ShutdownFunc = nil, nil, nil
		return gonvml.SUCCESS
	}
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() {
			if _, err := m.Usage(testUUID); err != nil && !errors.Is(err, ErrClosed) {
				t.Error(err)
			}
			if err := m.Close(); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	if _, err := m.Usage(testUUID); !errors.Is(err, ErrClosed) || len(api.ShutdownCalls()) != 1 {
		t.Errorf("Usage: %v, after %d shutdowns; want ErrClosed after 1", err, len(api.ShutdownCalls()))
	}
}

func TestUsageOnGPU(t *testing.T) {
	if os.Getenv("GPUMEM_TEST_GPU") != "1" {
		t.Skip("set GPUMEM_TEST_GPU=1 to run on a GPU")
	}
	m, err := Open()
	check(t, err)
	d, err := cuda.Load()
	check(t, err)
	uuid, err := d.DeviceGetUUID(0)
	check(t, err)
	before, err := m.Usage(uuid)
	check(t, err)

	const size = 1 << 30
	primary, err := d.DevicePrimaryCtxRetain(0)
	check(t, err)
	thread, err := cuda.Enter(d, primary)
	check(t, err)
	p, err := d.MemAlloc(size)
	check(t, err)
	after, err := m.Usage(uuid)
	t.Logf("we are PID %d\nbefore: %+v\nafter:  %+v", os.Getpid(), before, after)
	check(t, errors.Join(err, d.MemFree(p), thread.Leave(), d.DevicePrimaryCtxRelease(0), m.Close()))
	if after.Used-before.Used < size || after.Total < after.Used {
		t.Errorf("use went from %d to %d of %d bytes, want a rise of at least %d", before.Used, after.Used, after.Total, size)
	}

	m, err = Open()
	check(t, err)
	_, err = m.Usage(uuid)
	check(t, errors.Join(err, m.Close()))
}
