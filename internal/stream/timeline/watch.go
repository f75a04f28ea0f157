package timeline

import (
	"errors"
	"runtime"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
)

// What we see of a stream's work. The handle of one of our own streams leaves us only
// through Do, so between two calls of that we know that it got no work of the user's,
// and that nobody began to capture it.

// NoteWork says that the stream has been given work, or is about to be.
func (t *Timeline) NoteWork() { t.lastWork.Store(t.epoch.Load()) }

// lastWorkBefore returns the last epoch, up to one that is being sealed, that may have work.
func (t *Timeline) lastWorkBefore(sealing uint64) uint64 {
	if t.Adopted || t.InUse() {
		return sealing
	}
	return min(t.lastWork.Load(), sealing)
}

// Lend says that the user's code is about to get the stream's handle.
func (t *Timeline) Lend() { t.lentOut.Inc() }

// InUse reports whether the user's code has the stream's handle.
func (t *Timeline) InUse() bool { return t.lentOut.Load() > 0 }

// TakeBack undoes Lend, and finds out whether that code left the stream capturing.
func (t *Timeline) TakeBack() {
	t.NoteWork()
	if !t.Exposed && (t.suspect.Load() || !t.surelyRunning()) {
		t.Recheck()
	}
	t.lentOut.Dec()
}

func (t *Timeline) surelyRunning() bool {
	capturing, err := t.Capturing()
	return err == nil && !capturing
}

// Suspect reports whether the stream was capturing when we last asked after a Do.
func (t *Timeline) Suspect() bool { return t.suspect.Load() }

// Recheck asks the driver again. It does so under the lock, so that the last answer is
// the one that stays.
func (t *Timeline) Recheck() {
	t.mu.Lock()
	defer t.mu.Unlock()
	suspect := !t.surelyRunning()
	switch changed := t.suspect.Swap(suspect) != suspect && t.slow != nil; {
	case changed && suspect:
		t.slow.Inc()
	case changed:
		t.slow.Dec()
	}
}

// CountSuspicionIn makes a new timeline keep a counter 1 higher while Suspect is true.
func (t *Timeline) CountSuspicionIn(counter *atomic.Uint64) { t.slow = counter }

// MayBeCapturing reports whether it takes a driver call to rule out a capture.
func (t *Timeline) MayBeCapturing() bool {
	// TakeBack sets suspect before it stops counting as a use, so they are read in the other order.
	return t.Exposed || t.InUse() || t.suspect.Load() || t.device.Capturing()
}

// Capturing asks the driver whether the stream is part of a capture.
func (t *Timeline) Capturing() (bool, error) {
	if t.absent() {
		return false, nil
	}
	d := t.device
	// A stream that is not a default one names its own context, and setting the
	// thread up would cost several times this call.
	if t.Raw > cuda.StreamPerThread {
		if status, err := d.Driver.StreamIsCapturing(t.Raw); err == nil {
			return status != cuda.CaptureNone, nil
		}
	}
	status, err := Call(d, func() (cuda.CaptureStatus, error) { return d.Driver.StreamIsCapturing(t.Raw) })
	return status != cuda.CaptureNone, err
}

// Identify asks the driver for a stream's id, unless it is capturing: that would break the capture.
func (d *Device) Identify(raw cuda.Stream) (id uint64, capturing bool, err error) {
	err = d.Do(func() error {
		status, err := d.Driver.StreamIsCapturing(raw)
		if capturing = status != cuda.CaptureNone; capturing || err != nil {
			return err
		}
		id, err = d.Driver.StreamGetID(raw)
		return err
	})
	return id, capturing, err
}

// CaptureInfo asks the driver which capture a stream is in. No other thread may be ending that capture.
func (d *Device) CaptureInfo(raw cuda.Stream) (cuda.CaptureInfo, error) {
	if raw > cuda.StreamPerThread && d.Err() == nil { // as in Capturing
		if info, err := d.Driver.StreamGetCaptureInfo(raw, nil); err == nil {
			return info, nil
		}
	}
	return Call(d, func() (cuda.CaptureInfo, error) { return d.Driver.StreamGetCaptureInfo(raw, nil) })
}

// checkRunning comes before we put anything on the stream. It asks about every adopted stream,
// whatever was promised: a runtime cannot keep its users from capturing by CUDA's own calls.
func (t *Timeline) checkRunning() error {
	if !t.Adopted && !t.MayBeCapturing() {
		return nil
	}
	capturing, err := t.Capturing()
	if capturing || errors.Is(err, cuda.ErrCaptureImplicit) {
		return fault.ErrCapturing
	}
	return err
}

// Launch queues a graph. The call breaks no capture in any mode, and a stream that is not
// a default one names its own context. So unless the thread has another context, this
// skips the set-up, which would cost a microsecond.
func (t *Timeline) Launch(exec cuda.GraphExec) error {
	d := t.device
	launch := func() error { return d.Driver.GraphLaunch(exec, t.Raw) }
	defer t.NoteWork()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if t.Raw > cuda.StreamPerThread && d.Err() == nil {
		if current, err := d.Driver.CtxGetCurrent(); err == nil && (current == 0 || current == d.Context) {
			// cuda.h lets a driver insist on a current context.
			if err := launch(); current != 0 || !errors.Is(err, cuda.ErrInvalidContext) {
				return d.observe(err)
			}
		}
	}
	return d.Do(launch)
}
