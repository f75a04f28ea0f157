package main

import (
	"errors"
	"fmt"
	"math"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

// plainScratch is cuMemAlloc and cuMemFree.
type plainScratch struct{ driver cuda.Driver }

func (m plainScratch) alloc(_ alloc.Stream, _ cuda.Stream, size int64) (cuda.DevicePtr, error) {
	return m.driver.MemAlloc(size)
}

func (m plainScratch) free(_ alloc.Stream, _ cuda.Stream, p cuda.DevicePtr) error {
	return m.driver.MemFree(p)
}

// asyncScratch is cuMemAllocAsync and cuMemFreeAsync.
type asyncScratch struct{ allocAsync, freeAsync uintptr }

func driverError(result, _, _ uintptr) error {
	if r := cuda.Result(result); r != 0 {
		return r
	}
	return nil
}

// openAsync also tells the driver's pool to keep its memory, which by default it
// gives back at every synchronize.
func openAsync(b *testing.B) asyncScratch {
	library, err := purego.Dlopen("libcuda.so.1", purego.RTLD_NOW)
	if err != nil {
		b.Fatal(err)
	}
	symbol := func(name string) uintptr {
		address, err := purego.Dlsym(library, name)
		if err != nil {
			b.Fatal(err)
		}
		return address
	}
	const releaseThreshold = 4 // CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
	var pool uintptr
	keep := uint64(math.MaxUint64)
	err = driverError(purego.SyscallN(symbol("cuDeviceGetDefaultMemPool"), uintptr(unsafe.Pointer(&pool)), 0))
	if err == nil {
		err = driverError(purego.SyscallN(symbol("cuMemPoolSetAttribute"), pool, releaseThreshold, uintptr(unsafe.Pointer(&keep))))
	}
	if err != nil {
		b.Fatal(err)
	}
	return asyncScratch{symbol("cuMemAllocAsync"), symbol("cuMemFreeAsync")}
}

func (m asyncScratch) alloc(_ alloc.Stream, raw cuda.Stream, size int64) (p cuda.DevicePtr, err error) {
	err = driverError(purego.SyscallN(m.allocAsync, uintptr(unsafe.Pointer(&p)), uintptr(size), uintptr(raw)))
	return p, err
}

func (m asyncScratch) free(_ alloc.Stream, raw cuda.Stream, p cuda.DevicePtr) error {
	return driverError(purego.SyscallN(m.freeAsync, uintptr(p), uintptr(raw)))
}

// script is the sizes of one session's requests: two prompts, each followed by single tokens.
var script = []int{16, 1, 1, 1, 1, 1, 1, 1, 7, 1, 1, 1, 1, 1, 1, 3}

// BenchmarkRequests measures the default server over HTTP. Only the source of the
// activations and the use of graphs vary: in every case the weights and the KV cache
// come from gpumem, which spares the peers those calls.
func BenchmarkRequests(b *testing.B) {
	device := testdevice.GPU(b)
	device.Enter()
	async := openAsync(b)
	for _, variant := range []struct {
		name    string
		scratch scratch
		eager   bool
	}{
		{"gpumem+graphs", cachedScratch{}, false},
		{"gpumem", cachedScratch{}, true},
		{"cuMemAlloc", plainScratch{device.Driver}, true},
		{"cuMemAllocAsync", async, true},
		{"cuMemAllocAsync+graphs", async, false},
	} {
		b.Run(variant.name, func(b *testing.B) {
			c := defaultConfig()
			c.models, c.scratch, c.eager = 1, variant.scratch, variant.eager
			f := start(b, alloc.Config{Driver: device.Driver}, c)
			f.must(f.allocator.SetStacks(alloc.NoStacks))
			checked := f.session("checked")
			for _, size := range script {
				f.must(checked.say(randomText(1, size)))
			}
			f.must(f.load(2*c.lanes, 2*c.lanes*len(script))) // warms every lane
			for _, clients := range []int{1, 2 * c.lanes} {
				b.Run(fmt.Sprint("clients=", clients), func(b *testing.B) {
					if err := f.load(clients, b.N); err != nil {
						b.Fatal(err)
					}
					b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "requests/s")
				})
			}
		})
	}
}

// load sends so many requests in all. Deleting sessions takes time but is not counted.
func (f *fixture) load(clients, requests int) error {
	var sent atomic.Int64
	var group sync.WaitGroup
	text := randomText(1, maxBatch)
	errs := make([]error, clients)
	for i := range errs {
		group.Go(func() {
			path := fmt.Sprint("/sessions/", i)
			for turn := 0; errs[i] == nil && sent.Add(1) <= int64(requests); turn = (turn + 1) % len(script) {
				if turn == 0 {
					_, errs[i] = f.call(http.MethodDelete, path, nil)
				}
				_, err := f.call(http.MethodPost, path, text[:script[turn]])
				errs[i] = errors.Join(errs[i], err)
			}
		})
	}
	group.Wait()
	return errors.Join(errs...)
}
