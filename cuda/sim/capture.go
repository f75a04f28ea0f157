package sim

import (
	"slices"

	"github.com/gpumem/gpumem/cuda"
)

type capture struct {
	mode    cuda.CaptureMode
	thread  uint64
	streams []*stream // the origin, then those that joined
	graph   *graph
	broken  bool
	ended   bool
}

func validMode(mode cuda.CaptureMode) bool {
	return mode >= cuda.CaptureGlobal && mode <= cuda.CaptureRelaxed
}

func (c *capture) origin() *stream { return c.streams[0] }

func (c *capture) err() error {
	if c.broken {
		return cuda.ErrCaptureInvalidated
	}
	return nil
}

// refuse breaks the capture and returns the reason.
func (c *capture) refuse(reason cuda.Result) error {
	c.broken = true
	return reason
}

// blocks reports whether s is a legacy stream that c makes unusable.
func (c *capture) blocks(s *stream) bool {
	return s == s.device.legacy && slices.ContainsFunc(c.streams, func(member *stream) bool {
		return member.blocking && member.device == s.device
	})
}

// breakCaptures breaks the chosen captures and reports whether there were any.
func (d *Driver) breakCaptures(chosen func(*capture) bool) (found bool) {
	for _, c := range d.captures {
		if chosen(c) {
			c.broken, found = true, true
		}
	}
	return found
}

// checkUnsafeCall applies the capture modes to a call that a graph would not replay.
func (d *Driver) checkUnsafeCall() error {
	if len(d.captures) == 0 {
		return nil
	}
	tid := threadID()
	mode := d.threads[tid].mode
	if mode != cuda.CaptureRelaxed && d.breakCaptures(func(c *capture) bool {
		if c.thread == tid {
			return c.mode != cuda.CaptureRelaxed
		}
		return c.mode == cuda.CaptureGlobal && mode == cuda.CaptureGlobal
	}) {
		return cuda.ErrCaptureUnsupported
	}
	return nil
}

// join makes s wait for an event that c recorded after tips.
func (c *capture) join(s *stream, tips []edge) error {
	switch {
	case c.ended:
		return cuda.ErrInvalidValue
	case c.broken:
		return cuda.ErrCaptureInvalidated
	case s == s.device.legacy:
		return c.refuse(cuda.ErrCaptureImplicit)
	case s.capture == nil:
		s.capture = c
		c.streams = append(c.streams, s)
	case s.capture != c:
		s.capture.broken = true
		return c.refuse(errCaptureMerge)
	}
	// The nodes of one branch finish in order, so only its latest is kept.
	merged := slices.Clone(s.tips)
	for _, tip := range tips {
		i := slices.IndexFunc(merged, func(e edge) bool { return e.data == tip.data && e.from.branch == tip.from.branch })
		if i < 0 {
			merged = append(merged, tip)
		} else if merged[i].from.index < tip.from.index {
			merged[i] = tip
		}
	}
	s.tips = merged
	return nil
}

func (d *Driver) addNode(s *stream, t *task) *node {
	g := s.capture.graph
	n := &node{
		task: t, handle: cuda.GraphNode(d.newHandle()), follows: s.tips, priority: s.priority,
		index: len(g.nodes), branch: slices.Index(s.capture.streams, s),
	}
	g.nodes = append(g.nodes, n)
	d.nodes[n.handle] = n
	s.tips = []edge{{from: n}}
	return n
}

// joined reports whether the origin follows every node.
func (c *capture) joined() bool {
	followed := make([]bool, len(c.graph.nodes))
	for _, tip := range c.origin().tips {
		followed[tip.from.index] = true
	}
	for _, n := range c.graph.nodes {
		for _, earlier := range n.follows {
			followed[earlier.from.index] = true
		}
	}
	return !slices.Contains(followed, false)
}

func (d *Driver) closeCapture(c *capture) {
	for _, s := range c.streams {
		s.capture, s.tips = nil, nil
	}
	c.ended, c.graph.open = true, false
	d.captures = slices.DeleteFunc(d.captures, func(other *capture) bool { return other == c })
}

// StreamBeginCapture implements [cuda.Graphs].
func (d *Driver) StreamBeginCapture(handle cuda.Stream, mode cuda.CaptureMode) error {
	return doTo(d, "StreamBeginCapture", d.streamInContext, handle, func(s *stream) error {
		switch {
		case !validMode(mode):
			return cuda.ErrInvalidValue
		case s == s.device.legacy:
			return cuda.ErrCaptureUnsupported
		case s.capture != nil:
			return cuda.ErrIllegalState
		}
		g := &graph{handle: cuda.Graph(d.newHandle()), open: true}
		d.graphs[g.handle] = g
		s.capture = &capture{mode: mode, thread: threadID(), streams: []*stream{s}, graph: g}
		d.captures = append(d.captures, s.capture)
		return nil
	})
}

// StreamEndCapture implements [cuda.Graphs].
func (d *Driver) StreamEndCapture(handle cuda.Stream) (cuda.Graph, error) {
	return getFrom(d, "StreamEndCapture", d.stream, handle, func(s *stream) (_ cuda.Graph, err error) {
		c := s.capture
		switch {
		case c == nil:
			return 0, cuda.ErrIllegalState
		case c.origin() != s:
			return 0, c.refuse(errCaptureUnmatched)
		case c.mode != cuda.CaptureRelaxed && c.thread != threadID():
			err = cuda.ErrCaptureWrongThread
		case c.broken:
			err = cuda.ErrCaptureInvalidated
		case !c.joined():
			err = cuda.ErrCaptureUnjoined
		}
		d.closeCapture(c)
		if err != nil {
			d.dropGraph(c.graph)
			return 0, err
		}
		return c.graph.handle, nil
	})
}

func (d *Driver) captureStatus(s *stream) (cuda.CaptureStatus, error) {
	switch {
	case slices.ContainsFunc(d.captures, func(c *capture) bool { return c.blocks(s) }):
		return cuda.CaptureNone, cuda.ErrCaptureImplicit
	case s.capture == nil:
		return cuda.CaptureNone, nil
	case s.capture.broken:
		return cuda.CaptureInvalidated, nil
	}
	return cuda.CaptureActive, nil
}

// StreamIsCapturing implements [cuda.Graphs].
func (d *Driver) StreamIsCapturing(handle cuda.Stream) (cuda.CaptureStatus, error) {
	return getFrom(d, "StreamIsCapturing", d.stream, handle, d.captureStatus)
}

// StreamGetCaptureInfo implements [cuda.Graphs].
func (d *Driver) StreamGetCaptureInfo(handle cuda.Stream, dst []cuda.GraphNode) (cuda.CaptureInfo, error) {
	return getFrom(d, "StreamGetCaptureInfo", d.stream, handle, func(s *stream) (info cuda.CaptureInfo, err error) {
		if info.Status, err = d.captureStatus(s); info.Status == cuda.CaptureActive {
			info.Graph = s.capture.graph.handle
			info.ID = uint64(info.Graph) // graph handles are never reused
			info.Dependencies = appendSources(dst, s.tips)
			if slices.ContainsFunc(s.tips, func(e edge) bool { return e.data != cuda.EdgeFull }) {
				info.EdgeData = make([]cuda.EdgeData, len(info.Dependencies))
				for i, tip := range s.tips {
					info.EdgeData[len(dst)+i] = tip.data
				}
			}
		}
		return info, err
	})
}
