package sim

import (
	"slices"

	"github.com/gpumem/gpumem/cuda"
)

type graph struct {
	handle   cuda.Graph
	nodes    []*node // in capture order, so each comes after those that it follows
	open     bool    // still being captured
	embedded bool    // a child graph node owns it
}

type node struct {
	*task
	handle  cuda.GraphNode
	index   int
	branch  int // which of the capture's streams made it; the origin is 0
	follows []edge
	child   *graph // of a child graph node
}

type exec struct {
	nodes      []*node
	lastLaunch point
}

func (d *Driver) graph(handle cuda.Graph) (*graph, error) {
	return lookUp(d.graphs, handle, cuda.ErrInvalidValue)
}

func (d *Driver) finishedGraph(handle cuda.Graph) (*graph, error) {
	g, err := d.graph(handle)
	if err == nil && g.open {
		return nil, cuda.ErrIllegalState
	}
	return g, err
}

func (d *Driver) node(handle cuda.GraphNode) (*node, error) {
	return lookUp(d.nodes, handle, cuda.ErrInvalidValue)
}

// nodeOfKind returns a resolver that takes only one kind of node.
func (d *Driver) nodeOfKind(kind cuda.NodeType) func(cuda.GraphNode) (*node, error) {
	return func(handle cuda.GraphNode) (*node, error) {
		if n := d.nodes[handle]; n != nil && n.kind == kind {
			return n, nil
		}
		return nil, cuda.ErrInvalidValue
	}
}

func (d *Driver) exec(handle cuda.GraphExec) (*exec, error) {
	return lookUp(d.execs, handle, cuda.ErrInvalidValue)
}

func (d *Driver) dropGraph(g *graph) {
	for _, n := range g.nodes {
		delete(d.nodes, n.handle)
		if n.child != nil {
			d.dropGraph(n.child)
		}
	}
	delete(d.graphs, g.handle)
}

// GraphDestroy implements [cuda.Graphs].
func (d *Driver) GraphDestroy(handle cuda.Graph) error {
	return doTo(d, "GraphDestroy", d.finishedGraph, handle, func(g *graph) error {
		if g.embedded {
			return cuda.ErrInvalidValue
		}
		d.dropGraph(g)
		return nil
	})
}

func (d *Driver) fillsUnmapped(n *node) bool {
	if n.child != nil {
		return slices.ContainsFunc(n.child.nodes, d.fillsUnmapped)
	}
	if n.kind != cuda.NodeMemset {
		return false
	}
	_, mapped := d.mappings.at(int64(n.accesses[0].address))
	return !mapped
}

// GraphInstantiate implements [cuda.Graphs]. The memory of fills must be mapped.
func (d *Driver) GraphInstantiate(handle cuda.Graph) (cuda.GraphExec, error) {
	return getFrom(d, "GraphInstantiate", d.finishedGraph, handle, func(g *graph) (cuda.GraphExec, error) {
		if _, err := d.current(threadID()); err != nil {
			return 0, err
		}
		if slices.ContainsFunc(g.nodes, d.fillsUnmapped) {
			return 0, cuda.ErrInvalidValue
		}
		x := cuda.GraphExec(d.newHandle())
		d.execs[x] = &exec{nodes: g.nodes}
		return x, nil
	})
}

// GraphExecDestroy implements [cuda.Graphs]. Queued launches still run.
func (d *Driver) GraphExecDestroy(handle cuda.GraphExec) error {
	return doTo(d, "GraphExecDestroy", d.exec, handle, func(*exec) error {
		err := d.checkUnsafeCall()
		if err == nil {
			delete(d.execs, handle)
		}
		return err
	})
}

