package cuda_test

import (
	"slices"
	"testing"
	"time"

	"github.com/gpumem/gpumem/cuda"
)

func TestConformanceNodes(t *testing.T) {
	conform(t, "memory operations run in order, and their nodes give their addresses", func(r *rig) {
		s, p := r.stream(), r.window(r.handle(1)).Add(64)
		r.must(r.StreamWriteValue32(s, p, 5), r.StreamWaitValue32(s, p, 4))
		r.holds("from the write", s, p, 4, 5)
		g := r.capture(s, func() {
			for _, n := range []cuda.GraphNode{r.added(s, r.StreamWriteValue32(s, p, 7)), r.added(s, r.StreamWaitValue32(s, p, 7))} {
				r.wantType(n, cuda.NodeBatchMemOp)
				if got, err := r.GraphBatchMemOpNodeGetParams(n, []cuda.DevicePtr{1}); err != nil || !slices.Equal(got, []cuda.DevicePtr{1, p}) {
					r.t.Errorf("addresses: got %#x, %v, want 1 and %#x", got, err, p)
				}
			}
		})
		r.must(r.GraphLaunch(r.instantiate(g), s))
		r.holds("from the graph's write", s, p, 4, 7)
	})
	for name, kind := range map[string]cuda.NodeType{"an empty": cuda.NodeEmpty, "a conditional": cuda.NodeConditional, "an allocation": cuda.NodeMemAlloc} {
		conform(t, name+" node tells its type", func(r *rig) {
			s := r.stream()
			r.capture(s, func() { r.wantType(r.added(s, r.kernels.CaptureNode(s, kind)), kind) })
		})
	}
	conform(t, "a kernel node of an open capture has a name, parameters and its stream's priority", func(r *rig) {
		p := r.memory()
		s, err := r.StreamCreateWithPriority(cuda.StreamNonBlocking, -2)
		r.must(err)
		r.later("StreamDestroy", func() error { return r.StreamDestroy(s) })
		r.capture(s, func() {
			n := r.added(s, r.kernels.Fill(s, p, page, 1))
			name, nameErr := r.GraphKernelNodeGetName(n)
			priority, priorityErr := r.GraphKernelNodeGetPriority(n)
			params, paramsErr := r.GraphKernelNodeGetParams(n, nil)
			r.must(nameErr, priorityErr, paramsErr)
			same(r, "name", name, "fill")
			same(r, "priority", priority, -2)
			same(r, "bytes of parameters", len(params), 20)
		})
	})
	conform(t, "a cursor gives each node of an open capture once", func(r *rig) {
		s, fork, e, a, b := r.stream(), r.stream(), r.event(), r.memory(), r.memory()
		var cursor cuda.NodeCursor
		next := func() []cuda.GraphNode {
			info := r.info(s)
			nodes, err := cursor.Next(r, info.Graph, info.Dependencies, nil)
			r.must(err)
			return nodes
		}
		r.capture(s, func() {
			r.sameNodes("at the start", next())
			first, second := r.added(s, r.kernels.Fill(s, a, page, 1)), r.added(s, r.kernels.Fill(s, a, page, 2))
			r.sameNodes("on the stream", next(), first, second)
			if r.kernels.Sim != nil {
				same(r, "lists of the whole graph", r.kernels.Sim.Calls("GraphGetNodes"), 0)
			}
			r.follow(fork, s, e)
			third, aside := r.added(s, r.kernels.Fill(s, a, page, 3)), r.added(fork, r.kernels.Fill(fork, b, page, 4))
			walked, err := cursor.Walk(r, []cuda.GraphNode{third}, nil)
			r.must(err)
			r.sameNodes("walking back", walked, third)
			r.sameNodes("on a fork that it was not told of", next(), aside)
			r.follow(s, fork, e)
			r.sameNodes("after the join", next())
		})
	})
	conform(t, "a graph that allocates launches twice only if it frees by itself", func(r *rig) {
		s := r.stream()
		for flags, want := range map[cuda.InstantiateFlags]error{0: cuda.ErrInvalidValue, cuda.InstantiateAutoFree: nil} {
			x, err := r.GraphInstantiateWithFlags(r.capture(s, func() { r.must(r.kernels.CaptureNode(s, cuda.NodeMemAlloc)) }), flags)
			r.must(err, r.GraphLaunch(x, s))
			r.want("the second launch", r.GraphLaunch(x, s), want)
			r.must(r.StreamSynchronize(s), r.GraphExecDestroy(x))
		}
	})
}

// object returns a user object, and a check of whether it has been destroyed.
func (r *rig) object() (o cuda.UserObject, wantDestroyed func(when string, want bool)) {
	destroyed := make(chan struct{})
	o, err := r.UserObjectCreate(func() { close(destroyed) })
	r.must(err)
	return o, func(when string, want bool) {
		r.t.Helper()
		patience := 20 * time.Millisecond
		if want {
			patience = 2 * time.Second
		}
		select {
		case <-destroyed:
			same(r, "destroyed "+when, true, want)
		case <-time.After(patience):
			same(r, "destroyed "+when, false, want)
		}
	}
}

func TestConformanceUserObjects(t *testing.T) {
	conform(t, "releasing the only reference destroys it", func(r *rig) {
		o, wantDestroyed := r.object()
		r.must(r.UserObjectRelease(o))
		wantDestroyed("after the release", true)
	})
	conform(t, "it lasts until the last launch of a destroyed graph has finished", func(r *rig) {
		s, other, p := r.stream(), r.stream(), r.memory()
		o, wantDestroyed := r.object()
		r.begin(s, cuda.CaptureRelaxed)
		r.must(r.GraphRetainUserObject(r.info(s).Graph, o), r.kernels.Fill(s, p, page, 1))
		g, err := r.StreamEndCapture(s)
		r.must(err)
		x, err := r.GraphInstantiate(g)
		r.must(err, r.GraphDestroy(g))
		wantDestroyed("while the executable lives", false)
		resume := r.kernels.Hold(other)
		r.must(r.GraphLaunch(x, other), r.GraphExecDestroy(x))
		wantDestroyed("while the launch is held", false)
		resume()
		wantDestroyed("after the launch", true)
		r.holds("on a stream that only the destructor orders", s, p, page, 1)
	})
	conform(t, "a broken capture destroys it", func(r *rig) {
		s := r.stream()
		o, wantDestroyed := r.object()
		r.begin(s, cuda.CaptureRelaxed)
		r.must(r.GraphRetainUserObject(r.info(s).Graph, o))
		r.want("StreamSynchronize", r.StreamSynchronize(s), cuda.ErrCaptureUnsupported)
		r.want("StreamEndCapture", r.discard(s), cuda.ErrCaptureInvalidated)
		wantDestroyed("after the capture", true)
	})
}
