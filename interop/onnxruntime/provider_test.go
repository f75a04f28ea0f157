//go:build linux && cgo

package onnxruntime

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"time"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

// These tests call a table's C functions as the CUDA provider does, with no ONNX Runtime.

const MiB = testalloc.MiB

// provider stands in for the CUDA provider.
type provider struct {
	*testalloc.Fixture
	tb     testing.TB
	device *Device
	table  *table
}

// failure has what the table last threw. Here that returns, and the result is NULL.
var failure string

var throw = sync.OnceValue(func() uintptr {
	return purego.NewCallback(func(message *byte) {
		for failure = ""; *message != 0; message = (*byte)(unsafe.Add(unsafe.Pointer(message), 1)) {
			failure += string(rune(*message))
		}
	})
})

func openProvider(tb testing.TB, d *testdevice.Device, config alloc.Config) provider {
	f := testalloc.Open(tb, d, config)
	device, err := newDevice(tb.Context(), f.Allocator, nil)
	f.Must(err)
	t := newTable(device)
	// Our OrtSyncStream is the negative of the stream's handle, so C's labs gives the handle.
	labs, err := purego.Dlsym(purego.RTLD_DEFAULT, "labs")
	f.Must(err)
	*(*uintptr)(unsafe.Pointer(&t.handle_of)), *(*uintptr)(unsafe.Pointer(&t.throw_error)) = labs, throw()
	tb.Cleanup(func() {
		memories.Delete(t)
		f.Must(device.release())
	})
	return provider{f, tb, device, t}
}

func (p provider) call(function *[0]byte, first, second uintptr) cuda.DevicePtr {
	result, _, _ := purego.SyscallN(uintptr(unsafe.Pointer(function)), uintptr(unsafe.Pointer(p.table)), first, second)
	return cuda.DevicePtr(result)
}

func (p provider) alloc(size int64) cuda.DevicePtr { return p.call(p.table.alloc, uintptr(size), 0) }
func (p provider) reserve(size int64) cuda.DevicePtr {
	return p.call(p.table.reserve, uintptr(size), 0)
}
func (p provider) free(address cuda.DevicePtr) { p.call(p.table.free, uintptr(address), 0) }
func (p provider) allocOn(raw cuda.Stream, size int64) cuda.DevicePtr {
	return p.call(p.table.alloc_on_stream, uintptr(size), -uintptr(raw))
}

func (p provider) session() (alloc.Stream, cuda.Stream) {
	s := p.Lease()
	raw, err := p.device.addStream(s)
	p.Must(err)
	return s, raw
}

// load writes a pattern as the provider copies a weight: on the default stream, which the
// sessions' streams are not ordered with, and then waits.
func (p provider) load(address cuda.DevicePtr, size int64, seed uint32) {
	p.Must(p.Do(func() error {
		p.Must(p.Device.Fill(cuda.StreamLegacy, address, size, seed))
		return p.Driver().StreamSynchronize(cuda.StreamLegacy)
	}))
}

// run queues a chain of nodes from a weight with pattern 0, and frees each tensor as soon
// as its last kernel is queued.
func (p provider) run(raw cuda.Stream, weight cuda.DevicePtr, size int64, random *rand.Rand) {
	const nodes = 12
	p.Must(p.Do(func() error {
		input := weight
		for node := range nodes {
			var output cuda.DevicePtr
			switch random.IntN(4) {
			case 0:
				output = p.alloc(size)
			case 1:
				output = p.reserve(size)
			default:
				output = p.allocOn(raw, size)
			}
			if output == 0 {
				return fmt.Errorf("node %d: %s", node, failure)
			}
			p.Must(p.Device.Add(raw, output, input, size, 1))
			if input != weight {
				p.free(input)
			}
			input = output
		}
		defer p.free(input)
		return p.Device.Check(raw, input, size, nodes)
	}))
}

func TestProviderSessionsShareMemoryWithGo(t *testing.T) {
	test := func(t *testing.T, d *testdevice.Device) {
		const largest = 6 * MiB
		p, random := openProvider(t, d, alloc.Config{Limit: 64 * MiB}), rand.New(rand.NewPCG(1, 2))
		own, weight := p.Lease(), p.reserve(largest)
		p.load(weight, largest, 0)
		for range 10 {
			first, firstRaw := p.session()
			second, secondRaw := p.session()
			for _, raw := range []cuda.Stream{firstRaw, secondRaw, firstRaw, secondRaw} {
				p.run(raw, weight, 4+4*random.Int64N(largest/4), random)
				b := p.Alloc(own, 4+4*random.Int64N(largest))
				p.Fill(own, b, 99)
				p.Check(own, b, 99)
				p.Free(b)
			}
			p.Must(first.Release())
			p.Must(second.Release())
		}
		p.free(weight)
		if stats := p.device.Stats(); stats.Allocs != 1+10*4*12 || stats.Live != 0 {
			t.Errorf("the pool has %+v", stats)
		}
	}
	testdevice.Each(t, test)
	t.Run("lazy", func(t *testing.T) { test(t, testdevice.Sim(t, sim.Config{Lazy: true})) })
}

