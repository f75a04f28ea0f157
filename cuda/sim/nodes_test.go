package sim_test

import (
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

func (w *world) tip() cuda.GraphNode { return must(w.StreamGetCaptureInfo(w.s, nil)).Dependencies[0] }

func TestUnreadableNodesTouchMemory(t *testing.T) {
	for _, kind := range []cuda.NodeType{cuda.NodeHost, cuda.NodeEventRecord, cuda.NodeSemaphoreWait, cuda.NodeConditional, 99} {
		w := newWorld(t, sim.Config{})
		x := w.graph(func() {
			check(w.CaptureNode(w.s, kind, sim.Write(w.p, 8)))
			if got := must(w.GraphNodeGetType(w.tip())); got != kind {
				t.Errorf("a node of type %d has type %d", kind, got)
			}
		})
		check(w.MemUnmap(w.p, page), w.GraphLaunch(x, w.s))
		wantErr(t, "the launch", w.Err(), sim.ErrBadAccess)
	}
}

func TestFreeNodeAllowsASecondLaunch(t *testing.T) {
	w := newWorld(t, sim.Config{})
	x := w.graph(func() { check(w.CaptureNode(w.s, cuda.NodeMemAlloc), w.CaptureNode(w.s, cuda.NodeMemFree)) })
	check(w.GraphLaunch(x, w.s))
	wantErr(t, "the second launch", w.GraphLaunch(x, w.s), nil)
}

func TestNamedKernelAndItsPriority(t *testing.T) {
	w, ranAt := newWorld(t, sim.Config{}), 1
	w.Register("note", nil, func(k *sim.Kernel) { ranAt = k.Priority() })
	w.s = must(w.StreamCreateWithPriority(cuda.StreamNonBlocking, -1))
	check(w.StreamBeginCapture(w.s, cuda.CaptureRelaxed), w.Launch(w.s, "note"), w.EnqueueNamed(w.s, "ncclDevKernel_Generic"))
	if name := must(w.GraphKernelNodeGetName(w.tip())); name != "ncclDevKernel_Generic" {
		t.Errorf("the name is %q", name)
	}
	g := must(w.StreamEndCapture(w.s))
	for flags, want := range map[cuda.InstantiateFlags]int{0: 0, cuda.InstantiateNodePriority: -1} {
		if check(w.GraphLaunch(must(w.GraphInstantiateWithFlags(g, flags)), w.t)); ranAt != want {
			t.Errorf("with flags %d the kernel ran at priority %d, want %d", flags, ranAt, want)
		}
	}
}

func TestMemoryOperationsRefuseManagedMemory(t *testing.T) {
	w := newWorld(t, sim.Config{})
	p := must(w.MemAllocManaged(page))
	wantErr(t, "a write", w.StreamWriteValue32(w.s, p.Add(4), 1), cuda.ErrInvalidValue)
	wantErr(t, "a wait", w.StreamWaitValue32(w.s, p, 0), cuda.ErrInvalidValue)
	check(w.StreamWriteValue32(w.s, w.p, 1))
}
