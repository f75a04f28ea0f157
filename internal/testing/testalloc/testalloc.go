// Package testalloc holds the helpers of tests that use package alloc. They stop
// the test at an error, so call them on the test's own goroutine.
package testalloc

import (
	"context"
	"errors"
	"log/slog"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/pinned"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

// Sizes in bytes.
const (
	KiB = 1 << 10
	MiB = 1 << 20
	GiB = 1 << 30
)

// Fixture is an allocator on a test device.
type Fixture struct {
	*alloc.Allocator
	Device *testdevice.Device
	tb     testing.TB
}

// Open opens an allocator on d. Unless the test closes it, its books are checked
// and it is closed at cleanup, where a buffer that was never freed is a failure.
func Open(tb testing.TB, d *testdevice.Device, config alloc.Config) *Fixture {
	tb.Helper()
	if config.Driver == nil {
		config.Driver = d.Driver
	}
	if config.Logger == nil {
		config.Logger = slog.New(slog.NewTextHandler(tb.Output(), nil))
	}
	a, err := alloc.Open(config)
	if err != nil {
		tb.Fatalf("opening the allocator: %v", err)
	}
	f := &Fixture{a, d, tb}
	tb.Cleanup(func() {
		books := (*core.Allocator)(a).Check()
		closing := a.Close()
		if err := errors.Join(books, closing); err != nil && !errors.Is(closing, alloc.ErrClosed) {
			tb.Errorf("checking and closing the allocator: %v", err)
		}
	})
	return f
}

// Must stops the test if err is not nil.
func (f *Fixture) Must(err error) {
	if err != nil {
		f.tb.Helper()
		f.tb.Fatal(err)
	}
}

// CheckBooks runs the allocator's own consistency check.
func (f *Fixture) CheckBooks() {
	f.tb.Helper()
	f.Must((*core.Allocator)(f.Allocator).Check())
}

// Lease leases a stream, which need not be released.
func (f *Fixture) Lease(options ...alloc.StreamOption) alloc.Stream {
	f.tb.Helper()
	s, err := f.Stream(context.Background(), options...)
	f.Must(err)
	return s
}

// Alloc allocates on s.
func (f *Fixture) Alloc(s alloc.Stream, size int64) alloc.Buffer {
	f.tb.Helper()
	b, err := s.Alloc(size)
	f.Must(err)
	return b
}

// Free frees buffers.
func (f *Fixture) Free(buffers ...alloc.Buffer) {
	f.tb.Helper()
	for _, b := range buffers {
		f.Must(b.Free())
	}
}

// On returns b's address, and notes its use on s.
func (f *Fixture) On(s alloc.Stream, b alloc.Buffer) cuda.DevicePtr {
	f.tb.Helper()
	p, err := b.On(s)
	f.Must(err)
	return p
}

// Fill queues a kernel that writes a seed's pattern over b.
func (f *Fixture) Fill(s alloc.Stream, b alloc.Buffer, seed uint32) {
	f.tb.Helper()
	p := f.On(s, b)
	f.Must(s.Do(func(raw cuda.Stream) error { return f.Device.Fill(raw, p, b.Size(), seed) }))
}

// Check queues a kernel that compares b with a seed's pattern. Wrong words fail
// the test at its end.
func (f *Fixture) Check(s alloc.Stream, b alloc.Buffer, seed uint32) {
	f.tb.Helper()
	p := f.On(s, b)
	f.Must(s.Do(func(raw cuda.Stream) error { return f.Device.Check(raw, p, b.Size(), seed) }))
}

// Raw returns the driver's handle of s.
func (f *Fixture) Raw(s alloc.Stream) (handle cuda.Stream) {
	f.tb.Helper()
	f.Must(s.Do(func(raw cuda.Stream) error { handle = raw; return nil }))
	return handle
}

// Hold keeps later work on s from running until resume is called or the test ends.
func (f *Fixture) Hold(s alloc.Stream) (resume func()) {
	f.tb.Helper()
	f.Must(s.Do(func(raw cuda.Stream) error { resume = f.Device.Hold(raw); return nil }))
	return resume
}

// Sync waits for the work of streams.
func (f *Fixture) Sync(streams ...alloc.Stream) {
	f.tb.Helper()
	for _, s := range streams {
		f.Must(s.Sync(context.Background()))
	}
}

// WantError fails the test, and goes on, unless err matches want.
func WantError(tb testing.TB, doing string, err, want error) {
	tb.Helper()
	if !errors.Is(err, want) {
		tb.Errorf("%s: got error %v, want %v", doing, err, want)
	}
}

// AsBuffer lets a test treat pinned memory and device memory alike, which users cannot.
func AsBuffer[M alloc.Buffer | alloc.Pinned](m M) alloc.Buffer {
	if host, ok := any(m).(alloc.Pinned); ok {
		return alloc.Buffer(pinned.Buffer(host).Memory())
	}
	return any(m).(alloc.Buffer)
}

// Parts is a Fixture on a simulated device, for the tests of the allocator's own packages.
type Parts struct {
	*Fixture
	Core *core.Allocator
	Heap *heap.Heap
	Sim  *sim.Driver
}

// OpenParts is Open on a new simulated device.
func OpenParts(tb testing.TB, device sim.Config, config alloc.Config) Parts {
	tb.Helper()
	f := Open(tb, testdevice.Sim(tb, device), config)
	parts := (*core.Allocator)(f.Allocator)
	return Parts{f, parts, parts.Heap(), f.Device.Sim}
}

// Churn allocates on s, queues a kernel over the buffer, and frees it.
func (f *Fixture) Churn(s alloc.Stream, size int64) {
	f.tb.Helper()
	b := f.Alloc(s, size)
	f.Fill(s, b, 1)
	f.Free(b)
}

// Equal fails the test, and goes on, unless got is want.
func Equal[T comparable](tb testing.TB, what string, got, want T) {
	tb.Helper()
	if got != want {
		tb.Errorf("%s: got %v, want %v", what, got, want)
	}
}
