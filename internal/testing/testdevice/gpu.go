package testdevice

import (
	_ "embed"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"
	"unsafe"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

//go:embed kernels.ptx
var ptx []byte

const (
	holdTimeout  = 10 * time.Second
	blockThreads = 256
	maxBlocks    = 4096
	// pinnedWords bounds the tests plus holds of one process.
	pinnedWords = 1 << 21
)

// gpu is what all the tests of a process share. It is never released, since
// freeing pinned memory waits for every stream.
type gpu struct {
	driver     cuda.Driver
	context    cuda.Context
	functions  map[string]cuda.Function
	words      []atomic.Uint64 // pinned
	usedWords  atomic.Int64
	nextLaunch sync.Map // sim.LaunchAttributes, by stream
}

var openGPU = sync.OnceValues(func() (*gpu, error) {
	// Streams share eight hardware queues by default, and a held stream stalls
	// the others in its queue.
	if err := os.Setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32"); err != nil {
		return nil, err
	}
	driver, err := cuda.Load()
	if err != nil {
		return nil, err
	}
	g := &gpu{driver: driver, functions: map[string]cuda.Function{}}
	if g.context, err = driver.DevicePrimaryCtxRetain(0); err != nil {
		return nil, fmt.Errorf("retaining the context: %w", err)
	}
	return g, g.inContext(g.load)
})

func (g *gpu) inContext(body func() error) error {
	thread, err := cuda.Enter(g.driver, g.context)
	if err != nil {
		return err
	}
	return errors.Join(body(), thread.Leave())
}

// load runs every kernel once, and the driver's own for fills and copies:
// loading one lazily can wait for a held stream.
func (g *gpu) load() error {
	pinned, err := g.driver.MemHostAlloc(pinnedWords * 8)
	if err != nil {
		return fmt.Errorf("pinning the flags: %w", err)
	}
	g.words = unsafe.Slice((*atomic.Uint64)(pinned), pinnedWords)
	module, err := g.driver.ModuleLoadData(ptx)
	if err != nil {
		return fmt.Errorf("loading kernels.ptx: %w", err)
	}
	const s, half = cuda.StreamLegacy, 1 << 20
	word := address(g.newWord())
	for name, args := range map[string][]uint64{
		fillKernel:        {word, 0, 0},
		checkKernel:       {word, 0, word, 0},
		addKernel:         {word, word, 0, 0},
		addIndirectKernel: {word, word, 0, 0},
		copyKernel:        {word, word, 0},
		spinKernel:        {word, 0},
	} {
		if g.functions[name], err = g.driver.ModuleGetFunction(module, name); err == nil {
			err = g.launch(s, name, 1, args...)
		}
		if err != nil {
			return fmt.Errorf("kernel %s: %w", name, err)
		}
	}
	p, err := g.driver.MemAlloc(2 * half)
	if err != nil {
		return fmt.Errorf("allocating scratch memory: %w", err)
	}
	return errors.Join(
		g.driver.MemsetD8Async(p, 0, half, s),
		g.driver.MemsetD16Async(p, 1, half/2, s),
		g.driver.MemsetD32Async(p, 1, half/4, s),
		g.driver.MemcpyAsync(p.Add(half), p, half, s),
		g.driver.StreamSynchronize(s),
		g.driver.MemFree(p),
	)
}

// newWord returns a zeroed word that both the host and kernels can use.
func (g *gpu) newWord() *atomic.Uint64 {
	word := &g.words[g.usedWords.Inc()-1]
	word.Store(0)
	return word
}

func address(word *atomic.Uint64) uint64 { return uint64(uintptr(unsafe.Pointer(word))) }

func (g *gpu) launch(raw cuda.Stream, kernel string, items int64, args ...uint64) error {
	shape := cuda.LaunchShape{
		Grid:  [3]uint32{uint32(min(items/blockThreads+1, maxBlocks))},
		Block: [3]uint32{uint32(min(max(items, 1), blockThreads))},
	}
	if attributes, ok := g.nextLaunch.LoadAndDelete(raw); ok {
		return launchWith(attributes.(sim.LaunchAttributes), g.functions[kernel], shape, raw, args)
	}
	return g.driver.LaunchKernel(g.functions[kernel], shape, raw, args...)
}

func (g *gpu) hold(raw cuda.Stream, flag *atomic.Uint64) error {
	return g.inContext(func() error { return g.launch(raw, spinKernel, 1, address(flag), uint64(holdTimeout)) })
}
