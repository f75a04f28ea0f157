package cuda

// InstantiateCaptured makes an executable that acts as the work captured on
// origin would have. It can be launched again though it allocates, and its
// kernels keep their priorities if any differs from origin's. Otherwise they
// take that of the stream that they are launched on.
func InstantiateCaptured(d Driver, g Graph, origin Stream) (GraphExec, error) {
	priority, err := d.StreamGetPriority(origin)
	if err != nil {
		return 0, err
	}
	differs, err := hasOtherPriority(d, g, priority)
	if err != nil {
		return 0, err
	}
	flags := InstantiateAutoFree
	if differs {
		flags |= InstantiateNodePriority
	}
	return d.GraphInstantiateWithFlags(g, flags)
}

func hasOtherPriority(d Graphs, g Graph, usual int) (bool, error) {
	nodes, err := d.GraphGetNodes(g, nil)
	if err != nil {
		return false, err
	}
	for _, n := range nodes {
		kind, err := d.GraphNodeGetType(n)
		priority := usual
		if err == nil && kind == NodeKernel {
			priority, err = d.GraphKernelNodeGetPriority(n)
		}
		if err != nil || priority != usual {
			return err == nil, err
		}
	}
	return false, nil
}

// NodeCursor finds the nodes that an open capture has gained. The driver lists
// only all of a graph's nodes, in no stated order, and to do that again and
// again would take quadratic time. Use a new zero NodeCursor for each capture.
type NodeCursor struct {
	seen map[GraphNode]struct{}
	todo []GraphNode
}

// Next appends the nodes of g that it has not given before, also when it fails.
// tips are the dependencies of the capture's streams. It walks back from those,
// and lists the whole graph only if that leaves a node unfound.
func (c *NodeCursor) Next(d Graphs, g Graph, tips, dst []GraphNode) ([]GraphNode, error) {
	count, err := d.GraphGetNodeCount(g)
	if err != nil {
		return dst, err
	}
	for c.todo = append(c.todo[:0], tips...); len(c.todo) > 0 && len(c.seen) < count; {
		n := c.todo[len(c.todo)-1]
		c.todo = c.todo[:len(c.todo)-1]
		if !c.add(n) {
			continue
		}
		dst = append(dst, n)
		if c.todo, err = d.GraphNodeGetDependencies(n, c.todo); err != nil {
			return dst, err
		}
	}
	if len(c.seen) == count {
		return dst, nil
	}
	if c.todo, err = d.GraphGetNodes(g, c.todo[:0]); err != nil {
		return dst, err
	}
	for _, n := range c.todo {
		if c.add(n) {
			dst = append(dst, n)
		}
	}
	return dst, nil
}

// add reports whether n is new.
func (c *NodeCursor) add(n GraphNode) bool {
	if c.seen == nil {
		c.seen = map[GraphNode]struct{}{}
	}
	_, old := c.seen[n]
	c.seen[n] = struct{}{}
	return !old
}
