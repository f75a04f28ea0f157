package graph

import (
	"context"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/stream/lease"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// A part is one stream's share of a capture. The set's lock guards it.
type part struct {
	capture *Capture
	stream  *lease.Stream
	lane    *timeline.Timeline // the order of the work that the stream adds to the graph
	caches  []*heap.Cache      // in the window, plain, or one of each
	froze   bool               // the capture froze the stream's own timeline
}

// partOf returns a stream's part, adding one if need be.
func (c *Capture) partOf(stream *lease.Stream) *part {
	i := slices.IndexFunc(c.parts, func(p *part) bool { return p.stream == stream })
	if i < 0 {
		i, c.parts = len(c.parts), append(c.parts, &part{capture: c, stream: stream, lane: stream.Line.NewLane()})
	}
	return c.parts[i]
}

// freeze seals the stream's earlier work, since no event can be recorded on it while it captures.
func (p *part) freeze() error {
	err := p.stream.Line.Freeze()
	p.froze = err == nil
	return err
}

// join routes the stream's calls to the part, so that Route need not ask the driver.
func (p *part) join() {
	if joined := p.capture.set.joined; joined[p.stream] == nil {
		joined[p.stream] = p
		p.stream.CountCapture(1)
	}
}

// leave undoes join and freeze.
func (p *part) leave() {
	if joined := p.capture.set.joined; joined[p.stream] == p {
		delete(joined, p.stream)
		p.stream.CountCapture(-1)
	}
	if p.froze {
		p.froze = false
		p.stream.Line.Thaw()
	}
}

// Cache implements [heap.Part]. It makes the cache on first use.
func (p *part) Cache(plain bool) (cache *heap.Cache, err error) {
	c := p.capture
	p.ReadNodes()
	plain = plain || c.pool.Plain
	find := func() error {
		return c.whileOpen(func() error {
			if i := slices.IndexFunc(p.caches, func(other *heap.Cache) bool { return other.Whole == plain }); i >= 0 {
				cache = p.caches[i]
			}
			return nil
		})
	}
	if err := find(); err != nil || cache != nil {
		return cache, err
	}
	if c.role == heap.CallerOrdered {
		return p.streamCache(plain)
	}
	err = c.withHeap(func(st *heap.State) error {
		if err := find(); err != nil || cache != nil {
			return err
		}
		backing, err := c.backing(st, plain)
		if err == nil {
			cache = c.addCache(st, backing, p.lane)
			c.set.locked(func() { p.caches = append(p.caches, cache) })
		}
		return err
	})
	return cache, err
}

// Context implements [heap.Part].
func (p *part) Context() context.Context { return p.capture.ctx }

// Use implements [heap.Part].
func (p *part) Use(b heap.Buffer) error {
	c := p.capture
	p.ReadNodes()
	return c.onAnyBuffer(b, func(cache *heap.Cache, i blocks.Index) error {
		switch {
		case c.owns(cache):
			return cache.Use(i, p.lane)
		case !cache.Pool.Awake():
			return fault.ErrAsleep
		case c.shares(cache):
			return p.useShared(cache, i)
		}
		return c.keep(cache, i)
	})
}

// Route implements [heap.Captures].
func (s *Set) Route(stream *lease.Stream) (heap.Part, error) {
	var p *part
	var announced bool
	if s.heap.Device.Capturing() {
		s.locked(func() { p, announced = s.joined[stream], s.announced(stream) })
	}
	if p != nil {
		return p, nil
	}
	if !announced { // an announced stream is most likely capturing, so one query in discover is enough
		if capturing, err := stream.Line.Capturing(); !capturing {
			return nil, err
		}
	}
	return s.discover(stream)
}

// discover finds the capture that a stream has joined by raw driver calls.
func (s *Set) discover(stream *lease.Stream) (heap.Part, error) {
	info, err := s.heap.Device.CaptureInfo(stream.Line.Raw)
	if err != nil || info.Status == cuda.CaptureNone {
		return nil, err
	}
	if info.Status == cuda.CaptureInvalidated {
		return nil, fmt.Errorf("gpumem: the stream's capture is broken: %w", cuda.ErrCaptureInvalidated)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	c, err := s.numbered(info.ID, stream.Line.Raw)
	if err != nil {
		return nil, err
	}
	p := c.partOf(stream)
	if !c.foreign() { // only the driver knows when other code's capture ends
		p.join()
	}
	return p, nil
}

// OriginOf returns the stream that began an open capture. id is the driver's number for the
// capture, and member is any stream in it.
func (s *Set) OriginOf(id uint64, member cuda.Stream) (cuda.Stream, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c, err := s.numbered(id, member)
	if err != nil {
		return 0, err
	}
	return c.origin.Line.Raw, nil
}

// numbered returns the open capture that has the driver's number id and includes the stream
// member. It queries the driver about other code's captures only as a last resort, since
// another thread may be ending them. The caller holds the set's lock.
func (s *Set) numbered(id uint64, member cuda.Stream) (*Capture, error) {
	unnumbered := func(c *Capture) bool { return c.foreign() && c.driverID == 0 }
	for _, c := range s.open {
		if c.driverID == id || unnumbered(c) && c.origin.Line.Raw == member {
			c.driverID = id
			return c, nil
		}
	}
	for _, c := range s.open {
		if unnumbered(c) {
			info, err := s.heap.Device.CaptureInfo(c.origin.Line.Raw)
			if err != nil {
				return nil, err
			}
			if c.driverID = info.ID; info.ID == id {
				return c, nil
			}
		}
	}
	return nil, fault.ErrForeignCapture
}
