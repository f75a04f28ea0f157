package streams

import (
	"context"
	"runtime"
	"slices"
	"time"
)

// A host wait first polls, since a thread that sleeps in the driver wakes late. Then it
// sleeps, so that a long wait burns no core. The driver's own wait cannot be cancelled, so
// where that matters another goroutine, a sleeper, makes the call.

// Wait blocks until the fence has passed or ctx ends.
func (f Fence) Wait(ctx context.Context) error {
	if f.Passed() {
		return nil
	}
	if done, err := f.spin(ctx); done || err != nil {
		return err
	}
	if ctx.Done() == nil {
		return f.block()
	}
	for !f.Passed() {
		if err := context.Cause(ctx); err != nil {
			return err
		}
		s := f.sleeper()
		select {
		case <-ctx.Done():
		case <-s.woke:
			if s.err != nil {
				return s.err
			}
		}
	}
	return nil
}

func (f Fence) spin(ctx context.Context) (done bool, err error) {
	limit := f.Line.device.Driver.SpinTime()
	if limit == 0 && ctx.Err() == nil {
		return false, nil
	}
	const pollsBetweenYields = 32
	for start, polls := time.Now(), 1; ; polls++ {
		if done, err = f.Poll(); done || err != nil || ctx.Err() != nil || time.Since(start) > limit {
			return done, err
		}
		if polls%pollsBetweenYields == 0 {
			runtime.Gosched()
		}
	}
}

func (f Fence) block() error {
	t := f.Line
	if err := f.outside(func(m mark) error { return t.device.Driver.EventSynchronize(m.event) }); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.finish(f.Epoch)
	return nil
}

// A sleeper is a goroutine that waits in the driver for an epoch.
type sleeper struct {
	epoch uint64
	woke  chan struct{}
	err   error // set before woke is closed
}

// sleeper returns one for the fence or for an earlier one. Sharing them means that waits
// which time out, again and again, on a stuck stream tie up one thread and not one each.
func (f Fence) sleeper() *sleeper {
	t := f.Line
	t.mu.Lock()
	defer t.mu.Unlock()
	if i := slices.IndexFunc(t.sleepers, func(s *sleeper) bool { return s.epoch <= f.Epoch }); i >= 0 {
		return t.sleepers[i]
	}
	s := &sleeper{epoch: f.Epoch, woke: make(chan struct{})}
	t.sleepers = append(t.sleepers, s)
	go func() {
		s.err = f.block()
		t.mu.Lock()
		t.sleepers = slices.DeleteFunc(t.sleepers, func(other *sleeper) bool { return other == s })
		t.mu.Unlock()
		close(s.woke)
	}()
	return s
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
	defer cancel()
	outcomes, waiting := make(chan error, mostThreads), 0
	for start := time.Now(); ; {
		spent := time.Since(start)
		for ; waiting == 0 || spent > patience && waiting < min(len(fs), mostThreads); waiting++ {
			go func(f Fence) { outcomes <- f.Wait(ctx) }(fs[waiting])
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
