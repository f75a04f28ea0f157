//go:build linux

package service

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/stream/lease"
)

// A fleeting stream is a stream that its owner may destroy without telling us. The allocator may therefore use
// its handle only during a visit: the time in which a call that names the stream is running.
//
// The driver gives a destroyed stream's handle to the next new stream, while the old stream's work may still be
// queued. So we tell fleeting streams apart by the driver's stream id, which is never reused.

// mostFleeting bounds how many fleeting streams a device remembers, since we are never told when one is
// destroyed.
const mostFleeting = 256

// A fleetingKey names an entry in a device's table of fleeting streams. When the driver reuses a handle, the
// new stream takes over the entry.
type fleetingKey struct {
	raw        cuda.Stream
	thread     uint64 // the stream's id if it is a per-thread default stream, since those all have one handle
	undeclared bool
}

// visitFleeting is visit for a fleeting stream.
func (d *device) visitFleeting(on Stream) (*stream, error) {
	id, capturing, err := d.heap.Device.Identify(on.raw())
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

// addFleeting puts a new stream in the table. If the key has an entry already, that entry's stream has been
// destroyed, and is released. Otherwise, if the table is full, the stream that has been idle longest is
// released.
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

// An openCapture is a capture that C has announced or is recording. It keeps a visit open on each fleeting
// stream in kept, so that the allocator can ask the driver about the capture at any time. That is safe because
// a stream cannot be destroyed in the middle of a capture.
type openCapture struct {
	origin cuda.Stream
	kept   []*stream
}

func (d *device) openCapture(origin cuda.Stream) *openCapture {
	c := &openCapture{origin: origin}
	d.captures = append(d.captures, c)
	return c
}

func (d *device) closeCapture(c *openCapture) (err error) {
	d.captures = slices.DeleteFunc(d.captures, func(other *openCapture) bool { return other == c })
	for _, st := range c.kept {
		if st.leave(); st.anonymous {
			err = errors.Join(err, st.lease.Release())
		}
	}
	return err
}

// visitCapturing is visit for a fleeting stream that is capturing, whose id the driver will not give. The
// capture must be an openCapture, since we would not be told when any other capture ends.
func (d *device) visitCapturing(on Stream) (*stream, error) {
	raw := on.raw()
	if len(d.captures) == 0 || raw == cuda.StreamPerThread {
		return nil, alloc.ErrForeignCapture
	}
	for _, c := range d.captures {
		if i := slices.IndexFunc(c.kept, func(st *stream) bool { return st.raw == raw }); i >= 0 {
			return c.kept[i].enter(), nil
		}
	}
	if st := d.streams[raw]; st != nil {
		return st, nil
	}
	own, err := d.heap.Device.CaptureInfo(raw)
	if err != nil {
		return nil, err
	}
	origin, err := (*core.Allocator)(d.Allocator).Graphs().OriginOf(own.ID, raw)
	if err != nil {
		return nil, err
	}
	if i := slices.IndexFunc(d.captures, func(c *openCapture) bool { return c.origin == origin }); i >= 0 {
		return d.visitAnonymous(on, d.captures[i])
	}
	return nil, alloc.ErrForeignCapture
}

// visitAnonymous adopts and visits a capturing stream whose id is unknown. The stream is released when capture
// c ends.
func (d *device) visitAnonymous(on Stream, c *openCapture) (*stream, error) {
	st, err := d.newFleeting(on)
	if err != nil {
		return nil, err
	}
	st.anonymous, c.kept = true, append(c.kept, st.enter())
	return st.enter(), nil
}

// visitToCapture is visit for BeginCapture, and also returns the new openCapture. The driver's capture may have
// begun already.
func (d *device) visitToCapture(on Stream) (*stream, *openCapture, error) {
	if on.Handle == cuda.StreamPerThread {
		return nil, nil, fmt.Errorf("%w: announcing a capture of the per-thread default stream", alloc.ErrUnsupported)
	}
	st, err := d.visit(on)
	c := d.openCapture(on.raw())
	if errors.Is(err, alloc.ErrForeignCapture) {
		st, err = d.visitAnonymous(on, c)
	} else if err == nil && st.fleeting {
		c.kept = append(c.kept, st.enter())
	}
	if err != nil {
		return nil, nil, errors.Join(err, d.closeCapture(c))
	}
	return st, c, nil
}

// enter begins a visit. The timeline of a per-thread default stream is not told, because other threads could
// then use the handle, which means a different stream on each thread.
func (st *stream) enter() *stream {
	if st.visitors.Inc(); st.raw != cuda.StreamPerThread {
		st.lease.Entry().Line.BeginVisit()
	}
	return st
}

// leave ends a visit. It does nothing for a nil or non-fleeting stream, and needs no lock.
func (st *stream) leave() {
	if st == nil || !st.fleeting {
		return
	}
	if st.raw != cuda.StreamPerThread {
		st.lease.Entry().Line.EndVisit()
	}
	st.visitors.Dec()
}
