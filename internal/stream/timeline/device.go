// Package timeline tracks which work on a device has finished, and orders one stream after another,
// both for running streams and inside a capture.
//
// A [Timeline] divides a stream's work into numbered stretches called epochs. A [Fence] is the end
// of an epoch, and has passed once all work up to there has finished. Taking a fence needs no
// driver call. Only when someone asks about the fence is its epoch sealed, by recording a CUDA
// event on the stream. A sealed epoch with its event is called a mark.
//
// Two kinds of timeline do not stand for a running stream. A lane is a stream's part in a capture
// (lane.go). The whole device's timeline covers all work, even on streams that we do not know (whole.go).
package timeline

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/snapshot"
)

// Device is a CUDA context, with the timelines of its streams. The allocator makes all of its
// driver calls through a Device.
type Device struct {
	Driver  cuda.Driver
	Context cuda.Context
	Ordinal cuda.Device
	Log     *slog.Logger
	// Failed is closed when the device fails.
	Failed chan struct{}
	Properties
	retained []cuda.Device // the devices whose primary contexts we hold; appended to under mu

	// alerts counts the reasons why no call may take its fast path. Cache hits
	// read it and never write it, so it has a cache line to itself.
	_      [64]byte
	alerts atomic.Int32
	_      [64]byte

	whole    wholeDevice
	captures atomic.Int32
	watchers atomic.Int32 // see Watched
	failure  atomic.Error
	closed   atomic.Bool

	mu         sync.Mutex // a leaf; guards the fields below
	access     []cuda.Device
	events     []cuda.Event
	lines      map[*Timeline]struct{} // the timelines of the streams that are not retired
	unseenWork bool                   // see ExpectUnseenWork
	retired    []*Timeline
	nextCheck  int // the length at which retired is next pruned
}

// NewDevice returns a device that is not connected yet. If ctx is 0, it will take the primary context.
func NewDevice(driver cuda.Driver, ordinal cuda.Device, ctx cuda.Context, log *slog.Logger) *Device {
	d := &Device{Driver: driver, Context: ctx, Ordinal: ordinal, Log: log, Failed: make(chan struct{}), lines: map[*Timeline]struct{}{}}
	d.whole.Timeline = d.newTimeline(snapshot.NoStream, 0)
	return d
}

// Calm reports whether calls may take their fast paths.
func (d *Device) Calm() bool { return d.alerts.Load() == 0 }

// Alert permanently sends every call to its slow path.
func (d *Device) Alert() { d.alerts.Inc() }

// Err returns why the device cannot be used any more, or nil.
func (d *Device) Err() error {
	if d.closed.Load() {
		return fault.ErrClosed
	}
	return d.failure.Load()
}

// Do runs f on a thread that is set up for driver calls.
func (d *Device) Do(f func() error) error {
	if err := d.Err(); err != nil {
		return err
	}
	return d.doIn(d.Context, f)
}

// Call is [Device.Do] for a function that has a result.
func Call[T any](d *Device, f func() (T, error)) (result T, err error) {
	err = d.Do(func() (err error) {
		result, err = f()
		return err
	})
	return result, err
}

func (d *Device) doIn(ctx cuda.Context, f func() error) error {
	thread, err := cuda.Enter(d.Driver, ctx)
	if err == nil {
		defer d.leave(thread)
		err = f()
	}
	return d.observe(err)
}

func (d *Device) observe(err error) error {
	if Sticky(err) {
		d.fail(err)
	}
	return err
}

// Sticky reports whether err has left the context unusable, and its work dead.
func Sticky(err error) bool {
	result, ok := errors.AsType[cuda.Result](err)
	return ok && result.Sticky()
}

// leave restores the thread's CUDA state, and only logs a failure. The driver calls have been made
// by then, and a caller that got an error would leak whatever they created.
func (d *Device) leave(thread cuda.Thread) {
	if err := thread.Leave(); err != nil {
		d.Log.Error("gpumem: cannot restore the thread's CUDA state", "error", err)
	}
}

