//go:build linux

package service

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/stream/lease"
)

// The driver gives a destroyed stream's handle to the next new stream, while the old one's work
// may still be queued. So a fleeting stream is known by its id, which is never reused.

// mostFleeting bounds the fleeting streams that a device remembers. We never hear of their ends.
const mostFleeting = 256

// A fleetingKey is a place in a device's table, for one stream at a time.
type fleetingKey struct {
	raw        cuda.Stream
	thread     uint64 // the id of a per-thread default stream, since all have one handle
	undeclared bool
}

// identify asks the driver for a stream's id, unless it is capturing: that would break the capture.
func (d *device) identify(raw cuda.Stream) (id uint64, capturing bool, err error) {
	err = d.Do(func() error {
		status, err := d.Driver().StreamIsCapturing(raw)
		if capturing = status != cuda.CaptureNone; capturing || err != nil {
			return err
		}
		id, err = d.Driver().StreamGetID(raw)
		return err
	})
	return id, capturing, err
}

// visitFleeting is visit for a fleeting stream.
func (d *device) visitFleeting(on Stream) (*stream, error) {
	id, capturing, err := d.identify(on.raw())
	switch {
	case err != nil:
		return nil, err
	case capturing:
		return d.visitCapturing(on)
	}
	d.endUnannounced(on.raw())
	key := fleetingKey{raw: on.raw(), undeclared: on.undeclared()}
	if key.raw == cuda.StreamPerThread {
		key.thread = id
	}
	st := d.fleeting[key]
	if st == nil || st.id != id {
		if st, err = d.addFleeting(key, on); err != nil {
			return nil, err
		}
		st.id = id
	}
	d.visits++
	st.lastVisit = d.visits
	return st.enter(), nil
}

// addFleeting puts a new stream in the table. The stream that had its place is gone. If
// there was none and the table is full, it forgets the stream that has long been idle.
func (d *device) addFleeting(key fleetingKey, on Stream) (*stream, error) {
	old := key
	if d.fleeting[key] == nil && len(d.fleeting) >= mostFleeting {
		oldest := d.visits
		for other, st := range d.fleeting {
			if st.lastVisit < oldest && st.visitors.Load() == 0 {
				old, oldest = other, st.lastVisit
			}
		}
	}
	if gone := d.fleeting[old]; gone != nil {
		if err := gone.lease.Release(); err != nil {
			return nil, err
		}
		delete(d.fleeting, old)
	}
	st, err := d.newFleeting(on)
	if err == nil {
		d.fleeting[key] = st
	}
	return st, err
}

func (d *device) newFleeting(on Stream) (*stream, error) {
	if err := d.heap.Leases.CheckContext(on.raw()); err != nil {
		return nil, err
	}
	adopted, err := d.heap.AdoptFleeting(on.raw(), lease.Options{Undeclared: on.undeclared()})
	if err != nil {
		return nil, err
	}
	return &stream{raw: on.raw(), lease: adopted, undeclared: on.undeclared(), fleeting: true}, nil
}

// visitCapturing is visit for a fleeting stream that is capturing, and so will not give its id.
func (d *device) visitCapturing(on Stream) (*stream, error) {
	raw := on.raw()
	switch {
	case !d.heap.Device.Capturing() || raw == cuda.StreamPerThread:
		return nil, alloc.ErrForeignCapture
	case d.inCapture[raw] != nil:
		return d.inCapture[raw].enter(), nil
	case d.streams[raw] != nil:
		return d.streams[raw], nil
	}
	st, err := d.newFleeting(on)
	if err != nil {
		return nil, err
	}
	if _, err := st.enter().lease.Route(); err != nil {
		st.leave()
		return nil, errors.Join(err, st.lease.Release())
	}
	st.anonymous = true
	d.keepForCapture(st)
	return st, nil
}

// visitToCapture is visit for the announcement of a capture, which may have begun already.
func (d *device) visitToCapture(on Stream) (*stream, error) {
	if on.Handle == cuda.StreamPerThread {
		return nil, fmt.Errorf("%w: announcing a capture of the per-thread default stream", alloc.ErrUnsupported)
	}
	st, err := d.visit(on)
	if !errors.Is(err, alloc.ErrForeignCapture) {
		return st, err
	}
	if st, err = d.newFleeting(on); err != nil {
		return nil, err
	}
	st.anonymous = true
	d.keepForCapture(st)
	return st.enter(), nil
}

// keepForCapture makes a visit last until no capture is open. A stream cannot be destroyed in the
// middle of a capture, and the allocator must be able to ask it where the capture stands.
func (d *device) keepForCapture(st *stream) {
	if st.fleeting && d.inCapture[st.raw] == nil {
		d.inCapture[st.raw] = st.enter()
	}
}

// leaveCaptureStreams undoes keepForCapture, once no capture is open.
func (d *device) leaveCaptureStreams() (err error) {
	if d.heap.Device.Capturing() {
		return nil
	}
	for _, raw := range slices.Sorted(maps.Keys(d.inCapture)) {
		st := d.inCapture[raw]
		delete(d.inCapture, raw)
		st.leave()
		if st.anonymous {
			err = errors.Join(err, st.lease.Release())
		}
	}
	return err
}

// enter begins a call on the stream. A per-thread default stream gets no visit, in which other
// threads could use its handle.
func (st *stream) enter() *stream {
	if st.visitors.Inc(); st.raw != cuda.StreamPerThread {
		st.lease.Entry().Line.BeginVisit()
	}
	return st
}

// leave ends a call that visit has begun. It needs no lock.
func (st *stream) leave() {
	if st == nil || !st.fleeting {
		return
	}
	if st.raw != cuda.StreamPerThread {
		st.lease.Entry().Line.EndVisit()
	}
	st.visitors.Dec()
}
