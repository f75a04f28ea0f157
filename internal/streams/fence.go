package streams

import (
	"cmp"
	"context"
	"runtime"
	"slices"
	"time"

	"github.com/gpumem/gpumem/cuda"
)

// Fence is the end of an epoch. The zero Fence has passed.
type Fence struct {
	Line  *Timeline
	Epoch uint64
}

// Passed reports whether the fence is already known to have passed.
func (f Fence) Passed() bool { return f.Line == nil || f.Epoch <= f.Line.finished.Load() }

// Seal makes sure that work queued from now on is not before the fence.
func (f Fence) Seal() error {
	if f.Passed() {
		return nil
	}
	return f.Line.locked(func() error {
		_, err := f.Line.cover(f.Epoch)
		return err
	})
}

// Poll asks the driver whether the work before the fence has finished.
func (f Fence) Poll() (bool, error) {
	if f.Passed() || f.Line.lane != nil {
		return f.Passed(), nil
	}
	err := f.Line.locked(func() error {
		_, sealErr := f.Line.cover(f.Epoch)
		if err := f.Line.poll(); err != nil {
			return err
		}
		return sealErr
	})
	return f.Passed(), err
}

// Finished is Poll for those to whom not knowing is as good as unfinished.
func (f Fence) Finished() bool {
	done, _ := f.Poll()
	return done
}

// Order makes work that is queued on later from now on wait for the fence, on
// the device. Only the holder of later may call it.
func (f Fence) Order(later *Timeline) error {
	if f.Passed() || f.Line == later {
		return nil
	}
	later.inherit(f)
	return f.Line.locked(func() error {
		m, err := f.Line.cover(f.Epoch)
		if m.event == 0 {
			return err
		}
		wait := func() error { return later.device.Driver.StreamWaitEvent(later.Raw, m.event) }
		if later.device != f.Line.device { // the legacy stream is that of the current context
			return later.device.Do(wait)
		}
		return wait()
	})
}

// OrderIfRunning is Order for someone who may not hold later. It fails if later
// cannot take work now.
func (f Fence) OrderIfRunning(later *Timeline) error {
	return f.outside(func(event cuda.Event) error {
		return later.Enqueue(func() error { return later.device.Driver.StreamWaitEvent(later.Raw, event) })
	})
}

// outside runs use, with no lock held, on the event that covers the fence unless
// that has passed. The event is not reused meanwhile.
func (f Fence) outside(use func(cuda.Event) error) error {
	if f.Passed() {
		return nil
	}
	t := f.Line
	return t.locked(func() error {
		m, err := t.cover(f.Epoch)
		if m.event == 0 {
			return err
		}
		t.lent = append(t.lent, m.event)
		t.mu.Unlock()
		err = use(m.event)
		t.mu.Lock()
		i := slices.Index(t.lent, m.event)
		t.lent = slices.Delete(t.lent, i, i+1)
		t.left.Broadcast()
		return err
	})
}

// Wait blocks until the fence has passed or ctx ends.
func (f Fence) Wait(ctx context.Context) error {
	if ctx.Done() == nil {
		return f.block()
	}
	// The driver's own wait cannot be cancelled, so poll: eagerly at first, then
	// with naps of a small share of the time already spent.
	const spin, longestNap = 200 * time.Microsecond, time.Millisecond
	for start := time.Now(); ; {
		if done, err := f.Poll(); done || err != nil {
			return err
		}
		if err := context.Cause(ctx); err != nil {
			return err
		}
		if spent := time.Since(start); spent < spin {
			runtime.Gosched()
		} else {
			time.Sleep(min(spent/16, longestNap))
		}
	}
}

func (f Fence) block() error {
	if f.Passed() {
		return nil
	}
	t := f.Line
	if err := f.outside(t.device.Driver.EventSynchronize); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.finish(f.Epoch)
	return nil
}

// Fences holds at most one fence for each timeline.
type Fences []Fence

// Add adds f, unless it has passed or a later one stands for it.
func (fs *Fences) Add(f Fence) {
	if f.Passed() {
		return
	}
	for i, old := range *fs {
		if old.Line == f.Line {
			(*fs)[i].Epoch = max(old.Epoch, f.Epoch)
			return
		}
	}
	*fs = append(slices.DeleteFunc(*fs, Fence.Passed), f)
}

// Merge adds each of others.
func (fs *Fences) Merge(others Fences) {
	for _, f := range others {
		fs.Add(f)
	}
}

// Sort puts the fences in order of stream, so that a wait that fails halfway leaves
// the same work finished on every rank.
func (fs Fences) Sort() {
	slices.SortFunc(fs, func(a, b Fence) int { return cmp.Compare(a.Line.ID, b.Line.ID) })
}

// Order orders later after every fence.
func (fs Fences) Order(later *Timeline) error {
	for _, f := range fs {
		if err := f.Order(later); err != nil {
			return err
		}
	}
	return nil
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

// Blockers holds the earliest fence of each timeline that something waits for.
// Epochs end in order, so nobody needs to ask about a later one.
type Blockers []Fence

// Add adds f, unless an earlier one stands for it.
func (b *Blockers) Add(f Fence) {
	if i := slices.IndexFunc(*b, func(old Fence) bool { return old.Line == f.Line }); i >= 0 {
		(*b)[i].Epoch = min((*b)[i].Epoch, f.Epoch)
	} else {
		*b = append(*b, f)
	}
}

// Block reports whether f is not ready, and then adds it.
func (b *Blockers) Block(f Fence, ready func(Fence) bool) bool {
	if f.Passed() {
		return false
	}
	if slices.ContainsFunc(*b, func(old Fence) bool { return old.Line == f.Line && old.Epoch <= f.Epoch }) {
		return true
	}
	if ready(f) {
		return false
	}
	b.Add(f)
	return true
}
