package testdevice

import "github.com/gpumem/gpumem/cuda"

const setCaptureDependencies = 1 // CU_STREAM_SET_CAPTURE_DEPENDENCIES

// CaptureGraph adds a child graph node, with a copy of child, to raw's capture.
func (d *Device) CaptureGraph(raw cuda.Stream, child cuda.Graph) error {
	if d.Sim != nil {
		return d.Sim.CaptureGraph(raw, child)
	}
	return d.addNode(raw, func(node *cuda.GraphNode, at cuda.CaptureInfo) error {
		return cu("cuGraphAddChildGraphNode", node, at.Graph, at.Dependencies, len(at.Dependencies), child)
	})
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
