package capture_test

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"log/slog"
	"runtime"
	"slices"
	"sync"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/snapshot"
)

const (
	KiB = testalloc.KiB
	MiB = testalloc.MiB
)

var gpuOnly = flag.Bool("gpu-only", false, "skip the simulated device")

// A setting is a device and a way to use it.
type setting struct {
	name  string
	gpu   bool
	sim   sim.Config
	plain bool // graph pools ask for plain segments
	// poison turns every fast path off, and overwrites memory that is freed.
	poison bool
	logger *slog.Logger
	wrap   func(cuda.Driver) cuda.Driver
}

var (
	onSim     = []setting{{name: "sim"}}
	onGPU     = []setting{{name: "gpu", gpu: true}}
	simAndGPU = []setting{onSim[0], onGPU[0]}
	poisoned  = []setting{{name: "poison", sim: sim.Config{Lazy: true}, poison: true}}
	// paged are the settings in which graphs share scratch.
	paged = []setting{onSim[0], {name: "lazy", sim: sim.Config{Lazy: true}}, onGPU[0]}
	// unshared are those in which graphs are as safe, but cost more.
	unshared = []setting{
		{name: "plain", sim: sim.Config{Lazy: true}, plain: true},
		{name: "no-virtual-memory", sim: sim.Config{Lazy: true, NoVirtualMemory: true}},
		{name: "gpu-plain", gpu: true, plain: true},
	}
	anywhere = slices.Concat(paged, unshared, poisoned)
)

// repeats returns n in the two main settings, and a tenth of it in their variants
// and in short runs.
func (s setting) repeats(n int) int {
	if (s.name == "sim" || s.name == "gpu") && !testing.Short() {
		return n
	}
	return n / 10
}

// shares reports whether the graphs of a pool share scratch.
func (s setting) shares() bool { return !s.plain && !s.sim.NoVirtualMemory }

// A rig is an allocator, a stream s and a graph pool. Its methods may be called
// from any goroutine that together started.
type rig struct {
	*testalloc.Fixture
	setting
	tb   testing.TB
	s    alloc.Stream
	pool *capture.Pool

	mu      sync.Mutex
	streams []alloc.Stream
	resumes []func()
	closers []func() error
}

// goroutineTB lets Fatal stop a goroutine other than the test's own.
type goroutineTB struct{ testing.TB }

func (tb goroutineTB) Fatal(args ...any) {
	tb.Helper()
	tb.Error(args...)
	runtime.Goexit()
}

// together runs each of fs on its own goroutine, and waits for them.
func together(fs ...func()) {
	var wg sync.WaitGroup
	for _, f := range fs {
		wg.Go(f)
	}
	wg.Wait()
}

// each runs test in each setting, and then checks that all memory can be given back.
func each(t *testing.T, settings []setting, test func(*rig)) {
	for _, s := range settings {
		t.Run(s.name, func(t *testing.T) { s.run(t, test) })
	}
}

func (s setting) run(tb testing.TB, test func(*rig)) {
	var d *testdevice.Device
	switch {
	case s.gpu:
		d = testdevice.GPU(tb)
	case *gpuOnly:
		tb.Skip("-gpu-only")
	default:
		d = testdevice.Sim(tb, s.sim)
	}
	r := &rig{setting: s, tb: tb}
	config := alloc.Config{Poison: s.poison, Logger: s.logger}
	if s.wrap != nil {
		config.Driver = s.wrap(d.Driver)
	}
	r.Fixture = testalloc.Open(goroutineTB{tb}, d, config)
	together(func() {
		defer r.tearDown()
		r.s, r.pool = r.stream(), r.newPool("test")
		test(r)
	})
}

// tearDown closes and frees what the test left, after which nothing may remain.
func (r *rig) tearDown() {
	for _, resume := range r.resumes {
		resume()
	}
	for _, closer := range r.closers {
		if err := closer(); !errors.Is(err, alloc.ErrClosed) {
			r.Must(err)
		}
	}
	for b := range r.Snapshot().All().Buffers() {
		if b.State == snapshot.Live {
			r.Must(r.FreeAddress(cuda.DevicePtr(b.Addr)))
		}
	}
	r.settle()
	if s := r.Stats(); s.Reserved != 0 || len(s.Pools) != 1 {
		r.tb.Errorf("after closing and freeing everything, %d bytes and these pools remain: %+v", s.Reserved, s.Pools)
	}
}