// GraphLaunch implements [cuda.Graphs]. Nodes that no path connects are
// unordered, and race if they touch the same bytes.
func (d *Driver) GraphLaunch(execHandle cuda.GraphExec, handle cuda.Stream) error {
	return doTo(d, "GraphLaunch", d.stream, handle, func(s *stream) error {
		x, err := d.exec(execHandle)
		if err != nil {
			return err
		}
		if err := d.prepareUncaptured(s); err != nil {
			return err
		}
		s.await(x.lastLaunch)
		d.push(s, d.unroll(s, x.nodes))
		x.lastLaunch = s.point()
		return nil
	})
}

// prepareUncaptured is prepare, for work that breaks a capture.
func (d *Driver) prepareUncaptured(s *stream) error {
	err := d.prepare(s)
	if err == nil && s.capture != nil {
		return s.capture.refuse(cuda.ErrCaptureUnsupported)
	}
	return err
}

// GraphGetNodes implements [cuda.Graphs].
func (d *Driver) GraphGetNodes(handle cuda.Graph, dst []cuda.GraphNode) ([]cuda.GraphNode, error) {
	return getFrom(d, "GraphGetNodes", d.graph, handle, func(g *graph) ([]cuda.GraphNode, error) {
		for _, n := range g.nodes {
			dst = append(dst, n.handle)
		}
		return dst, nil
	})
}

// GraphNodeGetType implements [cuda.Graphs].
func (d *Driver) GraphNodeGetType(handle cuda.GraphNode) (cuda.NodeType, error) {
	return getFrom(d, "GraphNodeGetType", d.node, handle, func(n *node) (cuda.NodeType, error) { return n.kind, nil })
}

// GraphKernelNodeGetParams implements [cuda.Graphs].
func (d *Driver) GraphKernelNodeGetParams(handle cuda.GraphNode, dst []byte) ([]byte, error) {
	return getFrom(d, "GraphKernelNodeGetParams", d.nodeOfKind(cuda.NodeKernel), handle, func(n *node) ([]byte, error) {
		return append(dst, n.params...), nil
	})
}

// GraphMemcpyNodeGetParams implements [cuda.Graphs].
func (d *Driver) GraphMemcpyNodeGetParams(handle cuda.GraphNode) (dst, src cuda.DevicePtr, err error) {
	err = doTo(d, "GraphMemcpyNodeGetParams", d.nodeOfKind(cuda.NodeMemcpy), handle, func(n *node) error {
		dst, src = n.accesses[0].address, n.accesses[1].address
		return nil
	})
	return dst, src, err
}

// GraphMemsetNodeGetParams implements [cuda.Graphs].
func (d *Driver) GraphMemsetNodeGetParams(handle cuda.GraphNode) (cuda.DevicePtr, error) {
	return getFrom(d, "GraphMemsetNodeGetParams", d.nodeOfKind(cuda.NodeMemset), handle, func(n *node) (cuda.DevicePtr, error) {
		return n.accesses[0].address, nil
	})
}

// GraphChildGraphNodeGetGraph implements [cuda.Graphs].
func (d *Driver) GraphChildGraphNodeGetGraph(handle cuda.GraphNode) (cuda.Graph, error) {
	return getFrom(d, "GraphChildGraphNodeGetGraph", d.nodeOfKind(cuda.NodeGraph), handle, func(n *node) (cuda.Graph, error) {
		return n.child.handle, nil
	})
}

// CaptureGraph adds a child graph node to the capture that s is part of. The
// node holds a copy of child, which the caller still has to destroy.
func (d *Driver) CaptureGraph(s cuda.Stream, child cuda.Graph) error {
	return d.onStream(s, func(s *stream) error {
		g, err := d.finishedGraph(child)
		if err != nil {
			return err
		}
		if s.capture == nil {
			return cuda.ErrIllegalState
		}
		if err := s.capture.err(); err != nil {
			return err
		}
		d.addNode(s, &task{kind: cuda.NodeGraph}).child = d.embed(g)
		return nil
	})
}

// embed returns a copy of g, with handles of its own, for a node to own.
func (d *Driver) embed(g *graph) *graph {
	copied := &graph{handle: cuda.Graph(d.newHandle()), embedded: true}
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
