package timeline

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/fault"
)

// A fleeting stream's owner may destroy it without telling us, and a driver call on a
// destroyed stream can crash. So we touch such a stream only during a visit: a call in which
// the owner has named it. Its epochs are numbered as the whole device's are. An epoch that
// no visit has sealed can therefore end when the whole device's epoch of that number does.

var errOutOfReach = fmt.Errorf("%w: no event can be recorded for that work now", fault.ErrCapturing)

// absent reports whether the stream's handle must not be used now.
func (t *Timeline) absent() bool { return t.Fleeting && t.visits.Load() == 0 }

// BeginVisit says that a fleeting stream exists until EndVisit.
func (t *Timeline) BeginVisit() { t.visits.Inc() }

// EndVisit seals the stream's work so far while that is still possible. If the stream has
// undeclared uses, its own memory has no need of that, so it seals only if someone has asked.
func (t *Timeline) EndVisit() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.frozen && (t.wanted || !t.Undeclared) {
		_, _ = Call(t.device, t.seal) // after a failure, the whole device stands in
	}
	t.visits.Dec()
}

func (t *Timeline) hasMarks() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.marks) > 0
}

func (f Fence) onWholeDevice() Fence { return Fence{f.Line.device.whole.Timeline, f.Epoch} }

// widened returns the fence or, if it is a fleeting stream's and cannot be sealed, the same
// moment on the whole device.
func (f Fence) widened() Fence {
	if f.Line != nil && f.Line.Fleeting && errors.Is(f.Seal(), fault.ErrCapturing) {
		return f.onWholeDevice()
	}
	return f
}

// NeedsWholeDevice reports whether only a wait for the whole device can end the fence.
func (f Fence) NeedsWholeDevice() bool { return !f.Passed() && f.widened().Line.IsWhole() }