func TestProviderFreeDoesNotLetRunningWorkBeOverwritten(t *testing.T) {
	const size = 4 * MiB
	for _, kind := range []string{"Alloc", "Reserve", "AllocOnStream", "AllocOnStream with no stream"} {
		t.Run(kind, func(t *testing.T) {
			testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
				p := openProvider(t, d, alloc.Config{})
				s, raw := p.session()
				_, otherRaw := p.session()
				busy := map[string]func(int64) cuda.DevicePtr{
					"Alloc": p.alloc, "Reserve": p.reserve,
					"AllocOnStream":                func(size int64) cuda.DevicePtr { return p.allocOn(raw, size) },
					"AllocOnStream with no stream": func(size int64) cuda.DevicePtr { return p.allocOn(0, size) },
				}[kind](size)
				resume := p.Hold(s)
				p.Must(p.Do(func() error { return d.Fill(raw, busy, size, 1) }))
				p.free(busy)
				for _, next := range []cuda.DevicePtr{p.alloc(size), p.reserve(size), p.allocOn(otherRaw, size)} {
					if next == 0 || next < busy+size && busy < next+size {
						t.Errorf("got %#x while a kernel has yet to write %#x", next, busy)
					}
					p.free(next)
				}
				resume()
			})
		})
	}
}

// Under a limit the only memory is that of a running kernel, and the provider will write
// to it from a stream that we cannot order.
func TestProviderAllocWaitsForTheMemorysEarlierWork(t *testing.T) {
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		const size = 32 * MiB
		p := openProvider(t, d, alloc.Config{Limit: size})
		s, raw := p.session()
		old := p.allocOn(raw, size)
		time.AfterFunc(50*time.Millisecond, p.Hold(s))
		p.Must(p.Do(func() error { return d.Fill(raw, old, size, 1) }))
		p.free(old)

		weight := p.alloc(size)
		p.load(weight, size, 2)
		p.Must(p.Do(func() error { return d.Check(raw, weight, size, 2) }))
		p.free(weight)
	})
}

func TestProviderRefusals(t *testing.T) {
	p := openProvider(t, testdevice.Sim(t, sim.Config{}), alloc.Config{Limit: 8 * MiB})
	_, raw := p.session()
	released, releasedRaw := p.session()
	stranger := p.Raw(p.Lease())
	p.Must(released.Release())
	want := func(got cuda.DevicePtr, message string) {
		t.Helper()
		if got != 0 || !strings.Contains(failure, message) || message == "" && failure != "" {
			t.Errorf("got %#x and the error %q, want NULL and %q", got, failure, message)
		}
		failure = ""
	}
	want(p.allocOn(stranger, 1), "Device.AppendCUDA")
	want(p.allocOn(releasedRaw, 1), "released")
	want(p.allocOn(raw, 9*MiB), "out of memory")
	want(p.alloc(-1), "1 TiB")
	want(p.alloc(0), "")
	p.free(0)
	memories.Delete(p.table)
	want(p.alloc(1), "closed")
}

func TestProviderSettings(t *testing.T) {
	got, err := providerSettings(map[string]string{"use_tf32": "0", "enable_cuda_graph": "0"}, 2, 1<<40)
	want := map[string]string{
		"use_tf32": "0", "enable_cuda_graph": "0", "device_id": "2", "has_user_compute_stream": "1", "user_compute_stream": "1099511627776",
	}
	if err != nil || !maps.Equal(got, want) {
		t.Errorf("got %v and %v, want %v", got, err, want)
	}
	for _, key := range []string{"enable_cuda_graph", "user_compute_stream", "gpu_mem_limit"} {
		testalloc.WantError(t, key, errOf(providerSettings(map[string]string{key: "1"}, 0, 1)), alloc.ErrUnsupported)
	}
}

// The times include two calls from Go into C, which ONNX Runtime does not make.
// "Nothing" shows those alone.
func BenchmarkProvider(b *testing.B) {
	for name, open := range map[string]func(testing.TB) *testdevice.Device{
		"sim": func(tb testing.TB) *testdevice.Device { return testdevice.Sim(tb, sim.Config{}) }, "gpu": testdevice.GPU,
	} {
		b.Run(name, func(b *testing.B) {
			p := openProvider(b, open(b), alloc.Config{})
			_, raw := p.session()
			time := func(name string, pair func()) {
				b.Run(name, func(b *testing.B) {
					for b.Loop() {
						pair()
					}
				})
			}
			time("Nothing", func() { p.free(0); p.free(0) })
			for _, size := range []int64{4 << 10, 256 * MiB} {
				time(fmt.Sprint("AllocOnStream/", size), func() { p.free(p.allocOn(raw, size)) })
				time(fmt.Sprint("Alloc/", size), func() { p.free(p.alloc(size)) })
			}
		})
	}
}
