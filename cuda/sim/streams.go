package sim

import (
	"context"
	"slices"
	"time"

	"github.com/gpumem/gpumem/cuda"
)

type stream struct {
	handle    cuda.Stream
	id        uint64 // 0 until it is asked for
	device    *device
	priority  int
	blocking  bool // it synchronizes with the legacy stream
	destroyed bool

	queue    []entry
	finished int // entries that have left the queue
	polls    int // queries since one found it finished

	lane     *lane
	branches []*lane // for the side branches of graphs
	clock    clock   // what its next work follows in other lanes

	capture *capture
	tips    []edge // what its next captured node follows

	nextLaunch LaunchAttributes
}

type event struct {
	device   *device
	recorded bool
	point    point
	polls    int      // queries since it was recorded
	capture  *capture // set if its last record was captured
	tips     []edge
}

func (d *Driver) newStream(dev *device, handle cuda.Stream, blocking bool) *stream {
	s := &stream{handle: handle, device: dev, blocking: blocking, lane: d.newLane()}
	s.await(dev.barrier)
	dev.streams = append(dev.streams, s)
	return s
}

// forgetDestroyed drops destroyed streams that the host has seen finish.
func (dev *device) forgetDestroyed() {
	dev.streams = slices.DeleteFunc(dev.streams, func(s *stream) bool {
		return s.destroyed && len(s.queue) == 0 &&
			!slices.ContainsFunc(s.point().clock, func(e *epoch) bool { return e.seen == 0 })
	})
}

// stream resolves a handle. Only the default streams need a current context.
func (d *Driver) stream(handle cuda.Stream) (*stream, error) {
	if handle > cuda.StreamPerThread {
		s, err := lookUp(d.streams, handle, cuda.ErrInvalidHandle)
		if err != nil {
			if d.destroyed[handle] {
				d.report(ErrDestroyedStream, "stream %#x", uintptr(handle))
			}
			return nil, err
		}
		return s, s.device.alive()
	}
	tid := threadID()
	dev, err := d.current(tid)
	if err != nil {
		return nil, err
	}
	if handle != cuda.StreamPerThread {
		return dev.legacy, nil
	}
	if dev.perThread[tid] == nil {
		dev.perThread[tid] = d.newStream(dev, handle, true)
	}
	return dev.perThread[tid], nil
}

// streamInContext is stream, for calls that always need a current context.
func (d *Driver) streamInContext(handle cuda.Stream) (*stream, error) {
	if _, err := d.current(threadID()); err != nil {
		return nil, err
	}
	return d.stream(handle)
}

// prepare comes before anything is added to s. It applies the implicit order
// between the legacy stream and blocking streams, and fails if s is unusable.
func (d *Driver) prepare(s *stream) error {
	switch legacy := s.device.legacy; {
	case s.capture != nil:
		return s.capture.err()
	case s == legacy:
		if d.breakCaptures(func(c *capture) bool { return c.blocks(s) }) {
			return cuda.ErrCaptureImplicit
		}
		for _, other := range s.device.streams {
			if other.blocking {
				s.await(other.point())
			}
		}
	case s.blocking:
		s.await(legacy.point())
	}
	return nil
}

// submit enqueues a task, or captures it.
func (d *Driver) submit(s *stream, t *task) error {
	if err := d.prepare(s); err != nil {
		return err
	}
	if s.capture != nil {
		d.addNode(s, t)
	} else {
		d.push(s, []step{{t, s.newActor(t, s.lane, s.clock, d.tick())}})
	}
	return nil
}

// StreamCreateWithPriority implements [cuda.Streams].
func (d *Driver) StreamCreateWithPriority(flags cuda.StreamFlags, priority int) (cuda.Stream, error) {
	return getFrom(d, "StreamCreateWithPriority", d.current, threadID(), func(dev *device) (cuda.Stream, error) {
		if flags&^cuda.StreamNonBlocking != 0 {
			return 0, cuda.ErrInvalidValue
		}
		handle := cuda.Stream(d.newHandle())
		if last := len(d.idleHandles) - 1; last >= 0 {
			handle, d.idleHandles = d.idleHandles[last], d.idleHandles[:last]
		}
		s := d.newStream(dev, handle, flags == 0)
		s.priority = min(max(priority, greatestPriority), leastPriority)
		d.streams[handle] = s
		return handle, nil
	})
}

// StreamDestroy implements [cuda.Streams]. Queued work still runs.
func (d *Driver) StreamDestroy(handle cuda.Stream) error {
	return doTo(d, "StreamDestroy", d.stream, handle, func(s *stream) error {
		if handle <= cuda.StreamPerThread {
			return cuda.ErrInvalidHandle
		}
		if c := s.capture; c != nil && c.origin() == s {
			d.closeCapture(c)
			d.dropGraph(c.graph)
		}
		s.destroyed = true
		s.device.forgetDestroyed()
		delete(d.streams, handle)
		if d.config.ReportDestroyedStreams {
			d.destroyed[handle] = true
		} else if !d.config.UniqueStreamHandles {
			d.idleHandles = append(d.idleHandles, handle)
		}
		return nil
	})
}

// StreamGetCtx implements [cuda.Streams].
func (d *Driver) StreamGetCtx(handle cuda.Stream) (cuda.Context, error) {
	return getFrom(d, "StreamGetCtx", d.stream, handle, func(s *stream) (cuda.Context, error) { return s.device.context, nil })
}

