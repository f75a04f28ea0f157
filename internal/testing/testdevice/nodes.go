package testdevice

import "github.com/gpumem/gpumem/cuda"

const (
	setCaptureDependencies = 1 // CU_STREAM_SET_CAPTURE_DEPENDENCIES
	assignDefault          = 1 // CU_GRAPH_COND_ASSIGN_DEFAULT
)

// nodeParams is a CUgraphNodeParams, with the fields of a conditional.
type nodeParams struct {
	kind      cuda.NodeType
	_         [3]int32
	condition uint64
	_         int32 // CU_GRAPH_COND_TYPE_IF
	bodies    uint32
	_         uintptr // the driver lists the bodies here
	context   cuda.Context
	_         [26]uint64
}

// CaptureGraph adds a child graph node, with a copy of child, to raw's capture.
func (d *Device) CaptureGraph(raw cuda.Stream, child cuda.Graph) error {
	if d.Sim != nil {
		return d.Sim.CaptureGraph(raw, child)
	}
	return d.addNode(raw, func(node *cuda.GraphNode, at cuda.CaptureInfo) error {
		return cu("cuGraphAddChildGraphNode", node, at.Graph, at.Dependencies, len(at.Dependencies), child)
	})
}

// CaptureNode adds a node that does nothing to raw's capture. A GPU can make
// empty, conditional and allocation nodes. What the last allocate is never freed.
func (d *Device) CaptureNode(raw cuda.Stream, kind cuda.NodeType) error {
	if d.Sim != nil {
		return d.Sim.CaptureNode(raw, kind)
	}
	switch kind {
	case cuda.NodeMemAlloc:
		return cu("cuMemAllocAsync", new(cuda.DevicePtr), wordSize, raw)
	case cuda.NodeEmpty, cuda.NodeConditional:
		return d.addNode(raw, func(node *cuda.GraphNode, at cuda.CaptureInfo) error {
			params := &nodeParams{kind: kind}
			if kind == cuda.NodeConditional {
				params.bodies, params.context = 1, d.gpu.context
				if err := cu("cuGraphConditionalHandleCreate", &params.condition, at.Graph, params.context, 0, assignDefault); err != nil {
					return err
				}
			}
			return cu("cuGraphAddNode", node, at.Graph, at.Dependencies, len(at.Dependencies), params)
		})
	}
	return cuda.ErrNotSupported
}

// addNode makes the node that add creates the next of raw's capture.
func (d *Device) addNode(raw cuda.Stream, add func(node *cuda.GraphNode, at cuda.CaptureInfo) error) error {
	at, err := d.Driver.StreamGetCaptureInfo(raw, nil)
	if err != nil {
		return err
	}
	node := new(cuda.GraphNode)
	if err := add(node, at); err != nil {
		return err
	}
	return cu("cuStreamUpdateCaptureDependencies", raw, node, 1, setCaptureDependencies)
}
