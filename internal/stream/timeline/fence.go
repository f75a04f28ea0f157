package timeline

import (
	"cmp"
	"errors"
	"slices"
)

// Fence is the end of an epoch. The zero Fence has passed.
type Fence struct {
	Line  *Timeline
	Epoch uint64
}

// Passed reports whether the fence is already known to have passed.
func (f Fence) Passed() bool {
	t := f.Line
	return t == nil || f.Epoch <= t.finished.Load() || t.Fleeting && f.Epoch <= t.device.whole.finished.Load()
}

// Seal ends the fence's epoch, so that the fence does not cover work that is queued from now on. It
// returns ErrCapturing if no event can be recorded now.
func (f Fence) Seal() error {
	_, err := f.mark()
	return err
}

// mark seals the fence and returns the mark that covers it, or the zero mark if it has passed.
func (f Fence) mark() (m mark, err error) {
	if f.Passed() {
		return m, nil
	}
	err = f.Line.locked(func() (err error) {
		m, err = f.Line.cover(f.Epoch)
		return err
	})
	return m, err
}

// Poll asks the driver whether the work before the fence has finished.
func (f Fence) Poll() (bool, error) {
	if f.Passed() || f.Line.lane != nil || f.Line.IsWhole() && !f.Line.hasMarks() {
		return f.Passed(), nil
	}
	err := f.Line.locked(func() error {
		_, sealErr := f.Line.cover(f.Epoch)
		if err := f.Line.poll(); err != nil || errors.Is(sealErr, errOutOfReach) {
			return err
		}
		return sealErr
	})
	if f.Line.Fleeting && err == nil && !f.Passed() {
		return f.onWholeDevice().Poll()
	}
	return f.Passed(), err
}

// Finished is Poll for callers that treat an error as unfinished work.
func (f Fence) Finished() bool {
	done, _ := f.Poll()
	return done
}

// Order makes work that is queued on later from now on wait for the fence, on
// the device. Only the holder of later may call it.
func (f Fence) Order(later *Timeline) error {
	if f.implies(later) {
		return nil
	}
	f, err := f.withinReach()
	if err != nil {
		return err
	}
	later.inherit(f)
	if later.IsWhole() {
		return f.outside(func(m mark) error { return later.device.waitEverywhere(f.Line, m) })
	}
	return f.Line.locked(func() error {
		m, err := f.Line.cover(f.Epoch)
		if m.event == 0 {
			return err
		}
		wait := func() error { return later.waitFor(f.Line, m) }
		if later.device != f.Line.device { // the legacy stream is that of the current context
			return later.device.Do(wait)
		}
		return wait()
	})
}

// OrderIfRunning is Order for a caller that might not hold later's lease. It fails if later cannot
// take work now.
func (f Fence) OrderIfRunning(later *Timeline) error {
	f, err := f.withinReach()
	if err != nil {
		return err
	}
	later.inherit(f)
	return f.outside(func(m mark) error {
		return later.Enqueue(func() error { return later.waitFor(f.Line, m) })
	})
}

// waitFor makes t's stream wait for a mark of another timeline. The caller is inside Do.
func (t *Timeline) waitFor(line *Timeline, m mark) error {
	err := t.device.Driver.StreamWaitEvent(t.Raw, m.event)
	if err == nil {
		t.NoteWork()
		t.learn(line, m)
	}
	return err
}

// outside calls use, with no lock held, on the mark that covers the fence. The mark's event is not
// recycled during the call. If the fence has passed, outside does nothing.
func (f Fence) outside(use func(mark) error) error {
	if f.Passed() {
		return nil
	}
	t := f.Line
	m, err := t.borrowMark(f.Epoch)
	if m.event == 0 {
		return err
	}
	defer t.returnMark(m)
	return use(m)
}

// Fences holds at most one fence for each timeline.
type Fences []Fence

// Add adds f, unless f has passed or the set has a later fence of the same timeline.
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

// Sort sorts the fences by stream. A wait that fails halfway then leaves the same work finished on
// every rank of a distributed job.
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

// A Poller saves driver calls when many fences are polled at one moment. It remembers each stream's
// earliest epoch that it found busy. Epochs finish in order, so the later epochs must be busy too.
type Poller map[*Timeline]uint64

// Busy reports whether a fence has yet to pass.
func (p Poller) Busy(f Fence) bool {
	if earliest, asked := p[f.Line]; asked && earliest <= f.Epoch {
		return true
	}
	if f.Finished() {
		return false
	}
	p[f.Line] = f.Epoch
	return true
}