func remember[T any](r *rig, list *[]T, item T) T {
	r.mu.Lock()
	defer r.mu.Unlock()
	*list = append(*list, item)
	return item
}

func (r *rig) stream() alloc.Stream { return remember(r, &r.streams, r.Lease()) }

func (r *rig) poolOptions() []alloc.PoolOption {
	if r.plain {
		return []alloc.PoolOption{alloc.PlainSegments()}
	}
	return nil
}

func (r *rig) newPool(name string) *capture.Pool {
	r.tb.Helper()
	p, err := capture.NewPool(r.Allocator, name, r.poolOptions()...)
	r.Must(err)
	remember(r, &r.closers, p.Close)
	return p
}

func (r *rig) eagerPool(name string, options ...alloc.PoolOption) *alloc.Pool {
	r.tb.Helper()
	p, err := r.NewPool(name, options...)
	r.Must(err)
	remember(r, &r.closers, p.Close)
	return p
}

// stall holds s back. A trim of plain segments would wait for it for ever, so
// their settings rely on lazy streams instead.
func (r *rig) stall(s alloc.Stream) (resume func()) {
	if !r.shares() {
		return func() {}
	}
	return remember(r, &r.resumes, r.Hold(s))
}

func (r *rig) trim() {
	r.tb.Helper()
	_, err := r.Trim(0)
	r.Must(err)
}

// settle waits for every stream, and gives idle memory back.
func (r *rig) settle() {
	r.tb.Helper()
	r.Sync(r.streams...)
	r.trim()
}

func (r *rig) try(s alloc.Stream, pool *capture.Pool, body func(*capture.Scope) error) (*capture.Graph, error) {
	g, err := capture.Run(context.Background(), s, pool, body)
	if err == nil {
		remember(r, &r.closers, g.Close)
	}
	return g, err
}

func (r *rig) captureIn(s alloc.Stream, pool *capture.Pool, body func(*capture.Scope)) *capture.Graph {
	r.tb.Helper()
	g, err := r.try(s, pool, func(c *capture.Scope) error { body(c); return nil })
	r.Must(err)
	return g
}

// capture captures on the rig's own stream, into its own pool.
func (r *rig) capture(body func(*capture.Scope)) *capture.Graph {
	r.tb.Helper()
	return r.captureIn(r.s, r.pool, body)
}

// hungry captures a graph that uses so much scratch, and keeps nothing.
func (r *rig) hungry(s alloc.Stream, pool *capture.Pool, size int64) *capture.Graph {
	r.tb.Helper()
	return r.captureIn(s, pool, func(*capture.Scope) { r.scratch(s, size, junk) })
}

func (r *rig) launch(s alloc.Stream, graphs ...*capture.Graph) {
	r.tb.Helper()
	for _, g := range graphs {
		r.Must(g.Launch(s))
	}
}

func (r *rig) close(things ...interface{ Close() error }) {
	r.tb.Helper()
	for _, thing := range things {
		r.Must(thing.Close())
	}
}

// do runs driver calls.
func (r *rig) do(s alloc.Stream, f func(raw cuda.Stream) error) {
	r.tb.Helper()
	r.Must(s.Do(f))
}

// follow makes later wait for the work of earlier so far.
func (r *rig) follow(later, earlier alloc.Stream) {
	r.tb.Helper()
	r.Must(order(later, earlier))
}

func order(later, earlier alloc.Stream) error {
	e, err := earlier.Record()
	if err != nil {
		return err
	}
	return later.Wait(e)
}

func (r *rig) wantError(doing string, err, want error) {
	r.tb.Helper()
	testalloc.WantError(r.tb, doing, err, want)
}

func within[T cmp.Ordered](r *rig, what string, got, least, most T) {
	r.tb.Helper()
	if got < least || got > most {
		r.tb.Errorf("%s: got %v, want from %v to %v", what, got, least, most)
	}
}

func equal[T comparable](r *rig, what string, got, want T) {
	r.tb.Helper()
	if got != want {
		r.tb.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}

// wantCost checks a pool's own counter, and that a snapshot agrees.
func (r *rig) wantCost(pool *capture.Pool, least, most int64) {
	r.tb.Helper()
	reserved := pool.Stats().Reserved
	within(r, "the pool's reserved bytes", reserved, least, most)
	equal(r, "the sum of the pool's segments", r.Snapshot().Pool(pool.ID()).Reserved(), reserved)
}

func nothing(*capture.Scope) error { return nil }

func errorOf[T any](_ T, err error) error { return err }
