package fuzz

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

// Each goroutine has one buffer at a time, and the limit has room for all of them. So no
// request may fail, whatever memory is on its way back at that moment.
func TestRoomForAll(t *testing.T) {
	const goroutines, largest = 4, 64 * miB
	for name, setting := range map[string]struct {
		device sim.Config
		hiders uint64 // the goroutines that follow PyTorch's rule
	}{
		"paged":      {sim.Config{Lazy: true}, 0},
		"plain":      {sim.Config{Lazy: true, NoVirtualMemory: true}, 0},
		"undeclared": {sim.Config{Lazy: true}, goroutines},
		"mixed":      {sim.Config{Lazy: true}, goroutines / 2},
		"old-driver": {sim.Config{Lazy: true, Version: 12040}, goroutines / 2},
	} {
		t.Run(name, func(t *testing.T) {
			c := &crowd{Fixture: testalloc.Open(t, testdevice.Sim(t, setting.device), alloc.Config{Limit: (goroutines + 1) * largest})}
			var group sync.WaitGroup
			start := time.Now()
			for i := range uint64(goroutines) {
				w := &worker{c, rand.New(rand.NewPCG(*firstSeed, i)), c.Lease()}
				size := func() int64 { return largest - w.Int64N(31)*miB }
				churn := func() error {
					b, err := w.s.Alloc(size())
					if err != nil {
						return err
					}
					return errors.Join(w.kernel(w.Device.Fill, b, 1), b.Free())
				}
				jobs := []func() error{
					churn, churn, churn,
					func() error { return w.inOwnGraph(churn) },
					func() error { return second(c.Trim(0)) },
				}
				if i < setting.hiders {
					h := w.hide(t)
					hidden := func() error { return h.churn(size()) }
					jobs = append(jobs[3:], hidden, hidden, hidden)
				}
				group.Go(func() {
					for n := 0; !t.Failed() && (*duration == 0 && n < 200 || time.Since(start) < *duration); n++ {
						job := w.IntN(len(jobs))
						if err := jobs[job](); err != nil {
							t.Errorf("job %d: %v", job, err)
						}
					}
				})
			}
			group.Wait()
		})
	}
}

// inOwnGraph captures body in a new pool, launches it once and closes both.
func (w *worker) inOwnGraph(body func() error) error {
	pool, err := capture.NewPool(w.Allocator, "own")
	if err != nil {
		return err
	}
	g, err := capture.Run(context.Background(), w.s, pool, func(*capture.Scope) error { return body() })
	if err == nil {
		err = errors.Join(g.Launch(w.s), g.Close())
	}
	return errors.Join(err, pool.Close())
}
