//go:build linux

package service

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/core"
	graphs "github.com/gpumem/gpumem/internal/graph"
)

// An unannounced is a capture that began without a call of capture_begin. We discover it when a stream with
// undeclared uses turns out to be capturing. Programs that capture in this way expect memory that is freed
// during the capture to stay with its stream, so that the graph's launches can use it. We therefore give the
// capture its own pools, which stay open until the driver has destroyed the graph.
type unannounced struct {
	device  *device
	driver  uint64                  // the driver's number for the capture
	pools   map[*pool]*graphs.Pool  // the capture's own pools, by the pool that each replaces; nil is the default pool
	streams map[cuda.Stream]*stream // never visited, so the allocator never uses their handles
	origin  cuda.Stream             // the first stream that we saw in the capture
	// anchored lists the devices whose buffers the graph may use, and whose freed memory must therefore stay with
	// its stream. That is every open device, since any may become a peer before the capture ends.
	anchored []*device
}

// joinUnannounced finds or starts tracking the capture that a stream is in. It returns the capture, and the
// record that represents the stream during that capture.
func (d *device) joinUnannounced(on Stream) (*stream, *unannounced, error) {
	info, err := d.heap.Device.CaptureInfo(on.raw())
	if err == nil && info.Status != cuda.CaptureActive {
		err = fmt.Errorf("gpumem: the stream's capture is broken: %w", cuda.ErrCaptureInvalidated)
	}
	u := d.unannounced[info.ID]
	if err == nil && u == nil {
		u, err = d.addUnannounced(on, info)
	}
	if err != nil {
		return nil, nil, err
	}
	if u.streams[on.raw()] == nil {
		st, err := d.newFleeting(on)
		if err != nil {
			return nil, nil, err
		}
		st.fleeting, u.streams[on.raw()] = false, st
	}
	if !on.fleeting() { // the stream is not fleeting, so the allocator can itself ask whether it is capturing
		d.endUnannounced(on.raw())
	}
	return u.streams[on.raw()], u, nil
}

func (d *device) addUnannounced(on Stream, info cuda.CaptureInfo) (*unannounced, error) {
	u := &unannounced{device: d, driver: info.ID, pools: map[*pool]*graphs.Pool{}, streams: map[cuda.Stream]*stream{}, origin: on.raw()}
	err := d.Do(func() error {
		object, err := d.Driver().UserObjectCreate(func() { d.soon(func() error { return u.close(false) }) })
		if err != nil {
			return err
		}
		if err := d.Driver().GraphRetainUserObject(info.Graph, object); err != nil {
			return errors.Join(err, d.Driver().UserObjectRelease(object))
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("gpumem: follow a graph that is being captured: %w", err)
	}
	d.unannounced[info.ID], d.maybeOpen[u] = u, struct{}{}
	d.heap.Device.NoteCapture(1)
	d.shelves.Reset() // only a call that enters Go can tell us that the capture has ended
	u.anchored = slices.Collect(d.service.inUse)
	for _, other := range u.anchored {
		other.heap.Anchor(1)
	}
	return u, nil
}

// poolFor returns the pool that serves the capture in place of named, or of the default pool if named is nil.
func (u *unannounced) poolFor(named *pool) (source *graphs.Pool, err error) {
	err = u.device.locked(func() error {
		if u.pools[named] == nil {
			made, err := capture.NewPool(u.device.Allocator, "captured graph", capture.CallerOrdered(), named.countIn)
			if err != nil {
				return err
			}
			u.pools[named] = (*graphs.Pool)(made)
			// The core does not see this capture, so the pool must be told to keep its mappings and to reuse freed
			// memory at once.
			inCore := u.pools[named].Handle().Pool()
			inCore.KeepMappings()
			inCore.SetRecycling(true)
		}
		source = u.pools[named]
		return nil
	})
	return source, err
}

// endUnannounced is called for a stream that is not capturing, and marks the captures first seen on it as
// ended. That is the only way to learn that a capture has ended while its graph still lives.
//
// It does not work for a per-thread default stream, whose handle is the same on every thread. A capture there
// counts as open for as long as its graph lives.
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
		for _, p := range u.pools {
			p.Handle().Pool().SetRecycling(false)
		}
	}
}

// close closes the capture's pools and releases its streams. A second call does nothing. running says that the
// graph may still be running. If it is false, the driver has destroyed the graph.
func (u *unannounced) close(running bool) (err error) {
	if u.device.unannounced[u.driver] != u {
		return nil
	}
	u.ended()
	delete(u.device.unannounced, u.driver)
	for _, other := range u.anchored {
		other.heap.Anchor(-1)
	}
	for _, p := range u.pools {
		if running {
			err = errors.Join(err, p.FollowWholeDevice())
		}
		err = errors.Join(err, core.ClosePool(p.Handle()))
	}
	for _, st := range u.streams {
		err = errors.Join(err, st.lease.Release())
	}
	return err
}
