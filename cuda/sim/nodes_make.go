package sim

import (
	"fmt"

	"github.com/gpumem/gpumem/cuda"
)

// onCapture is onStream, for a stream that must be part of a valid capture.
func (d *Driver) onCapture(handle cuda.Stream, body func(*stream) error) error {
	return d.onStream(handle, func(s *stream) error {
		if s.capture == nil {
			return cuda.ErrIllegalState
		}
		if err := s.capture.err(); err != nil {
			return err
		}
		return body(s)
	})
}

// CaptureNode adds to s's capture a node whose contents [cuda.Graphs] cannot read:
// any but a kernel, copy, fill, child graph or memory operation, and so also a
// type that CUDA lacks today. When it runs it makes the given accesses, as a host
// function or a conditional's body may, and changes no byte. An allocation node
// takes no memory, but counts as allocated until a free node runs.
func (d *Driver) CaptureNode(s cuda.Stream, kind cuda.NodeType, accesses ...Access) error {
	switch kind {
	case cuda.NodeKernel, cuda.NodeMemcpy, cuda.NodeMemset, cuda.NodeGraph, cuda.NodeBatchMemOp:
		return cuda.ErrInvalidValue
	}
	return d.onCapture(s, func(s *stream) error {
		d.addNode(s, declaredTask(fmt.Sprintf("a node of type %d", kind), kind, accesses))
		return nil
	})
}

// CaptureGraph adds a child graph node to the capture that s is part of. The
// node holds a copy of child, which the caller still has to destroy.
func (d *Driver) CaptureGraph(s cuda.Stream, child cuda.Graph) error {
	return d.onCapture(s, func(s *stream) error {
		g, err := d.finishedGraph(child)
		if err != nil {
			return err
		}
		d.addNode(s, &task{kind: cuda.NodeGraph}).child = d.embed(g)
		return nil
	})
}

// embed returns a copy of g, with handles of its own, for a node to own.
func (d *Driver) embed(g *graph) *graph {
	copied := &graph{handle: cuda.Graph(d.newHandle()), embedded: true, objects: retain(g.objects)}
	d.graphs[copied.handle] = copied
	for _, original := range g.nodes {
		n := *original
		n.handle, n.follows = cuda.GraphNode(d.newHandle()), nil
		for _, earlier := range original.follows {
			earlier.from = copied.nodes[earlier.from.index]
			n.follows = append(n.follows, earlier)
		}
		if n.child != nil {
			n.child = d.embed(n.child)
		}
		copied.nodes, d.nodes[n.handle] = append(copied.nodes, &n), &n
	}
	return copied
}
