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
	for name, device := range map[string]sim.Config{"paged": {Lazy: true}, "plain": {Lazy: true, NoVirtualMemory: true}} {
		t.Run(name, func(t *testing.T) {
			c := &crowd{Fixture: testalloc.Open(t, testdevice.Sim(t, device), alloc.Config{Limit: (goroutines + 1) * largest})}
			var group sync.WaitGroup
			start := time.Now()
			for i := range uint64(goroutines) {
				w := &worker{c, rand.New(rand.NewPCG(*firstSeed, i)), c.Lease()}
				churn := func() error {
					b, err := w.s.Alloc(largest - w.Int64N(31)*miB)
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
