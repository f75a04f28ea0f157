package timeline

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/fault"
)

// A fleeting stream is one that its owner may destroy without telling us. A driver call on a
// destroyed stream can crash, so we touch a fleeting stream only during a visit: a call into the
// allocator in which the owner passes us that stream.
//
// Outside a visit we cannot seal the stream's epochs. So the stream shares its epoch counter with
// the whole device's timeline, and an unsealed epoch finishes when the whole device's epoch of the
// same number does.

var errOutOfReach = fmt.Errorf("%w: no event can be recorded for that work now", fault.ErrCapturing)

// absent reports whether the stream's handle must not be used now.
func (t *Timeline) absent() bool { return t.Fleeting && t.visits.Load() == 0 }

// BeginVisit promises that a fleeting stream exists until the matching EndVisit.
func (t *Timeline) BeginVisit() { t.visits.Inc() }

// EndVisit ends a visit, and first seals the stream's open epoch while the stream can still be
// touched. A stream with undeclared uses needs no seal for its own memory, which waits for the
// whole device anyway. Such a stream is sealed only if someone has tried to seal it between visits.
func (t *Timeline) EndVisit() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.frozen && (t.wanted || !t.Undeclared) {
		_, _ = Call(t.device, t.seal) // if this fails, the epoch ends with the whole device's
	}
	t.visits.Dec()
}

func (t *Timeline) hasMarks() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.marks) > 0
}

func (f Fence) onWholeDevice() Fence { return Fence{f.Line.device.whole.Timeline, f.Epoch} }

// widened returns f itself, unless f is on a fleeting stream and cannot be sealed. It then returns
// the whole device's fence for the same epoch.
func (f Fence) widened() Fence {
	if f.Line != nil && f.Line.Fleeting && errors.Is(f.Seal(), fault.ErrCapturing) {
		return f.onWholeDevice()
	}
	return f
}

// NeedsWholeDevice reports whether only a wait for the whole device can end the fence.
func (f Fence) NeedsWholeDevice() bool { return !f.Passed() && f.widened().Line.IsWhole() }
