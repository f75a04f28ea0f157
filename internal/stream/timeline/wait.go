package timeline

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"
)

// Wait blocks until the fence has passed or ctx ends. It breaks no capture. A wait for the whole device
// that has no event to poll cannot be interrupted, so ctx is then checked only before the wait.
func (f Fence) Wait(ctx context.Context) error {
	if f = f.widened(); f.Line.IsWhole() && errors.Is(f.Seal(), errOutOfReach) {
		if err := context.Cause(ctx); err != nil {
			return err
		}
		return f.Line.device.blockOnWhole()
	}
	for start := time.Now(); ; {
		if done, err := f.Poll(); done || err != nil {
			return err
		}
		if err := context.Cause(ctx); err != nil {
			return err
		}
		d := f.Line.device
		if err := f.outside(func(m mark) error { return d.observe(d.Driver.Pause(ctx, m.event, time.Since(start))) }); err != nil {
			return err
		}
	}
}

// Wait waits for every fence.
func (fs Fences) Wait(ctx context.Context) error {
	for _, f := range fs {
		if err := f.Wait(ctx); err != nil {
			return err
		}
	}
	return nil
}

// WaitAny blocks until one of the fences has passed, a wait fails, or ctx ends. Each blocking wait
// takes a thread, so at first only the first fence, which is the likeliest to be enough, gets one.
// The other fences are polled until the wait has lasted a while.
func (fs Fences) WaitAny(ctx context.Context) error {
	const nap, patience, mostThreads = 500 * time.Microsecond, 200 * time.Millisecond, 64
	if len(fs) == 1 {
		return fs[0].Wait(ctx)
	}
	ctx, cancel := context.WithCancel(ctx)
	var waiters sync.WaitGroup
	defer waiters.Wait()
	defer cancel()
	outcomes, waiting := make(chan error, mostThreads), 0
	for start := time.Now(); ; {
		spent := time.Since(start)
		for ; waiting == 0 || spent > patience && waiting < min(len(fs), mostThreads); waiting++ {
			f := fs[waiting]
			waiters.Go(func() { outcomes <- f.Wait(ctx) })
		}
		var poll <-chan time.Time
		if waiting < len(fs) {
			poll = time.After(min(nap+spent/16, patience))
		}
		select {
		case err := <-outcomes:
			return err
		case <-poll:
			if slices.ContainsFunc(fs[waiting:], Fence.Finished) {
				return nil
			}
		}
	}
}
