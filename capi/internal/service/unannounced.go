//go:build linux

package service

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
)

// An unannounced capture is one that we find a stream with undeclared uses in. Such a program
// expects the memory that the capture frees to stay with its stream, so that launches can use
// it. We give the capture a pool, which stays open until the driver has destroyed the graph.
type unannounced struct {
	id      ID
	device  *device
	driver  uint64 // the driver's number for the capture
	pool    *capture.Pool
	streams map[cuda.Stream]*stream // they get no visits, so the allocator never touches them
	origin  cuda.Stream             // the first that we saw in it
}

// joinUnannounced returns the pool and the stream that serve a capturing stream's allocations.
func (s *Service) joinUnannounced(d *device, on Stream) (*capture.Pool, *stream, error) {
	var info cuda.CaptureInfo
	err := d.Do(func() (err error) {
		info, err = d.Driver().StreamGetCaptureInfo(on.raw(), nil)
		return err
	})
	if err == nil && info.Status != cuda.CaptureActive {
		err = fmt.Errorf("gpumem: the stream's capture is broken: %w", cuda.ErrCaptureInvalidated)
	}
	if err != nil {
		return nil, nil, err
	}
	u := d.unannounced[info.ID]
	if u == nil {
		if u, err = s.addUnannounced(d, on, info); err != nil {
			return nil, nil, err
		}
	}
	if u.streams[on.raw()] == nil {
		st, err := d.newFleeting(on)
		if err != nil {
			return nil, nil, err
		}
		st.fleeting, u.streams[on.raw()] = false, st
	}
	return u.pool, u.streams[on.raw()], nil
}

func (s *Service) addUnannounced(d *device, on Stream, info cuda.CaptureInfo) (*unannounced, error) {
	pool, err := capture.NewPool(d.Allocator, "captured graph", capture.CallerOrdered())
	if err != nil {
		return nil, err
	}
	u := &unannounced{id: s.newID(), device: d, driver: info.ID, pool: pool, streams: map[cuda.Stream]*stream{}, origin: on.raw()}
	err = d.Do(func() error {
		object, err := d.Driver().UserObjectCreate(func() { s.GraphFinished(u.id) })
		if err != nil {
			return err
		}
		if err := d.Driver().GraphRetainUserObject(info.Graph, object); err != nil {
			return errors.Join(err, d.Driver().UserObjectRelease(object))
		}
		return nil
	})
	if err != nil {
		return nil, errors.Join(fmt.Errorf("gpumem: follow a graph that is being captured: %w", err), pool.Close())
	}
	s.unannounced[u.id], d.unannounced[info.ID], d.maybeOpen[u] = u, u, struct{}{}
	d.heap.Device.NoteCapture(1)
	return u, nil
}

// endUnannounced is told of a stream that is not capturing. That is the only way in which we
// learn of the end of a capture whose graph still lives. Another thread's per-thread default
// stream has the same handle, so there the capture counts as open for as long as its graph lives.
func (d *device) endUnannounced(raw cuda.Stream) {
	for u := range d.maybeOpen {
		if u.origin == raw && raw != cuda.StreamPerThread {
			u.ended()
		}
	}
}

func (u *unannounced) ended() {
	if _, open := u.device.maybeOpen[u]; open {
		delete(u.device.maybeOpen, u)
		u.device.heap.Device.NoteCapture(-1)
	}
}

// closeUnannounced gives up the pool of a graph that is gone.
func (s *Service) closeUnannounced(u *unannounced) error {
	u.ended()
	delete(s.unannounced, u.id)
	delete(u.device.unannounced, u.driver)
	err := u.pool.Close()
	for _, st := range u.streams {
		err = errors.Join(err, st.lease.Release())
	}
	return err
}
