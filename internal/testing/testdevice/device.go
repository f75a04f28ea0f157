// Package testdevice runs one test on both the simulated device and a GPU.
package testdevice

import (
	"os"
	"sync"
	"testing"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

const gpuVariable = "GPUMEM_TEST_GPU"

// Device is a driver, and kernels that behave alike on either kind. On the
// simulator they hold no resource, are not counted as driver calls and are not
// failed on purpose, so a test sees only what the code under test does. On a
// GPU they run in the primary context of device 0.
type Device struct {
	Driver cuda.Driver
	// Sim is the same driver, or nil on a GPU.
	Sim *sim.Driver

	tb    testing.TB
	gpu   *gpu
	wrong *atomic.Uint64
}

// Each runs test as the subtest "sim" and, if GPUMEM_TEST_GPU=1, as "gpu".
func Each(t *testing.T, test func(t *testing.T, d *Device)) {
	t.Helper()
	t.Run("sim", func(t *testing.T) { test(t, Sim(t, sim.Config{})) })
	if wantGPU() {
		t.Run("gpu", func(t *testing.T) { test(t, GPU(t)) })
	}
}

func wantGPU() bool { return os.Getenv(gpuVariable) == "1" }

// Sim returns a fresh simulator. After the test's own cleanups, it fails the
// test on any race, bad access or leak.
func Sim(tb testing.TB, config sim.Config) *Device {
	s := sim.New(config)
	d := &Device{Driver: s, Sim: s, tb: tb, wrong: new(atomic.Uint64)}
	d.registerTwins()
	tb.Cleanup(func() {
		s.Finish()
		if err := s.Err(); err != nil {
			tb.Error(err)
		}
		if err := s.Leaks(); err != nil {
			tb.Error(err)
		}
		d.reportWrongWords()
	})
	return d
}

// GPU returns the real device. It skips the test unless GPUMEM_TEST_GPU=1, and
// then fails it if there is no GPU.
func GPU(tb testing.TB) *Device {
	tb.Helper()
	if !wantGPU() {
		tb.Skipf("set %s=1 to run on a GPU", gpuVariable)
	}
	g, err := openGPU()
	if err != nil {
		tb.Fatalf("opening the GPU: %v", err)
	}
	d := &Device{Driver: g.driver, tb: tb, gpu: g, wrong: g.newWord()}
	tb.Cleanup(d.reportWrongWords)
	return d
}

// WrongWords returns how many wrong words Check has found since the last call.
// Wait for the checks first. Any that are left uncollected fail the test.
func (d *Device) WrongWords() int64 { return int64(d.wrong.Swap(0)) }

func (d *Device) reportWrongWords() {
	if n := d.WrongWords(); n != 0 {
		d.tb.Errorf("Check found %d wrong words", n)
	}
}

// Enter makes device 0's primary context current, as [cuda.Enter] does, until
// the test ends. Call it on the test's own goroutine.
func (d *Device) Enter() cuda.Context {
	d.tb.Helper()
	ctx, err := d.Driver.DevicePrimaryCtxRetain(0)
	if err != nil {
		d.tb.Fatalf("retaining the context: %v", err)
	}
	d.tb.Cleanup(func() { d.note("releasing the context", d.Driver.DevicePrimaryCtxRelease(0)) })
	thread, err := cuda.Enter(d.Driver, ctx)
	if err != nil {
		d.tb.Fatalf("entering the context: %v", err)
	}
	d.tb.Cleanup(func() { d.note("leaving the context", thread.Leave()) })
	return ctx
}

func (d *Device) note(doing string, err error) {
	if err != nil {
		d.tb.Errorf("%s: %v", doing, err)
	}
}

// Hold keeps later work on raw, which must not be capturing, from running until
// resume is called or the test ends. A created stream needs no current context.
// On a GPU a hold gives way after ten seconds, and that fails the test.
func (d *Device) Hold(raw cuda.Stream) (resume func()) {
	if d.Sim != nil {
		resume = d.Sim.Hold(raw)
	} else {
		flag := d.gpu.newWord()
		d.note("holding a stream", d.gpu.hold(raw, flag))
		resume = sync.OnceFunc(func() {
			if flag.Swap(1) != 0 {
				d.tb.Errorf("stream %#x was not resumed within %v: something waited for it", raw, holdTimeout)
			}
		})
	}
	d.tb.Cleanup(resume)
	return resume
}

// Read waits for raw and returns size bytes at p. It needs a current context,
// cannot be captured, and makes ordinary driver calls.
func (d *Device) Read(raw cuda.Stream, p cuda.DevicePtr, size int64) ([]byte, error) {
	data := make([]byte, size)
	if err := d.Driver.MemcpyDtoHAsync(data, p, raw); err != nil {
		return nil, err
	}
	return data, d.Driver.StreamSynchronize(raw)
}
