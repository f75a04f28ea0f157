package alloc_test

import (
	"errors"
	"testing"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

const (
	KiB = testalloc.KiB
	MiB = testalloc.MiB
	GiB = testalloc.GiB

	// patience bounds a wait that only a bug makes long.
	patience = 5 * time.Second
)

var wantError = testalloc.WantError

type fixture struct {
	*testalloc.Fixture
	tb  testing.TB
	sim *sim.Driver // nil on a GPU
}

func open(tb testing.TB, d *testdevice.Device, config alloc.Config) fixture {
	tb.Helper()
	return fixture{testalloc.Open(tb, d, config), tb, d.Sim}
}

func openSim(tb testing.TB, device sim.Config, config alloc.Config) fixture {
	tb.Helper()
	return open(tb, testdevice.Sim(tb, device), config)
}

// each runs test on the simulated device and on the GPU.
func each(t *testing.T, config alloc.Config, test func(*testing.T, fixture)) {
	t.Helper()
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) { test(t, open(t, d, config)) })
}

// eachCap is each with a limit, and then on a simulated device of just that size.
func eachCap(t *testing.T, size int64, config alloc.Config, test func(*testing.T, fixture)) {
	t.Helper()
	t.Run("small-device", func(t *testing.T) { test(t, openSim(t, sim.Config{Memory: size}, config)) })
	config.Limit = size
	each(t, config, test)
}

func equal[T comparable](tb testing.TB, what string, got, want T) {
	tb.Helper()
	if got != want {
		tb.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func atMost[T int | int64](tb testing.TB, what string, got, most T) {
	tb.Helper()
	if got > most {
		tb.Errorf("%s: got %d, want at most %d", what, got, most)
	}
}

// errOf returns a call's error alone.
func errOf[T any](_ T, err error) error { return err }

// eventually waits for what another goroutine does.
func eventually(tb testing.TB, what string, done func() bool) {
	tb.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			tb.Fatalf("gave up waiting until %s", what)
		}
	}
}

// noHostWait fails the test if its calls block until resume has to be called for them.
func noHostWait(tb testing.TB, resume, calls func()) {
	tb.Helper()
	watchdog := time.AfterFunc(patience, resume)
	defer func() {
		if !watchdog.Stop() {
			tb.Error("the host waited for a held stream")
		}
	}()
	calls()
}

func overlap(p cuda.DevicePtr, n int64, q cuda.DevicePtr, m int64) bool {
	return p < q.Add(m) && q < p.Add(n)
}

func (f fixture) pool(name string, options ...alloc.PoolOption) *alloc.Pool {
	f.tb.Helper()
	p, err := f.NewPool(name, options...)
	f.Must(err)
	return p
}

func (f fixture) allocIn(p *alloc.Pool, s alloc.Stream, size int64) alloc.Buffer {
	f.tb.Helper()
	b, err := p.Alloc(s, size)
	f.Must(err)
	return b
}

func (f fixture) allocMany(s alloc.Stream, n int, size int64) []alloc.Buffer {
	f.tb.Helper()
	buffers := make([]alloc.Buffer, n)
	for i := range buffers {
		buffers[i] = f.Alloc(s, size)
	}
	return buffers
}

// churn allocates, writes and frees a buffer.
func (f fixture) churn(s alloc.Stream, size int64) {
	f.tb.Helper()
	b := f.Alloc(s, size)
	f.Fill(s, b, 0xdead)
	f.Free(b)
}

// scatter leaves n holes of a size, each with a live buffer after it, and returns those.
func (f fixture) scatter(s alloc.Stream, n int, size int64) (kept []alloc.Buffer) {
	f.tb.Helper()
	for i, b := range f.allocMany(s, 2*n, size) {
		if f.Fill(s, b, uint32(i/2)); i%2 == 0 {
			f.Free(b)
		} else {
			kept = append(kept, b)
		}
	}
	return kept
}

// checkAndFree checks that each buffer has the pattern of its index.
func (f fixture) checkAndFree(s alloc.Stream, buffers ...alloc.Buffer) {
	f.tb.Helper()
	for i, b := range buffers {
		f.Check(s, b, uint32(i))
	}
	f.Free(buffers...)
}

func (f fixture) trim(keep int64) int64 {
	f.tb.Helper()
	released, err := f.Trim(keep)
	f.Must(err)
	return released
}

func (f fixture) pin(size int64) alloc.Pinned {
	f.tb.Helper()
	p, err := f.AllocPinned(size)
	f.Must(err)
	return p
}

func (f fixture) record(s alloc.Stream) alloc.Event {
	f.tb.Helper()
	e, err := s.Record()
	f.Must(err)
	return e
}

func (f fixture) done(e alloc.Event) bool {
	f.tb.Helper()
	done, err := e.Done()
	f.Must(err)
	return done
}

// read waits for s and returns the bytes at an address.
func (f fixture) read(s alloc.Stream, p cuda.DevicePtr, size int64) (data []byte) {
	f.tb.Helper()
	f.Must(s.Do(func(raw cuda.Stream) (err error) {
		data, err = f.Device.Read(raw, p, size)
		return err
	}))
	return data
}

// inContext makes driver calls as other code in the allocator's context would.
func (f fixture) inContext(calls func(cuda.Driver) error) {
	f.tb.Helper()
	f.Must(f.Do(func() error { return calls(f.Driver()) }))
}

// foreignStream makes a stream that the allocator does not own.
func (f fixture) foreignStream() (raw cuda.Stream, destroy func()) {
	f.tb.Helper()
	f.inContext(func(d cuda.Driver) (err error) {
		raw, err = d.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
		return err
	})
	return raw, func() { f.inContext(func(d cuda.Driver) error { return d.StreamDestroy(raw) }) }
}

func (f fixture) adopt(raw cuda.Stream, options ...alloc.StreamOption) alloc.Stream {
	f.tb.Helper()
	s, err := f.Adopt(raw, options...)
	f.Must(err)
	return s
}

func (f fixture) graphPool() *capture.Pool {
	f.tb.Helper()
	p, err := capture.NewPool(f.Allocator, "graphs")
	f.Must(err)
	return p
}

func (f fixture) capture(s alloc.Stream, pool *capture.Pool, body func()) *capture.Graph {
	f.tb.Helper()
	g, err := capture.Run(f.tb.Context(), s, pool, func(*capture.Scope) error { body(); return nil })
	f.Must(err)
	return g
}

func (f fixture) wantOutOfMemory(b alloc.Buffer, err error) {
	f.tb.Helper()
	_ = f.outOfMemory(b, err)
}

// outOfMemory returns the details of a failure that the test expects.
func (f fixture) outOfMemory(_ alloc.Buffer, err error) *alloc.OutOfMemoryError {
	f.tb.Helper()
	details, ok := errors.AsType[*alloc.OutOfMemoryError](err)
	if !ok || !errors.Is(err, alloc.ErrOutOfMemory) {
		f.tb.Fatalf("got error %v, want to run out of memory", err)
	}
	return details
}
