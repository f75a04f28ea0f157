package sim

import (
	"slices"

	"github.com/gpumem/gpumem/cuda"
)

// edge is a node's dependency on an earlier one.
type edge struct {
	from *node
	data cuda.EdgeData
	// overlap marks a weak edge within one stream, whose work still ends in order.
	overlap bool
}

func appendSources(dst []cuda.GraphNode, edges []edge) []cuda.GraphNode {
	for _, e := range edges {
		dst = append(dst, e.from.handle)
	}
	return dst
}

// GraphNodeGetDependencies implements [cuda.Graphs].
func (d *Driver) GraphNodeGetDependencies(handle cuda.GraphNode, dst []cuda.GraphNode) ([]cuda.GraphNode, error) {
	return getFrom(d, "GraphNodeGetDependencies", d.node, handle, func(n *node) ([]cuda.GraphNode, error) {
		return appendSources(dst, n.follows), nil
	})
}

// GraphNodeGetEdges implements [cuda.Graphs].
func (d *Driver) GraphNodeGetEdges(handle cuda.GraphNode, dst []cuda.Edge) ([]cuda.Edge, error) {
	return getFrom(d, "GraphNodeGetEdges", d.node, handle, func(n *node) ([]cuda.Edge, error) {
		for _, e := range n.follows {
			dst = append(dst, cuda.Edge{From: e.from.handle, Data: e.data})
		}
		return dst, nil
	})
}

// LaunchAttributes are those of cuLaunchKernelEx that let work begin while an
// earlier kernel still runs. Such work races with that kernel, and follows
// whatever that kernel follows.
type LaunchAttributes struct {
	// LaunchCompletion and Programmatic, unless 0, are events that are recorded
	// when the kernel begins.
	LaunchCompletion, Programmatic cuda.Event
	// Overlap is programmatic stream serialization: the kernel may begin while
	// the stream's previous kernel runs, and ends after it. Outside a capture
	// the simulator, as a GPU may, runs them one after the other.
	Overlap bool
}

// SetNextLaunch gives attributes to the next kernel on s, however it is launched.
func (d *Driver) SetNextLaunch(s cuda.Stream, attributes LaunchAttributes) error {
	return d.onStream(s, func(s *stream) error {
		s.nextLaunch = attributes
		return nil
	})
}

// submitKernel is submit, with the attributes that were set for s.
func (d *Driver) submitKernel(s *stream, t *task) error {
	attributes := s.nextLaunch
	if attributes == (LaunchAttributes{}) {
		return d.submit(s, t)
	}
	s.nextLaunch = LaunchAttributes{}
	events := map[cuda.EdgeData]*event{}
	for data, handle := range map[cuda.EdgeData]cuda.Event{
		cuda.EdgeLaunchCompletion: attributes.LaunchCompletion, cuda.EdgeProgrammaticStart: attributes.Programmatic,
	} {
		if e := d.events[handle]; e != nil && e.device == s.device {
			events[data] = e
		} else if handle != 0 {
			return cuda.ErrInvalidHandle
		}
	}
	if err := d.prepare(s); err != nil {
		return err
	}
	if s.capture == nil {
		for _, e := range events {
			*e = event{device: e.device, recorded: true, point: s.point()}
		}
		return d.submit(s, t)
	}
	n := d.addNode(s, t)
	if attributes.Overlap {
		n.follows = slices.Clone(n.follows)
		for i, e := range n.follows {
			if e.data == cuda.EdgeFull && e.from.branch == n.branch && e.from.kind == cuda.NodeKernel {
				n.follows[i] = edge{from: e.from, data: cuda.EdgeProgrammatic, overlap: true}
			}
		}
	}
	for data, e := range events {
		*e = event{device: e.device, recorded: true, capture: s.capture, tips: []edge{{from: n, data: data}}}
	}
	return nil
}
