package cuda_test

import (
	"encoding/binary"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/cuda"
)

func (r *rig) instantiate(g cuda.Graph) cuda.GraphExec {
	x, err := r.GraphInstantiate(g)
	r.must(err)
	r.later("GraphExecDestroy", func() error { return r.GraphExecDestroy(x) })
	return x
}

func (r *rig) info(s cuda.Stream) cuda.CaptureInfo {
	info, err := r.StreamGetCaptureInfo(s, nil)
	r.must(err)
	return info
}

// added returns the node that a call has just captured on s.
func (r *rig) added(s cuda.Stream, err error) cuda.GraphNode {
	r.t.Helper()
	r.must(err)
	tips := r.info(s).Dependencies
	if len(tips) != 1 {
		r.t.Fatalf("after a node, the dependencies are %#x", tips)
	}
	return tips[0]
}

func (r *rig) sameNodes(what string, got []cuda.GraphNode, want ...cuda.GraphNode) {
	r.t.Helper()
	slices.Sort(got)
	slices.Sort(want)
	if !slices.Equal(got, want) {
		r.t.Errorf("%s: got %#x, want %#x", what, got, want)
	}
}

func (r *rig) wantType(n cuda.GraphNode, want cuda.NodeType) {
	r.t.Helper()
	kind, err := r.GraphNodeGetType(n)
	r.must(err)
	same(r, "node type", kind, want)
}

