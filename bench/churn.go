package main

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
)

// The figures of a churn.
const (
	pairTime     = "pair"
	snapshotTime = "snapshot"
	goAllocs     = "allocs"
	misses       = "misses"
)

// churn frees a random live block and allocates another of a log-uniform size, over
// and over, as micro in torch_replay.cpp does.
type churn struct {
	live, goroutines int
	byAddress        bool
	config           alloc.Config
}

// worker is one goroutine's stream and blocks.
type worker struct {
	allocator *alloc.Allocator
	stream    alloc.Stream
	plan      []swap
	// Only one of these is in use.
	buffers   []alloc.Buffer
	addresses []cuda.DevicePtr
}

type swap struct {
	block int
	size  int64
}

func (c churn) newWorker(a *alloc.Allocator, seed uint64, pairs int) (w *worker, err error) {
	random, octaves := rand.New(rand.NewPCG(seed, 0)), 14.0
	if c.live > 1000 {
		octaves = 10
	}
	size := func() int64 { return int64(math.Exp2(8 + octaves*random.Float64())) }
	w = &worker{allocator: a}
	if c.byAddress {
		w.addresses = make([]cuda.DevicePtr, c.live)
	} else {
		w.buffers = make([]alloc.Buffer, c.live)
	}
	for block := range c.live {
		w.plan = append(w.plan, swap{block, size()})
	}
	if w.stream, err = a.Stream(context.Background()); err == nil {
		err = w.run() // freeing an empty buffer or address 0 does nothing
	}
	w.plan = make([]swap, pairs)
	for i := range w.plan {
		w.plan[i] = swap{random.IntN(c.live), size()}
	}
	return w, err
}

func (w *worker) run() (err error) {
	if w.addresses != nil {
		return w.runByAddress()
	}
	for _, s := range w.plan {
		b := &w.buffers[s.block]
		if err = b.Free(); err != nil {
			return err
		}
		if *b, err = w.stream.Alloc(s.size); err != nil {
			return err
		}
	}
	return nil
}

func (w *worker) runByAddress() error {
	for _, s := range w.plan {
		if err := w.allocator.FreeAddress(w.addresses[s.block]); err != nil {
			return err
		}
		b, err := w.stream.Alloc(s.size)
		if err != nil {
			return err
		}
		if w.addresses[s.block], err = b.On(w.stream); err != nil {
			return err
		}
	}
	return nil
}

func (w *worker) freeAll() (err error) {
	for _, b := range w.buffers {
		err = errors.Join(err, b.Free())
	}
	for _, p := range w.addresses {
		err = errors.Join(err, w.allocator.FreeAddress(p))
	}
	return err
}

// runTogether starts the workers at one instant, and returns the slowest one's time.
func runTogether(workers []*worker) (time.Duration, error) {
	times, errs := make([]time.Duration, len(workers)), make([]error, len(workers))
	var ready atomic.Int64
	var group sync.WaitGroup
	for i, w := range workers {
		group.Go(func() {
			for ready.Inc(); ready.Load() < int64(len(workers)); {
				runtime.Gosched()
			}
			began := time.Now()
			errs[i] = w.run()
			times[i] = time.Since(began)
		})
	}
	group.Wait()
	return slices.Max(times), errors.Join(errs...)
}

// measure runs the plan once to warm the cache, and times the second run.
func (c churn) measure(driver cuda.Driver, pairs int) (f figures, err error) {
	c.config.Driver = driver
	a, err := alloc.Open(c.config)
	if err != nil {
		return nil, err
	}
	var workers []*worker
	defer func() {
		for _, w := range workers {
			err = errors.Join(err, w.freeAll())
		}
		err = errors.Join(err, a.Close())
	}()
	for seed := range c.goroutines {
		w, err := c.newWorker(a, uint64(seed), pairs)
		if workers = append(workers, w); err != nil {
			return nil, err
		}
	}
	if _, err := runTogether(workers); err != nil {
		return nil, err
	}
	runtime.GC()
	var before, after runtime.MemStats
	missed := a.Stats().Misses
	runtime.ReadMemStats(&before)
	took, err := runTogether(workers)
	runtime.ReadMemStats(&after)
	total := float64(pairs * c.goroutines)
	return figures{
		pairTime: float64(took) / float64(pairs), goAllocs: float64(after.Mallocs-before.Mallocs) / total,
		misses: float64(a.Stats().Misses - missed), snapshotTime: timeSnapshot(a),
	}, err
}

// timeSnapshot returns the median nanoseconds of nine snapshots.
func timeSnapshot(a *alloc.Allocator) float64 {
	times := make([]time.Duration, 9)
	for i := range times {
		began := time.Now()
		a.Snapshot()
		times[i] = time.Since(began)
	}
	return float64(median(times))
}
