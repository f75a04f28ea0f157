package timeline

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"
)

// Wait blocks until the fence has passed or ctx ends. It breaks no capture. If it has to
// wait for the whole device with no event to poll, ctx counts only beforehand.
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

// WaitAny blocks until one of the fences has passed, a wait fails, or ctx ends. The
// first fence is the likeliest to be enough, and only that gets a thread at once.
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
