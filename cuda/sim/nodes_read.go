package sim

import (
	"github.com/gpumem/gpumem/cuda"
)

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

// GraphGetNodeCount implements [cuda.Graphs].
func (d *Driver) GraphGetNodeCount(handle cuda.Graph) (int, error) {
	return getFrom(d, "GraphGetNodeCount", d.graph, handle, func(g *graph) (int, error) { return len(g.nodes), nil })
}

// GraphKernelNodeGetName implements [cuda.Graphs].
func (d *Driver) GraphKernelNodeGetName(handle cuda.GraphNode) (string, error) {
	return getFrom(d, "GraphKernelNodeGetName", d.nodeOfKind(cuda.NodeKernel), handle, func(n *node) (string, error) {
		return n.function, nil
	})
}

// GraphKernelNodeGetPriority implements [cuda.Graphs].
func (d *Driver) GraphKernelNodeGetPriority(handle cuda.GraphNode) (int, error) {
	return getFrom(d, "GraphKernelNodeGetPriority", d.nodeOfKind(cuda.NodeKernel), handle, func(n *node) (int, error) {
		return n.priority, nil
	})
}

// GraphBatchMemOpNodeGetParams implements [cuda.Graphs].
func (d *Driver) GraphBatchMemOpNodeGetParams(handle cuda.GraphNode, dst []cuda.DevicePtr) ([]cuda.DevicePtr, error) {
	return getFrom(d, "GraphBatchMemOpNodeGetParams", d.nodeOfKind(cuda.NodeBatchMemOp), handle, func(n *node) ([]cuda.DevicePtr, error) {
		return append(dst, n.accesses[0].address), nil
	})
}
