package pools_test

import (
	"math/rand/v2"
	"strings"
	"sync"
	"testing"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/pools"
)

func TestIDsAreNeverReused(t *testing.T) {
	seen := map[pools.ID]bool{pools.Default: true}
	for range 1000 {
		handle := pools.New()
		id := handle.ID()
		if handle.Release(); seen[id] {
			t.Fatalf("ID %v was given twice", id)
		}
		seen[id] = true
	}
	if got := pools.ID(42).String(); got != "42" {
		t.Errorf("ID 42 prints as %q", got)
	}
}

func TestCountsFollowAModel(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		refs := []*pools.Ref{pools.New()}
		pool, open := refs[0], map[*pools.Ref]pools.Use{refs[0]: pools.Handle}
		for step := range 60 {
			ref := refs[random.IntN(len(refs))]
			use, isOpen := open[ref]
			ok, counts := isOpen, pool.Counts
			switch action := random.IntN(4); {
			case action <= 1:
				var added *pools.Ref
				if added, ok = ref.Acquire(pools.Use(action)); ok {
					refs, open[added] = append(refs, added), pools.Use(action)
				}
			case action == 2 && use == pools.Capture:
				ref.Finish()
				open[ref] = pools.Graph
			case action == 3:
				var left pools.Counts
				left, ok = ref.Release()
				counts = func() pools.Counts { return left }
				delete(open, ref)
			}
			var want pools.Counts
			for _, use := range open {
				want[use]++
			}
			_, stillOpen := open[ref]
			if ok != isOpen || ref.Released() == stillOpen || counts() != want || pool.Counts().Total() != len(open) {
				t.Fatalf("seed %d, step %d: ok is %t on a use that was open: %t; counts %v, want %v", seed, step, ok, isOpen, counts(), want)
			}
		}
	}
}

func TestRacingReleasesTakeOneCount(t *testing.T) {
	keeper := pools.New()
	for range 200 {
		shared, _ := keeper.Acquire(pools.Handle)
		var released atomic.Int32
		var racers sync.WaitGroup
		for range 4 {
			racers.Go(func() {
				if _, ok := shared.Release(); ok {
					released.Inc()
				}
			})
		}
		racers.Wait()
		if counts := keeper.Counts(); released.Load() != 1 || counts != (pools.Counts{pools.Handle: 1}) {
			t.Fatalf("%d releases succeeded and left %v", released.Load(), counts)
		}
	}
}

func TestFinishPanicsUnlessTheCaptureIsOpen(t *testing.T) {
	handle := pools.New()
	abandoned, _ := handle.Acquire(pools.Capture)
	abandoned.Release()
	graph, _ := handle.Acquire(pools.Capture)
	graph.Finish()
	for name, ref := range map[string]*pools.Ref{"handle": handle, "abandoned": abandoned, "graph": graph} {
		t.Run(name, func(t *testing.T) {
			defer func() {
				if message, _ := recover().(string); !strings.Contains(message, "[1 0 1]") {
					t.Errorf("got panic %q, want one with the counts", message)
				}
			}()
			ref.Finish()
		})
	}
}
