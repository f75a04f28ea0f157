package timeline

import (
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
)

// A lane is a stream's part in a capture. Nothing in it runs, so its fences
// never pass; what matters is whether one comes before another lane's next
// node. The graph's own edges say so, however the streams were joined.
type lane struct {
	// ancestors are the nodes known to begin before the lane's next one, and
	// whether each also finishes by then. Nothing is unlearned, so keeping it up
	// to date reads each node's edges once. Guarded by the timeline's mu.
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

// markLane ends an epoch with every node that the stream's next one would follow.
// One that it would follow weakly counts too, as it may be the stream's own work.
// A stream's work ends in order even where kernels overlap, as it must for an
// event to cover it, so these nodes stand for the earlier ones.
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

// traceAncestors walks back from the lane's next node. Only a full edge shows that
// a node has finished. A weak one shows that it has begun, and so that the nodes
// which it fully follows have finished. A failure leaves too little known, which is safe.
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
