package timeline

import (
	"errors"
	"runtime"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
)

// This file tracks whether a stream may have been given work, or may be capturing, so that we
// seldom need to ask the driver. User code gets the handle of one of our own streams only inside
// the stream's Do method, which calls Lend and TakeBack. Between two calls of Do, the user can
// neither queue work on the stream nor begin to capture it.

// NoteWork says that the stream has been given work, or is about to be.
func (t *Timeline) NoteWork() { t.lastWork.Store(t.epoch.Load()) }

// lastWorkBefore returns the last epoch, no later than sealing, in which the stream may have got work.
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

// TakeBack undoes Lend, and checks whether the user's code left the stream capturing.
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

// Suspect reports whether the user's code left the stream capturing, as of the last TakeBack or Recheck.
func (t *Timeline) Suspect() bool { return t.suspect.Load() }

// Recheck asks the driver whether the stream is capturing, and updates Suspect. It holds the lock
// while it asks, so that an older answer cannot overwrite a newer one.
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

// MayBeCapturing reports whether the stream might be capturing, so that only the driver can tell.
func (t *Timeline) MayBeCapturing() bool {
	// TakeBack sets suspect before it lowers lentOut, so InUse must be read before suspect.
	return t.Exposed || t.InUse() || t.suspect.Load() || t.device.Capturing()
}

// Capturing asks the driver whether the stream is part of a capture.
func (t *Timeline) Capturing() (bool, error) {
	if t.absent() {
		return false, nil
	}
	d := t.device
	// For a stream other than the default ones, the driver finds the context from the handle. So
	// skip setting up the thread, which would cost several times as much as the query.
	if t.Raw > cuda.StreamPerThread {
		if status, err := d.Driver.StreamIsCapturing(t.Raw); err == nil {
			return status != cuda.CaptureNone, nil
		}
	}
	status, err := Call(d, func() (cuda.CaptureStatus, error) { return d.Driver.StreamIsCapturing(t.Raw) })
	return status != cuda.CaptureNone, err
}

// Identify asks the driver for a stream's id. It does not ask if the stream is capturing, because
// the query would break the capture.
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

// checkRunning returns ErrCapturing if the stream is capturing. We call it before we queue anything
// on the stream. It asks the driver about every adopted stream, even one that is not Exposed,
// because a runtime cannot keep its users from starting a capture through CUDA directly.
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

// Launch queues a graph on the stream. It skips Do's set-up of the thread where it can, which saves a
// microsecond. The set-up is needed only for a default stream or when another context is current: a launch
// breaks no capture in any mode, and the driver finds any other stream's context from its handle.
func (t *Timeline) Launch(exec cuda.GraphExec) error {
	d := t.device
	launch := func() error { return d.Driver.GraphLaunch(exec, t.Raw) }
	defer t.NoteWork()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if t.Raw > cuda.StreamPerThread && d.Err() == nil {
		if current, err := d.Driver.CtxGetCurrent(); err == nil && (current == 0 || current == d.Context) {
			// cuda.h allows a driver to require a current context. If it does, retry inside Do.
			if err := launch(); current != 0 || !errors.Is(err, cuda.ErrInvalidContext) {
				return d.observe(err)
			}
		}
	}
	return d.Do(launch)
}
