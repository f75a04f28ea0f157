package fuzz

import (
	"context"
	"errors"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
)

// captureUnnoted replaces the shared graph with one whose input only its nodes name. Another
// stream makes that input during the capture, and another goroutine frees it.
func (w *worker) captureUnnoted() (err error) {
	ctx := context.Background()
	side := &worker{crowd: w.crowd}
	if side.s, err = w.Stream(ctx); err != nil {
		return err
	}
	freed, seed := make(chan error, 1), w.Uint32()
	g, err := capture.Run(ctx, w.s, w.graphs.Load(), func(*capture.Scope) error {
		input, err := side.s.Alloc(w.size())
		defer func() { go func() { freed <- input.Free() }() }()
		if err != nil {
			return err
		}
		p, err := input.On(side.s)
		return errors.Join(err, side.kernel(w.Device.Fill, input, seed), side.s.Sync(ctx),
			w.s.Do(func(raw cuda.Stream) error { return w.Device.Check(raw, p, input.Size(), seed) }))
	})
	if g != nil {
		if old := w.graph.Swap(g); old != nil {
			err = old.Close()
		}
	}
	if !errors.Is(err, alloc.ErrClosed) { // or the body never ran
		err = errors.Join(err, <-freed)
	}
	return errors.Join(err, side.s.Release())
}

// announce captures and launches as other code does, in a pool whose caller orders the launches.
func (w *worker) announce() (err error) {
	pool, err := capture.NewPool(w.Allocator, "ordered", capture.CallerOrdered())
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, pool.Close()) }()
	earlier, err := pool.Alloc(w.s, w.size())
	if err != nil {
		return err
	}
	f, err := capture.Announce(w.s, pool)
	if err != nil {
		return errors.Join(err, earlier.Free())
	}
	d := w.Driver()
	return errors.Join(w.s.Do(func(raw cuda.Stream) error {
		if err := d.StreamBeginCapture(raw, cuda.CaptureRelaxed); err != nil {
			return err
		}
		bodyErr := errors.Join(w.fillAndCheck(earlier), earlier.Free(), w.receiveNothing())
		if scratch, err := w.s.Alloc(w.size()); err == nil {
			bodyErr = errors.Join(bodyErr, w.fillAndCheck(scratch), scratch.Free())
		}
		made, err := d.StreamEndCapture(raw)
		if err != nil {
			return err
		}
		exec, err := d.GraphInstantiate(made)
		return errors.Join(bodyErr, err, f.End(made), d.GraphLaunch(exec, raw), d.GraphExecDestroy(exec), d.GraphDestroy(made))
	}), f.Close())
}

// launchNested launches a graph whose eager work launches the shared one, perhaps of its own pool.
func (w *worker) launchNested() error {
	g, err := capture.Run(context.Background(), w.s, w.graphs.Load(), func(c *capture.Scope) error {
		return c.Eager(func(alloc.Stream) error {
			if err := w.launch(); !errors.Is(err, alloc.ErrBusy) {
				return err
			}
			return nil
		})
	})
	if err != nil {
		return err
	}
	return errors.Join(g.Launch(w.s), g.Close())
}

// launchInLentWork launches the shared graph on another stream, from work that may have its
// pool's turn. The allocator must see that cycle on this goroutine. On another, a context ends it.
func (w *worker) launchInLentWork() error {
	g := w.graph.Load()
	if g == nil {
		return nil
	}
	side, err := w.Stream(context.Background())
	if err != nil {
		return err
	}
	return errors.Join(w.graphs.Load().Lend(w.s, func(*capture.Lent) error {
		if err := g.Launch(side); !errors.Is(err, alloc.ErrBusy) {
			return err
		}
		ctx, cancel := context.WithTimeout(context.Background(), time.Duration(w.IntN(200))*time.Microsecond)
		defer cancel()
		launched := make(chan error)
		go func() { launched <- g.LaunchContext(ctx, side) }()
		if err := <-launched; !errors.Is(err, context.DeadlineExceeded) {
			return err
		}
		return nil
	}), side.Release())
}

// lend runs eager work on the shared pool's scratch, part of it on another stream.
func (w *worker) lend() (err error) {
	side := &worker{crowd: w.crowd, Rand: w.Rand}
	if side.s, err = w.Stream(context.Background()); err != nil {
		return err
	}
	return errors.Join(w.graphs.Load().Lend(w.s, func(*capture.Lent) error {
		for _, user := range []*worker{w, side} {
			scratch, err := w.s.Alloc(w.size())
			if err == nil {
				err = user.fillAndCheck(scratch)
			}
			if err != nil {
				return err
			}
		}
		return nil
	}), side.s.Release())
}