// StreamGetPriority implements [cuda.Streams].
func (d *Driver) StreamGetPriority(handle cuda.Stream) (int, error) {
	return getFrom(d, "StreamGetPriority", d.stream, handle, func(s *stream) (int, error) { return s.priority, nil })
}

// StreamGetID implements [cuda.Streams].
func (d *Driver) StreamGetID(handle cuda.Stream) (uint64, error) {
	return getFrom(d, "StreamGetID", d.stream, handle, func(s *stream) (uint64, error) {
		if s.id == 0 {
			d.streamIDs++
			s.id = d.streamIDs
		}
		return s.id, nil
	})
}

// streamPoint returns what a query or synchronize of a stream asks about.
func (d *Driver) streamPoint(handle cuda.Stream) (point, error) {
	s, err := d.stream(handle)
	if err != nil {
		return point{}, err
	}
	if s.capture != nil {
		return point{}, s.capture.refuse(cuda.ErrCaptureUnsupported)
	}
	if s == s.device.legacy {
		if err := d.prepare(s); err != nil {
			return point{}, err
		}
	}
	return s.point(), d.checkUnsafeCall()
}

// StreamQuery implements [cuda.Streams].
func (d *Driver) StreamQuery(handle cuda.Stream) (bool, error) {
	return getFrom(d, "StreamQuery", d.streamPoint, handle, func(p point) (bool, error) { return d.poll(p, &p.stream.polls), nil })
}

// StreamSynchronize implements [cuda.Streams].
func (d *Driver) StreamSynchronize(handle cuda.Stream) error {
	return doTo(d, "StreamSynchronize", d.streamPoint, handle, d.wait)
}

// StreamWaitEvent implements [cuda.Streams].
func (d *Driver) StreamWaitEvent(handle cuda.Stream, eventHandle cuda.Event) error {
	return doTo(d, "StreamWaitEvent", d.stream, handle, func(s *stream) error {
		e, err := d.event(eventHandle)
		if err != nil {
			return err
		}
		if e.capture != nil {
			return e.capture.join(s, e.tips)
		}
		if err := d.prepare(s); err != nil {
			return err
		}
		if s.capture != nil && e.recorded {
			return s.capture.refuse(cuda.ErrCaptureIsolation)
		}
		s.await(e.point)
		return nil
	})
}

func (d *Driver) event(handle cuda.Event) (*event, error) {
	e, err := lookUp(d.events, handle, cuda.ErrInvalidHandle)
	if err != nil {
		return nil, err
	}
	return e, e.device.alive()
}

// EventCreate implements [cuda.Events].
func (d *Driver) EventCreate(cuda.EventFlags) (cuda.Event, error) {
	return getFrom(d, "EventCreate", d.current, threadID(), func(dev *device) (cuda.Event, error) {
		handle := cuda.Event(d.newHandle())
		d.events[handle] = &event{device: dev}
		return handle, nil
	})
}

// EventDestroy implements [cuda.Events].
func (d *Driver) EventDestroy(handle cuda.Event) error {
	return doTo(d, "EventDestroy", d.event, handle, func(*event) error {
		delete(d.events, handle)
		return nil
	})
}

// EventRecord implements [cuda.Events].
func (d *Driver) EventRecord(eventHandle cuda.Event, handle cuda.Stream) error {
	return doTo(d, "EventRecord", d.stream, handle, func(s *stream) error {
		e := d.events[eventHandle]
		if e == nil || e.device != s.device {
			return cuda.ErrInvalidHandle
		}
		if err := d.prepare(s); err != nil {
			return err
		}
		*e = event{device: e.device, recorded: true, capture: s.capture, tips: s.tips}
		if s.capture == nil {
			e.point = s.point()
		}
		return nil
	})
}

// eventPoint returns what a query or synchronize of an event asks about.
func (d *Driver) eventPoint(handle cuda.Event) (point, error) {
	e, err := d.event(handle)
	switch {
	case err != nil:
		return point{}, err
	case e.capture == nil:
		return e.point, d.checkUnsafeCall()
	case e.capture.ended:
		return point{}, cuda.ErrInvalidValue
	}
	return point{}, e.capture.refuse(cuda.ErrCapturedEvent)
}

// EventQuery implements [cuda.Events].
func (d *Driver) EventQuery(handle cuda.Event) (bool, error) {
	return getFrom(d, "EventQuery", d.eventPoint, handle, func(p point) (bool, error) {
		return d.poll(p, &d.events[handle].polls), nil
	})
}

// EventSynchronize implements [cuda.Events].
func (d *Driver) EventSynchronize(handle cuda.Event) error {
	return doTo(d, "EventSynchronize", d.eventPoint, handle, d.wait)
}

// Pause implements [cuda.Events]. It blocks as EventSynchronize does, and goes by that name
// in counts, hooks and failures.
func (d *Driver) Pause(ctx context.Context, handle cuda.Event, _ time.Duration) error {
	defer context.AfterFunc(ctx, func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.progress.Broadcast()
	})()
	return d.doAnywhere("EventSynchronize", func() error {
		e, err := d.event(handle) // being no CUDA call, it breaks no capture
		for err == nil && ctx.Err() == nil && !d.reach(e.point.position, true) {
			d.progress.Wait()
			err = d.sticky
		}
		return err
	})
}
