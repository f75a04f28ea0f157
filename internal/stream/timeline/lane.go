package timeline

import (
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
)

// A lane is a stream's part in a capture. Captured work does not run, so a lane's fences never
// pass. What matters instead is whether a fence comes before another lane's next node. We read that
// from the graph's edges, which are right however the program joined the streams.
type lane struct {
	// ancestors holds the nodes that are known to begin before the lane's next node, and says for
	// each whether it also finishes by then. Entries stay true as the graph grows, so each node's
	// edges are read only once. Guarded by the timeline's mu.
	ancestors map[cuda.GraphNode]bool
}

// NewLane returns a timeline for the work that t's stream adds to a capture.
func (t *Timeline) NewLane() *Timeline {
	l := t.device.newTimeline(t.ID, t.Raw)
	l.Undeclared, l.lane = t.Undeclared, &lane{ancestors: map[cuda.GraphNode]bool{}}
	return l
}

// IsLane reports whether t was made by NewLane.
func (t *Timeline) IsLane() bool { return t != nil && t.lane != nil }

func (t *Timeline) frontier() (cuda.CaptureInfo, error) {
	info, err := t.device.Driver.StreamGetCaptureInfo(t.Raw, nil)
	switch {
	case err != nil:
	case info.Status == cuda.CaptureInvalidated:
		err = cuda.ErrCaptureInvalidated
	case info.Status == cuda.CaptureNone:
		err = fault.ErrOutsideCapture
	}
	return info, err
}

// markLane seals a lane's epoch. The mark lists every node on which the stream's next node would
// depend. That includes weak dependencies, which let two kernels overlap, since such a node may be
// the stream's own work. The listed nodes stand for all earlier ones: even overlapping kernels of a
// stream finish in order, or an event could not cover them.
func (t *Timeline) markLane(epoch uint64) error {
	frontier, err := t.frontier()
	if err != nil {
		return err
	}
	event, err := t.device.record(t.Raw)
	if err == nil {
		t.marks = append(t.marks, mark{epoch: epoch, event: event, frontier: frontier.Dependencies})
	}
	return err
}

// precedesInGraph is Precedes between two lanes.
func (f Fence) precedesInGraph(later *Timeline) bool {
	if f.Line.Undeclared || later.Undeclared { // any other lane may use the memory too
		return false
	}
	m, err := f.mark()
	return err == nil && later.follows(m.frontier)
}

func (t *Timeline) follows(nodes []cuda.GraphNode) (ok bool) {
	known := func() bool {
		for _, n := range nodes {
			if finished := t.lane.ancestors[n]; !finished {
				return false
			}
		}
		return true
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return known() || t.device.Do(t.traceAncestors) == nil && known()
}

// traceAncestors fills in ancestors by walking back from the lane's next node. Only a full edge
// shows that its source node has finished. A weak edge shows only that the source has begun, though
// the nodes with full edges to that source have then finished. After an error some ancestors stay
// unknown, which is safe.
func (t *Timeline) traceAncestors() error {
	frontier, err := t.frontier()
	for todo := frontier.Edges(); err == nil && len(todo) > 0; {
		edge := todo[len(todo)-1]
		todo = todo[:len(todo)-1]
		finished, seen := t.lane.ancestors[edge.From]
		t.lane.ancestors[edge.From] = finished || edge.Full()
		if !seen {
			todo, err = t.device.Driver.GraphNodeGetEdges(edge.From, todo)
		}
	}
	return err
}
