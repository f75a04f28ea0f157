package cuda_test

import (
	"slices"
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

func (r *rig) wantEdges(n cuda.GraphNode, want ...cuda.Edge) {
	r.t.Helper()
	if got, err := r.GraphNodeGetEdges(n, nil); err != nil || !slices.Equal(got, want) {
		r.t.Errorf("edges: got %#x, %v, want %#x", got, err, want)
	}
}

func TestConformanceEdges(t *testing.T) {
	for name, data := range map[string]cuda.EdgeData{"launch-completion": cuda.EdgeLaunchCompletion, "programmatic": cuda.EdgeProgrammaticStart} {
		conform(t, "a "+name+" event makes a weak edge", func(r *rig) {
			s, fork, begun, e, a, b := r.stream(), r.stream(), r.event(), r.event(), r.memory(), r.memory()
			attributes := sim.LaunchAttributes{LaunchCompletion: begun}
			if data == cuda.EdgeProgrammaticStart {
				attributes = sim.LaunchAttributes{Programmatic: begun}
			}
			g := r.capture(s, func() {
				root := r.added(s, r.kernels.Fill(s, b, page, 1))
				r.must(r.kernels.SetNextLaunch(s, attributes))
				first := r.added(s, r.kernels.Fill(s, a, page, 5))
				r.must(r.StreamWaitEvent(fork, begun))
				weak := cuda.Edge{From: first, Data: data}
				if edges := r.info(fork).Edges(); !slices.Equal(edges, []cuda.Edge{weak}) {
					r.t.Errorf("the fork's edges: got %#x, want %#x", edges, weak)
				}
				second := r.added(fork, r.kernels.Add(fork, b, b, page, 1))
				r.wantEdges(first, cuda.Edge{From: root})
				r.wantEdges(second, weak)
				r.follow(s, fork, e)
				r.sameNodes("dependencies after the join", r.info(s).Dependencies, first, second)
			})
			r.must(r.GraphLaunch(r.instantiate(g), s))
			r.holds("from what the earlier kernel followed", s, b, page, 2)
		})
	}
	conform(t, "a kernel that overlaps follows weakly, and alone stands for its stream", func(r *rig) {
		s, a, b := r.stream(), r.memory(), r.memory()
		g := r.capture(s, func() {
			first := r.added(s, r.kernels.Fill(s, a, page, 1))
			r.must(r.kernels.SetNextLaunch(s, sim.LaunchAttributes{Overlap: true}))
			second := r.added(s, r.kernels.Fill(s, b, page, 2))
			third := r.added(s, r.kernels.Add(s, a, a, page, 2))
			r.wantEdges(second, cuda.Edge{From: first, Data: cuda.EdgeProgrammatic})
			r.wantEdges(third, cuda.Edge{From: second})
		})
		r.must(r.GraphLaunch(r.instantiate(g), s))
		r.holds("after the overlap", s, a, page, 3)
	})
}
