package nvml

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"testing"
	"unsafe"

	"github.com/gpumem/gpumem/cuda"
)

var testUUID = cuda.UUID{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 0xff}

// machine says how a mocked NVML with one GPU answers.
type machine struct {
	prefix                       string
	find, memory, processes, mps result
}

func (c machine) open(t *testing.T) (*Monitor, *library) {
	t.Helper()
	list := func(ret result, infos ...processInfo) lister {
		return func(_ uintptr, count *uint32, into *processInfo) result {
			*count = uint32(copy(unsafe.Slice(into, *count), infos))
			return ret
		}
	}
	l := &library{
		start: func() result { return success }, shutdown: func() result { return success },
		find: func(id string, _ *uintptr) result {
			if id != c.prefix+"-00010203-0405-0607-0809-0a0b0c0d0eff" {
				return notFound
			}
			return c.find
		},
		memory: func(_ uintptr, into *memoryInfo) result {
			into.total, into.used = 100, 60
			return c.memory
		},
		computing:  list(c.processes, processInfo{pid: 1, bytes: math.MaxUint64}, processInfo{pid: 2, bytes: 10}),
		drawing:    list(c.processes, processInfo{pid: 2, bytes: 10}, processInfo{pid: 3, bytes: 40}),
		mpsClients: list(cmp.Or(c.mps, c.processes), processInfo{pid: 4, bytes: 50}),
		name: func(pid uint32, into *byte, room uint32) result {
			if copy(unsafe.Slice(into, room), "server\x00junk"); pid != 2 {
				return notFound
			}
			return success
		},
	}
	m, err := start(l, nil)
	check(t, err)
	return m, l
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestUsage(t *testing.T) {
	const unknown, refused, lost = cuda.UnknownBytes, noPermission, gpuLost
	all := []cuda.Process{{PID: 4, Bytes: 50}, {PID: 3, Bytes: 40}, {PID: 2, Name: "server", Bytes: 10}, {PID: 1, Bytes: unknown}}
	for _, c := range []struct {
		machine
		want    cuda.Usage
		wantErr string
	}{
		{machine{prefix: "GPU"}, cuda.Usage{Total: 100, Used: 60, Processes: all}, ""},
		{machine{prefix: "MIG"}, cuda.Usage{Total: 100, Used: 60, Processes: all}, ""},
		{machine{prefix: "GPU", memory: refused}, cuda.Usage{Total: unknown, Used: unknown, Processes: all}, ""},
		{machine{prefix: "GPU", processes: notSupported}, cuda.Usage{Total: 100, Used: 60, ProcessesUnknown: true}, ""},
		{machine{prefix: "GPU", find: refused}, cuda.Usage{Total: unknown, Used: unknown, ProcessesUnknown: true}, ""},
		{machine{prefix: "GPU", mps: notSupported}, cuda.Usage{Total: 100, Used: 60, Processes: all[1:]}, ""},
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

func TestTypesAgreeWithTheHeader(t *testing.T) {
	headers := os.Getenv("GPUMEM_CUDA_INCLUDE")
	if headers == "" {
		t.Skip("set GPUMEM_CUDA_INCLUDE to the folder of nvml.h")
	}
	path := filepath.Join(t.TempDir(), "fake.so")
	if output, err := exec.CommandContext(t.Context(), "cc", "-shared", "-fPIC", "-I", headers, "-o", path, "testdata/fake.c").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	m, err := start(load(path))
	check(t, err)
	got, err := m.Usage(testUUID)
	check(t, errors.Join(err, m.Close()))
	want := cuda.Usage{Total: 80 << 30, Used: 60 << 30}
	for pid := 101; pid > 0; pid-- {
		want.Processes = append(want.Processes, cuda.Process{PID: pid, Name: fmt.Sprint("worker ", pid), Bytes: int64(pid) << 30})
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v", got)
	}
}

func TestNoCallAfterAFailedInit(t *testing.T) {
	_, absent := load(filepath.Join(t.TempDir(), "absent.so"))
	for _, loading := range []error{nil, absent} {
		if m, err := start(&library{start: func() result { return driverNotLoaded }}, loading); m != nil || !errors.Is(err, ErrUnavailable) {
			t.Errorf("got %v, %v; want ErrUnavailable", m, err)
		}
	}
}

func TestNoCallAfterClose(t *testing.T) {
	m, l := machine{prefix: "GPU"}.open(t)
	var shutdowns int
	l.shutdown = func() result {
		*l = library{} // any later call panics
		shutdowns++
		return success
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
	if _, err := m.Usage(testUUID); !errors.Is(err, ErrClosed) || shutdowns != 1 {
		t.Errorf("Usage: %v, after %d shutdowns; want ErrClosed after 1", err, shutdowns)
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
