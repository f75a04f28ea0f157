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
	objects  []*userObject
}

type node struct {
	*task
	handle   cuda.GraphNode
	index    int
	branch   int // which of the capture's streams made it; the origin is 0
	follows  []edge
	child    *graph // of a child graph node
	priority int    // of the stream that it was captured on
}

type exec struct {
	nodes      []*node
	lastLaunch point
	flags      cuda.InstantiateFlags
	objects    []*userObject
	allocates  bool // a launch allocates more than it frees
	launched   bool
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
	d.release(g.objects, nil)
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

func (g *graph) count(kind cuda.NodeType) (count int) {
	for _, n := range g.nodes {
		if n.kind == kind {
			count++
		}
	}
	return count
}

// GraphInstantiate implements [cuda.Graphs]. The memory of fills must be mapped.
func (d *Driver) GraphInstantiate(handle cuda.Graph) (cuda.GraphExec, error) {
	return d.instantiate("GraphInstantiate", handle, 0)
}

// GraphInstantiateWithFlags implements [cuda.Graphs].
func (d *Driver) GraphInstantiateWithFlags(handle cuda.Graph, flags cuda.InstantiateFlags) (cuda.GraphExec, error) {
	return d.instantiate("GraphInstantiateWithFlags", handle, flags)
}

func (d *Driver) instantiate(method string, handle cuda.Graph, flags cuda.InstantiateFlags) (cuda.GraphExec, error) {
	return getFrom(d, method, d.finishedGraph, handle, func(g *graph) (cuda.GraphExec, error) {
		if _, err := d.current(threadID()); err != nil {
			return 0, err
		}
		if flags&^(cuda.InstantiateAutoFree|cuda.InstantiateNodePriority) != 0 || slices.ContainsFunc(g.nodes, d.fillsUnmapped) {
			return 0, cuda.ErrInvalidValue
		}
		x := cuda.GraphExec(d.newHandle())
		d.execs[x] = &exec{
			nodes: g.nodes, flags: flags, objects: retain(g.allObjects()),
			allocates: g.count(cuda.NodeMemAlloc) > g.count(cuda.NodeMemFree),
		}
		return x, nil
	})
}

// GraphExecDestroy implements [cuda.Graphs]. Queued launches still run.
func (d *Driver) GraphExecDestroy(handle cuda.GraphExec) error {
	return doTo(d, "GraphExecDestroy", d.exec, handle, func(x *exec) error {
		err := d.checkUnsafeCall()
		if err == nil {
			delete(d.execs, handle)
			d.release(x.objects, nil)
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
		if x.allocates && x.launched && x.flags&cuda.InstantiateAutoFree == 0 {
			return cuda.ErrInvalidValue
		}
		s.await(x.lastLaunch)
		steps := d.unroll(s, x)
		end := s.point().clock
		if objects := retain(x.objects); len(objects) > 0 {
			steps = append(steps, step{task: &task{run: func(*Kernel) { d.release(objects, end) }}})
		}
		d.push(s, steps)
		x.lastLaunch, x.launched = point{s.end(), end}, true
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
