package fuzz

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

const workers = 8

// A crowd is what the goroutines of a stress test share.
type crowd struct {
	*testalloc.Fixture
	parcels chan parcel
	// Any goroutine may use, replace and close these at any time.
	eager  atomic.Pointer[alloc.Pool]
	graphs atomic.Pointer[capture.Pool]
	graph  atomic.Pointer[capture.Graph]
}

// A parcel is a buffer on its way from one goroutine to another.
type parcel struct {
	buffer alloc.Buffer
	seed   uint32
	filled alloc.Event
}

type worker struct {
	*crowd
	*rand.Rand
	s alloc.Stream
}

func TestConcurrentStress(t *testing.T) {
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) { stress(t, d, alloc.Config{}, 0) })
	t.Run("lazy", func(t *testing.T) {
		stress(t, testdevice.Sim(t, sim.Config{Lazy: true}), alloc.Config{PinnedCache: -1, History: 256}, 0)
	})
	t.Run("plain", func(t *testing.T) {
		stress(t, testdevice.Sim(t, sim.Config{Lazy: true, NoVirtualMemory: true}), alloc.Config{Poison: true}, 0)
	})
	t.Run("spill", func(t *testing.T) {
		stress(t, testdevice.Sim(t, sim.Config{Lazy: true}), alloc.Config{Limit: 48 * miB, Spill: 256 * miB}, workers/4)
	})
	t.Run("undeclared", func(t *testing.T) {
		testdevice.Each(t, func(t *testing.T, d *testdevice.Device) { stress(t, d, alloc.Config{}, workers/2) })
		t.Run("lazy", func(t *testing.T) {
			stress(t, testdevice.Sim(t, sim.Config{Lazy: true}), alloc.Config{Poison: true}, workers/2)
		})
		t.Run("old-driver", func(t *testing.T) {
			stress(t, testdevice.Sim(t, sim.Config{Lazy: true, Version: 12040}), alloc.Config{}, workers/2)
		})
	})
}

// stress runs the workers, of which so many follow PyTorch's rule.
func stress(t *testing.T, d *testdevice.Device, config alloc.Config, hiders uint64) {
	config.Limit = cmp.Or(config.Limit, 256*miB)
	if d.Sim != nil {
		d.Driver = &fragileDriver{Driver: d.Driver, t: t}
	}
	c := &crowd{Fixture: testalloc.Open(t, d, config), parcels: make(chan parcel, 8)}
	c.Must(c.replacePools())
	var group sync.WaitGroup
	var done, short atomic.Int64
	start := time.Now()
	for i := range uint64(workers) {
		w := &worker{c, rand.New(rand.NewPCG(*firstSeed, i)), c.Lease()}
		jobs := []func() error{
			w.reviewSpills,
			w.send, w.send, w.send, w.send, w.receive, w.receive, w.receive, w.receive, w.capture, w.launch, w.launch,
			w.captureUnnoted, w.announce, w.launchNested, w.lend, w.lend, w.launchInLentWork,
			w.replacePools, w.swapLease, w.pin, w.sleep, w.freeTwice, w.look, func() error { return second(c.Trim(64 * miB)) },
		}
		if i < hiders {
			jobs = w.hide(t).jobs()
		}
		group.Go(func() {
			for n := 0; !t.Failed() && (*duration == 0 && n < 150 || time.Since(start) < *duration); n++ {
				job := w.IntN(len(jobs))
				switch err := jobs[job](); {
				case err == nil:
					done.Inc()
				case errors.Is(err, alloc.ErrOutOfMemory), errors.Is(err, alloc.ErrClosed): // another goroutine got there first
					short.Inc()
				default:
					t.Errorf("job %d: %v", job, err)
				}
			}
		})
	}
	group.Wait()
	t.Logf("%d jobs done, %d short of memory or beaten to a handle", done.Load(), short.Load())
	if done.Load() < short.Load() {
		t.Error("most jobs did nothing")
	}
	for len(c.parcels) > 0 {
		c.Free((<-c.parcels).buffer)
	}
	if g := c.graph.Load(); g != nil {
		c.Must(g.Close())
	}
	c.Must(errors.Join(c.eager.Load().Close(), c.graphs.Load().Close()))
	for _, p := range c.Stats().Pools[1:] {
		if p.Handles+p.Captures+p.Graphs != 0 || p.Live != 0 {
			t.Errorf("a pool is still in use: %+v", p)
		}
	}
}

func (w *worker) size() int64 { return sizes.bytes(w.IntN(len(sizes.names)-4))&^3 + 4 }

// kernel runs Fill or Check over a buffer.
func (w *worker) kernel(f func(cuda.Stream, cuda.DevicePtr, int64, uint32) error, b alloc.Buffer, seed uint32) error {
	p, err := b.On(w.s)
	if err != nil {
		return err
	}
	return w.s.Do(func(raw cuda.Stream) error { return f(raw, p, b.Size(), seed) })
}