func TestConformanceGraphs(t *testing.T) {
	conform(t, "captured work runs at each launch and not before", func(r *rig) {
		s, p := r.stream(), r.memory()
		r.must(r.kernels.Fill(s, p, page, 0))
		x := r.instantiate(r.capture(s, func() { r.must(r.kernels.Add(s, p, p, page, 1)) }))
		r.holds("before a launch", s, p, page, 0)
		r.must(r.GraphLaunch(x, s), r.GraphLaunch(x, s))
		r.holds("after two launches", s, p, page, 2)
	})
	conform(t, "a copy of unmapped memory can be instantiated, and a fill cannot", func(r *rig) {
		s, p := r.stream(), r.reserve(1)
		r.mapPages(p, r.handle(1))
		copying := r.capture(s, func() { r.must(r.MemcpyAsync(p, p.Add(page/2), page/2, s)) })
		filling := r.capture(s, func() { r.must(r.MemsetD8Async(p, 0, page, s)) })
		r.must(r.MemUnmap(p, page))
		r.instantiate(copying)
		r.want("GraphInstantiate", errorOf(r.GraphInstantiate(filling)), cuda.ErrInvalidValue)
	})
	conform(t, "a stream joins by waiting for a captured event", func(r *rig) {
		s, fork, unrelated, e := r.stream(), r.stream(), r.stream(), r.event()
		a, b, c := r.memory(), r.memory(), r.memory()
		var id uint64
		g := r.capture(s, func() {
			r.sameNodes("dependencies at the start", r.info(s).Dependencies)
			root := r.added(s, r.kernels.Fill(s, a, page, 1))
			r.follow(fork, s, e)
			origin, joined := r.info(s), r.info(fork)
			id = origin.ID
			same(r, "the fork's status", joined.Status, cuda.CaptureActive)
			same(r, "the fork's capture", joined.ID, id)
			same(r, "the fork's graph", joined.Graph, origin.Graph)
			r.wantStatus("an unrelated stream", unrelated, cuda.CaptureNone)
			r.sameNodes("the fork's dependencies", joined.Dependencies, root)
			left, right := r.added(s, r.kernels.Add(s, b, a, page, 1)), r.added(fork, r.kernels.Add(fork, c, a, page, 2))
			r.follow(s, fork, e)
			r.sameNodes("dependencies after the join", r.info(s).Dependencies, left, right)
			r.wantStatus("the fork after the join", fork, cuda.CaptureActive)
			last := r.added(s, r.kernels.Add(s, a, c, page, 4))
			edges, edgesErr := r.GraphNodeGetDependencies(last, nil)
			nodes, nodesErr := r.GraphGetNodes(origin.Graph, nil)
			r.must(edgesErr, nodesErr)
			r.sameNodes("edges into the last node", edges, left, right)
			r.sameNodes("nodes of the open graph", nodes, root, left, right, last)
		})
		r.wantStatus("the fork after the end", fork, cuda.CaptureNone)
		r.must(r.GraphLaunch(r.instantiate(g), s))
		r.holds("through both branches", s, a, page, 7)
		r.capture(s, func() { same(r, "a second capture has the same id", r.info(s).ID == id, false) })
	})
	conform(t, "a join depends on the fork's last node, and perhaps on its ancestors", func(r *rig) {
		s, fork, e, p := r.stream(), r.stream(), r.event(), r.memory()
		r.capture(s, func() {
			root := r.added(s, r.kernels.Fill(s, p, page, 1))
			r.follow(fork, s, e)
			last := r.added(fork, r.kernels.Fill(fork, p, page, 2))
			r.follow(s, fork, e)
			tips := r.info(s).Dependencies
			r.t.Logf("the ancestor is listed: %v", slices.Contains(tips, root))
			r.sameNodes("dependencies", slices.DeleteFunc(tips, func(n cuda.GraphNode) bool { return n == root }), last)
		})
	})
	conform(t, "an unused captured event is harmless and can be recorded again", func(r *rig) {
		s, e, p := r.stream(), r.event(), r.memory()
		g := r.capture(s, func() { r.must(r.kernels.Fill(s, p, page, 1), r.EventRecord(e, s)) })
		nodes, err := r.GraphGetNodes(g, nil)
		r.must(err)
		same(r, "nodes", len(nodes), 1)
		x := r.instantiate(g)
		r.must(r.GraphLaunch(x, s))
		resume := r.kernels.Hold(s)
		r.must(r.EventRecord(e, s))
		r.wantDone("the event recorded again", e, false)
		resume()
		r.must(r.EventSynchronize(e))
		r.holds("from the graph", s, p, page, 1)
	})
	conform(t, "an event from a finished capture is invalid until recorded again", func(r *rig) {
		s, e, p := r.stream(), r.event(), r.memory()
		r.capture(s, func() { r.must(r.kernels.Fill(s, p, page, 1), r.EventRecord(e, s)) })
		r.want("EventQuery", errorOf(r.EventQuery(e)), cuda.ErrInvalidValue)
		r.want("StreamWaitEvent", r.StreamWaitEvent(s, e), cuda.ErrInvalidValue)
		r.wantUsable("the stream", s, p)
	})
	conform(t, "a child graph node holds a copy of its graph, and runs it in its turn", func(r *rig) {
		s, p := r.stream(), r.memory()
		inner := r.capture(s, func() { r.must(r.kernels.Add(s, p, p, page, 1)) })
		child := r.capture(s, func() { r.must(r.kernels.CaptureGraph(s, inner), r.kernels.Add(s, p, p, page, 2)) })
		var n cuda.GraphNode
		g := r.capture(s, func() {
			r.must(r.kernels.Fill(s, p, page, 0))
			n = r.added(s, r.kernels.CaptureGraph(s, child))
			r.must(r.kernels.Add(s, p, p, page, 4))
		})
		r.wantType(n, cuda.NodeGraph)
		embedded, err := r.GraphChildGraphNodeGetGraph(n)
		r.must(err)
		same(r, "the node's graph is the one given", embedded == child, false)
		nodes, err := r.GraphGetNodes(embedded, nil)
		r.must(err)
		same(r, "the child's nodes", len(nodes), 2)
		r.must(r.GraphLaunch(r.instantiate(g), s))
		r.holds("through both levels", s, p, page, 7)
	})
	conform(t, "nodes give their addresses", func(r *rig) {
		s, a, b := r.stream(), r.memory(), r.window(r.handle(1))
		host, _ := r.pinned()
		var kernel, fill cuda.GraphNode
		copies := map[cuda.GraphNode][2]cuda.DevicePtr{}
		r.capture(s, func() {
			kernel = r.added(s, r.kernels.Add(s, a.Add(256), b.Add(512), 400, 9))
			fill = r.added(s, r.MemsetD32Async(b.Add(64), 1, 100, s))
			for _, c := range [][2]cuda.DevicePtr{{a.Add(8), b.Add(24)}, {b, host.Add(16)}, {host.Add(32), a}} {
				copies[r.added(s, r.MemcpyAsync(c[0], c[1], 100, s))] = c
			}
		})
		r.wantType(kernel, cuda.NodeKernel)
		want := []byte("kept")
		for _, word := range []uint64{uint64(a) + 256, uint64(b) + 512, 100} {
			want = binary.LittleEndian.AppendUint64(want, word)
		}
		want = binary.LittleEndian.AppendUint32(want, 9)
		if params, err := r.GraphKernelNodeGetParams(kernel, []byte("kept")); err != nil || !slices.Equal(params, want) {
			r.t.Errorf("kernel parameters: got % x, %v, want % x", params, err, want)
		}
		r.wantType(fill, cuda.NodeMemset)
		dst, err := r.GraphMemsetNodeGetParams(fill)
		r.want("GraphMemsetNodeGetParams", err, nil)
		same(r, "the fill's address", dst, b.Add(64))
		for n, want := range copies {
			r.wantType(n, cuda.NodeMemcpy)
			dst, src, err := r.GraphMemcpyNodeGetParams(n)
			r.want("GraphMemcpyNodeGetParams", err, nil)
			same(r, "the copy's addresses", [2]cuda.DevicePtr{dst, src}, want)
		}
	})
	conform(t, "launches of one graph are ordered across streams", func(r *rig) {
		s, other, p := r.stream(), r.stream(), r.memory()
		x := r.instantiate(r.capture(s, func() { r.must(r.kernels.Add(s, p, p, page, 1)) }))
		r.must(r.GraphLaunch(x, s), r.StreamSynchronize(s))
		resume := r.kernels.Hold(s)
		r.must(r.kernels.Fill(s, p, page, 0), r.GraphLaunch(x, s), r.GraphLaunch(x, other))
		resume()
		r.holds("after both launches", other, p, page, 2)
	})
	conform(t, "destroying a graph leaves its launch running", func(r *rig) {
		s, p := r.stream(), r.memory()
		r.begin(s, cuda.CaptureRelaxed)
		r.must(r.kernels.Add(s, p, p, page, 1))
		g, err := r.StreamEndCapture(s)
		r.must(err)
		x, err := r.GraphInstantiate(g)
		r.must(err, r.GraphDestroy(g), r.kernels.Fill(s, p, page, 0))
		resume := r.kernels.Hold(s)
		r.must(r.GraphLaunch(x, s), r.GraphExecDestroy(x))
		resume()
		r.holds("from the destroyed graph", s, p, page, 1)
	})
}
