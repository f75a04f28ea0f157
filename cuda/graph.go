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

// NodeCursor finds the nodes that an open capture has gained. Its methods append
// those that it has not given before, also when they fail. Their tips are the
// dependencies of the capture's streams. Use a new zero NodeCursor for each capture.
type NodeCursor struct {
	seen map[GraphNode]struct{}
	todo []GraphNode
}

// Walk goes back from tips, and takes time only for the new nodes. It misses those
// of a fork that has no tip and has not joined, such as a library's own stream.
func (c *NodeCursor) Walk(d Graphs, tips, dst []GraphNode) (_ []GraphNode, err error) {
	for c.todo = append(c.todo[:0], tips...); err == nil && len(c.todo) > 0; {
		n := c.todo[len(c.todo)-1]
		c.todo = c.todo[:len(c.todo)-1]
		if c.add(n) {
			dst = append(dst, n)
			c.todo, err = d.GraphNodeGetDependencies(n, c.todo)
		}
	}
	return dst, err
}

// Next is Walk that misses nothing: it also counts g's nodes, and lists them all if
// one is unfound. The driver visits every node to count them, so a call for each
// new node would take quadratic time.
func (c *NodeCursor) Next(d Graphs, g Graph, tips, dst []GraphNode) ([]GraphNode, error) {
	dst, err := c.Walk(d, tips, dst)
	if err != nil {
		return dst, err
	}
	if count, err := d.GraphGetNodeCount(g); err != nil || count == len(c.seen) {
		return dst, err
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
