package graph

import (
	"encoding/binary"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/streams"
)

// operandsOf returns the words in a graph's nodes that could be addresses, in order.
func operandsOf(d *streams.Device, graph cuda.Graph) ([]cuda.DevicePtr, error) {
	scan := operands{driver: d.Driver}
	err := d.Do(func() error { return scan.graph(graph) })
	slices.Sort(scan.found)
	return slices.Compact(scan.found), err
}

// operands collects the words in a graph's nodes that could be addresses.
type operands struct {
	driver cuda.Graphs
	params []byte
	found  []cuda.DevicePtr
}

func (o *operands) graph(graph cuda.Graph) error {
	nodes, err := o.driver.GraphGetNodes(graph, nil)
	for i := 0; i < len(nodes) && err == nil; i++ {
		err = o.node(nodes[i])
	}
	return err
}

func (o *operands) node(node cuda.GraphNode) error {
	kind, err := o.driver.GraphNodeGetType(node)
	if err != nil {
		return err
	}
	switch kind {
	case cuda.NodeKernel:
		o.params, err = o.driver.GraphKernelNodeGetParams(node, o.params[:0])
		for rest := o.params; len(rest) >= 8; rest = rest[8:] {
			// Most words are sizes, strides or zero.
			if word := binary.NativeEndian.Uint64(rest); word >= 1<<16 && word < 1<<57 {
				o.found = append(o.found, cuda.DevicePtr(word))
			}
		}
	case cuda.NodeMemcpy:
		var dst, src cuda.DevicePtr
		dst, src, err = o.driver.GraphMemcpyNodeGetParams(node)
		o.found = append(o.found, dst, src)
	case cuda.NodeMemset:
		var dst cuda.DevicePtr
		dst, err = o.driver.GraphMemsetNodeGetParams(node)
		o.found = append(o.found, dst)
	case cuda.NodeGraph:
		var child cuda.Graph
		if child, err = o.driver.GraphChildGraphNodeGetGraph(node); err == nil {
			err = o.graph(child)
		}
	}
	return err
}