func (w *worker) fillAndCheck(b alloc.Buffer) error {
	seed := w.Uint32()
	return errors.Join(w.kernel(w.Device.Fill, b, seed), w.kernel(w.Device.Check, b, seed))
}

func (w *worker) send() (err error) {
	p := parcel{seed: w.Uint32()}
	if w.IntN(2) == 0 {
		p.buffer, err = w.s.Alloc(w.size())
	} else {
		p.buffer, err = w.eager.Load().Alloc(w.s, w.size())
	}
	if err != nil {
		return err
	}
	if err = w.kernel(w.Device.Fill, p.buffer, p.seed); err == nil {
		p.filled, err = w.s.Record()
	}
	select {
	case w.parcels <- p:
		return err
	default:
		return errors.Join(err, p.buffer.Free())
	}
}

func (w *worker) receive() error {
	select {
	case p := <-w.parcels:
		return errors.Join(w.s.Wait(p.filled), w.kernel(w.Device.Check, p.buffer, p.seed), p.buffer.Free())
	default:
		return nil
	}
}

// capture replaces the shared graph with one that checks its scratch and an input,
// which only the graph keeps alive.
func (w *worker) capture() error {
	input, err := w.s.Alloc(w.size())
	if err != nil {
		return err
	}
	seed := w.Uint32()
	err = w.kernel(w.Device.Fill, input, seed)
	filled, recordErr := w.s.Record()
	g, captureErr := capture.Run(context.Background(), w.s, w.graphs.Load(), func(*capture.Scope) error {
		scratch, err := w.s.Alloc(w.size())
		if err != nil {
			return err
		}
		return errors.Join(w.s.Wait(filled), w.fillAndCheck(scratch), w.receiveNothing(), w.kernel(w.Device.Check, input, seed), scratch.Free())
	})
	if g != nil {
		if old := w.graph.Swap(g); old != nil {
			err = errors.Join(err, old.Close())
		}
	}
	return errors.Join(err, recordErr, captureErr, input.Free())
}

// receiveNothing frees a buffer of some other stream, unread.
func (w *worker) receiveNothing() error {
	select {
	case p := <-w.parcels:
		return p.buffer.Free()
	default:
		return nil
	}
}

func (w *worker) launch() error {
	if g := w.graph.Load(); g != nil {
		return g.Launch(w.s)
	}
	return nil
}

// replacePools swaps each shared handle for a new one: to the same graph pool, if
// that is still open, and to a new eager pool.
func (c *crowd) replacePools() error {
	eager, err := c.NewPool("shared")
	if err != nil {
		return err
	}
	if old := c.eager.Swap(eager); old != nil {
		err = old.Close()
	}
	graphs, shareErr := c.graphs.Load().Share()
	if shareErr != nil {
		if graphs, shareErr = capture.NewPool(c.Allocator, "shared"); shareErr != nil {
			return shareErr
		}
	}
	if old := c.graphs.Swap(graphs); old != nil {
		err = errors.Join(err, old.Close())
	}
	return err
}

func (w *worker) swapLease() (err error) {
	if err = w.s.Release(); err == nil {
		w.s, err = w.Stream(context.Background())
	}
	return err
}

func (w *worker) pin() error {
	p, err := w.AllocPinned(4 * kiB)
	if err != nil {
		return err
	}
	return errors.Join(w.fillAndCheck(testalloc.AsBuffer(p)), p.Free())
}

func (w *worker) sleep() (err error) {
	pool, err := w.NewPool("sleeper", alloc.Sleepable())
	if err != nil {
		return err
	}
	b, err := pool.Alloc(w.s, 4*kiB)
	defer func() { err = errors.Join(err, b.Free(), pool.Close()) }()
	if err != nil {
		return err
	}
	seed := w.Uint32()
	if err := w.kernel(w.Device.Fill, b, seed); err != nil {
		return err
	}
	if err := pool.Sleep(context.Background(), alloc.KeepContents); err != nil && !errors.Is(err, alloc.ErrUnsupported) {
		return err
	}
	if err := pool.Wake(); err != nil {
		return err
	}
	return w.kernel(w.Device.Check, b, seed)
}

func (w *worker) freeTwice() error {
	b, err := w.s.Alloc(w.size())
	if err != nil {
		return err
	}
	other := make(chan error)
	go func() { other <- b.Free() }()
	if first, second := b.Free(), <-other; (first == nil) == (second == nil) || !errors.Is(errors.Join(first, second), alloc.ErrFreed) {
		return fmt.Errorf("two frees at once gave %q and %q", fmt.Sprint(first), fmt.Sprint(second))
	}
	return nil
}

func (w *worker) look() error {
	if stats := w.Stats(); stats.Reserved > stats.Limit {
		return fmt.Errorf("%d bytes are reserved, past the limit of %d", stats.Reserved, stats.Limit)
	}
	return w.Snapshot().Validate()
}

func (w *worker) reviewSpills() error {
	(*core.Allocator)(w.Allocator).Heap().ReviewSpills()
	return nil
}
