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

// An unannounced capture is one that we find a stream with undeclared uses in. Such a program
// expects the memory that the capture frees to stay with its stream, so that launches can use
// it. We give the capture pools, which stay open until the driver has destroyed the graph.
type unannounced struct {
	device  *device
	driver  uint64                  // the driver's number for the capture
	pools   map[*pool]*graphs.Pool  // by the pool that each stands in for, or nil
	streams map[cuda.Stream]*stream // they get no visits, so the allocator never touches them
	origin  cuda.Stream             // the first that we saw in it
	// anchored are the devices whose buffers the graph may use. Any may become a peer before the capture ends.
	anchored []*device
}

// joinUnannounced returns the capture that a stream is in, and the stream that stands in for it there.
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
	if !on.fleeting() { // the allocator can ask this stream itself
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
	d.shelves.Reset() // we learn of its end only from a call that enters Go
	u.anchored = slices.Collect(d.service.inUse)
	for _, other := range u.anchored {
		other.heap.Anchor(1)
	}
	return u, nil
}

// poolFor returns the pool that serves the capture in place of a named one, or of the default pool.
func (u *unannounced) poolFor(named *pool) (source *graphs.Pool, err error) {
	err = u.device.locked(func() error {
		if u.pools[named] == nil {
			made, err := capture.NewPool(u.device.Allocator, "captured graph", capture.CallerOrdered(), named.countIn)
			if err != nil {
				return err
			}
			u.pools[named] = (*graphs.Pool)(made)
			inCore := u.pools[named].Handle().Pool() // which does not see this capture
			inCore.KeepMappings()
			inCore.SetRecycling(true)
		}
		source = u.pools[named]
		return nil
	})
	return source, err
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
		for _, p := range u.pools {
			p.Handle().Pool().SetRecycling(false)
		}
	}
}

// close gives up the pools, once. Unless the graph may still be running, the driver has destroyed it.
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
