package cuda

import "slices"

func (d *driver) StreamBeginCapture(s Stream, mode CaptureMode) error {
	return call(d.cu.StreamBeginCapture, uintptr(s), uintptr(mode))
}

func (d *driver) StreamEndCapture(s Stream) (Graph, error) {
	return ask[Graph](d.cu.StreamEndCapture, uintptr(s))
}

func (d *driver) StreamIsCapturing(s Stream) (CaptureStatus, error) {
	return ask[CaptureStatus](d.cu.StreamIsCapturing, uintptr(s))
}

func (d *driver) StreamGetCaptureInfo(s Stream, dst []GraphNode) (CaptureInfo, error) {
	f := newFrame()
	defer f.release()
	out := local(f, struct {
		status              CaptureStatus
		id                  uint64
		graph               Graph
		nodes, edges, count uintptr
	}{})
	err := f.call(d.cu.StreamGetCaptureInfo, uintptr(s),
		addr(&out.status), addr(&out.id), addr(&out.graph), addr(&out.nodes), addr(&out.edges), addr(&out.count))
	if err != nil {
		return CaptureInfo{}, err
	}
	info := CaptureInfo{Status: out.status}
	if info.Status == CaptureActive {
		info.ID, info.Graph = out.id, out.graph
		info.Dependencies = append(dst, sliceFromC[GraphNode](out.nodes, out.count)...) //nolint:gocritic // dst is the caller's buffer for them
		if out.edges != 0 {
			data := sliceFromC[EdgeData](out.edges, out.count)
			if slices.ContainsFunc(data, func(e EdgeData) bool { return e != EdgeFull }) {
				info.EdgeData = append(make([]EdgeData, len(dst), len(info.Dependencies)), data...)
			}
		}
	}
	return info, nil
}

func (d *driver) GraphDestroy(g Graph) error { return call(d.cu.GraphDestroy, uintptr(g)) }

func (d *driver) GraphInstantiate(g Graph) (GraphExec, error) {
	return d.GraphInstantiateWithFlags(g, 0)
}

func (d *driver) GraphInstantiateWithFlags(g Graph, flags InstantiateFlags) (GraphExec, error) {
	return get[GraphExec](d.cu.GraphInstantiateWithFlags, uintptr(g), uintptr(flags))
}

func (d *driver) GraphExecDestroy(x GraphExec) error { return call(d.cu.GraphExecDestroy, uintptr(x)) }

func (d *driver) GraphLaunch(x GraphExec, s Stream) error {
	return call(d.cu.GraphLaunch, uintptr(x), uintptr(s))
}

func (d *driver) GraphGetNodeCount(g Graph) (int, error) {
	f := newFrame()
	defer f.release()
	count := local(f, 0)
	return output(count, f.call(d.cu.GraphGetNodes, uintptr(g), 0, addr(count)))
}

func (d *driver) GraphGetNodes(g Graph, dst []GraphNode) ([]GraphNode, error) {
	f := newFrame()
	defer f.release()
	count := local(f, 0)
	if err := f.call(d.cu.GraphGetNodes, uintptr(g), 0, addr(count)); err != nil || *count == 0 {
		return dst, err
	}
	dst = slices.Grow(dst, *count)
	if err := f.call(d.cu.GraphGetNodes, uintptr(g), hold(f, dst[len(dst):cap(dst)]), addr(count)); err != nil {
		return dst, err
	}
	return dst[:len(dst)+*count], nil
}

func (d *driver) GraphNodeGetDependencies(n GraphNode, dst []GraphNode) ([]GraphNode, error) {
	err := d.visitEdges(n, func(e Edge) { dst = append(dst, e.From) })
	return dst, err
}

func (d *driver) GraphNodeGetEdges(n GraphNode, dst []Edge) ([]Edge, error) {
	err := d.visitEdges(n, func(e Edge) { dst = append(dst, e) })
	return dst, err
}

// visitEdges offers room until some is left over. Asking for the count first
// would mean a call without edges, which fails if any carries data.
func (d *driver) visitEdges(n GraphNode, visit func(Edge)) error {
	f := newFrame()
	defer f.release()
	count := local(f, 0)
	for room := 8; ; room *= 4 {
		list := f.words(2 * room)
		nodes, data := list[:room], list[room:] // a CUgraphEdgeData is one word
		*count = room
		if err := f.call(d.cu.GraphNodeGetDependencies, uintptr(n), hold(f, nodes), hold(f, data), addr(count)); err != nil {
			return err
		}
		if *count < room {
			for i, node := range nodes[:*count] {
				visit(Edge{GraphNode(node), EdgeData(data[i])})
			}
			return nil
		}
	}
}

func (d *driver) GraphNodeGetType(n GraphNode) (NodeType, error) {
	return ask[NodeType](d.cu.GraphNodeGetType, uintptr(n))
}

func (d *driver) GraphMemcpyNodeGetParams(n GraphNode) (dst, src DevicePtr, err error) {
	params, err := ask[memcpyNodeParams](d.cu.GraphMemcpyNodeGetParams, uintptr(n))
	return params.dst.start(), params.src.start(), err
}

// start returns the address of the first byte that is copied, or 0 for an array.
func (s *copySide) start() DevicePtr {
	offset := DevicePtr((s.z*s.height+s.y)*s.pitch + s.xBytes)
	switch s.memoryType {
	case memoryHost:
		return s.host + offset
	case memoryDevice, memoryUnified:
		return s.device + offset
	}
	return 0
}

func (d *driver) GraphMemsetNodeGetParams(n GraphNode) (DevicePtr, error) {
	params, err := ask[memsetNodeParams](d.cu.GraphMemsetNodeGetParams, uintptr(n))
	return params.dst, err
}

func (d *driver) GraphChildGraphNodeGetGraph(n GraphNode) (Graph, error) {
	return ask[Graph](d.cu.GraphChildGraphNodeGetGraph, uintptr(n))
}

func (d *driver) GraphBatchMemOpNodeGetParams(n GraphNode, dst []DevicePtr) ([]DevicePtr, error) {
	params, err := ask[batchMemOpNodeParams](d.cu.GraphBatchMemOpNodeGetParams, uintptr(n))
	base := len(dst)
	for _, op := range sliceFromC[memOp](params.ops, uintptr(params.count)) {
		switch op.operation {
		case memOpWait32, memOpWrite32, memOpWait64, memOpWrite64:
			dst = append(dst, op.address)
		case memOpFlush, memOpBarrier:
		default: // to skip it might hide a buffer
			return dst[:base], ErrNotSupported
		}
	}
	return dst, err
}