// Undo runs one driver call that releases a resource, and tries it a second time if it fails. The
// allocator's records have already dropped the resource. So a second failure marks the device as
// failed, rather than leave the records and the driver in disagreement.
func (d *Device) Undo(f func() error) {
	if d.doIn(d.Context, f) == nil {
		return
	}
	if err := d.doIn(d.Context, f); err != nil {
		d.fail(err)
	}
}

// UndoAll is Undo for each of calls.
func (d *Device) UndoAll(calls []func() error) {
	for _, call := range calls {
		d.Undo(call)
	}
}

func (d *Device) fail(err error) {
	if d.failure.CompareAndSwap(nil, fmt.Errorf("gpumem: the device has failed: %w", err)) {
		d.alerts.Inc()
		close(d.Failed)
	}
}

// Failure returns the error that ended the device's use, or nil.
func (d *Device) Failure() error { return d.failure.Load() }

// CountCapture adds delta to the number of open captures that any stream might join. A positive
// delta is allowed only between [Device.ExpectCapture] and its done.
func (d *Device) CountCapture(delta int32) {
	d.NoteCapture(delta)
	d.captures.Add(delta)
	d.countWatchers()
}

// Capturing reports whether a capture that any stream might join is open.
func (d *Device) Capturing() bool { return d.captures.Load() > 0 }

// record returns an event recorded on s. The caller is inside Do.
func (d *Device) record(s cuda.Stream) (cuda.Event, error) {
	return d.recordBy(func(event cuda.Event) error { return d.Driver.EventRecord(event, s) })
}

func (d *Device) recordBy(record func(cuda.Event) error) (event cuda.Event, err error) {
	d.mu.Lock()
	if n := len(d.events); n > 0 {
		event, d.events = d.events[n-1], d.events[:n-1]
	}
	d.mu.Unlock()
	if event == 0 {
		if event, err = d.Driver.EventCreate(cuda.EventDisableTiming); err != nil {
			return 0, err
		}
	}
	if err := record(event); err != nil {
		d.recycle(event)
		return 0, err
	}
	return event, nil
}

func (d *Device) recycle(event cuda.Event) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.events = append(d.events, event)
}

// Retire takes over a frozen timeline whose stream is going away. The device recycles the
// timeline's events once its work has finished.
func (d *Device) Retire(t *Timeline) {
	t.SetRetired(true)
	t.forgetWaits()
	var unchecked []*Timeline
	d.mu.Lock()
	delete(d.lines, t)
	d.retired = append(d.retired, t)
	// A check polls every retired timeline. So when there are many, the next check waits until
	// their number has doubled.
	const few = 8
	if len(d.retired) <= few || len(d.retired) >= d.nextCheck {
		unchecked = slices.Clone(d.retired)
	}
	d.mu.Unlock()
	if unchecked == nil {
		return
	}
	spent := map[*Timeline]bool{}
	for _, line := range unchecked {
		spent[line] = line.Now().Finished() || line.Fleeting && !line.hasMarks()
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.retired = slices.DeleteFunc(d.retired, func(line *Timeline) bool { return spent[line] })
	d.nextCheck = 2 * len(d.retired)
}

// Fences returns a fence after each stream's work so far, sorted by stream. It includes retired
// streams whose work may be unfinished. It leaves out fleeting streams, since we cannot record an
// event on them at will.
func (d *Device) Fences() (fences Fences) {
	for _, t := range d.allLines() {
		if !t.Fleeting {
			fences = append(fences, t.Now())
		}
	}
	fences.Sort()
	return fences
}

func (d *Device) allLines() []*Timeline {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.AppendSeq(slices.Clone(d.retired), maps.Keys(d.lines))
}

// Close refuses further calls other than Undo, and destroys the events of every timeline.
func (d *Device) Close() {
	d.closed.Store(true)
	for _, t := range append(d.allLines(), d.whole.Timeline) {
		t.Abandon(true)
	}
	d.mu.Lock()
	events := d.events
	d.events, d.retired = nil, nil
	d.mu.Unlock()
	for _, event := range events {
		d.Undo(func() error { return d.Driver.EventDestroy(event) })
	}
}
