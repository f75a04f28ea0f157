package trace

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/alloc"
)

// trimmed has a trim after each step of a trace.
func trimmed(t *testing.T, tr *Trace) *Trace {
	text := strings.ReplaceAll(textOf(t, tr), "step\n", "step\nempty\n")
	if !strings.Contains(text, "empty") {
		t.Fatal("the trace has no steps")
	}
	return mustRead(t, text)
}

func TestTightLimitWithATrimAfterEachStep(t *testing.T) {
	longTest(t)
	for _, name := range slices.Concat(slices.Collect(maps.Keys(eagerRecordings)), longRecordings) {
		t.Run(name, func(t *testing.T) {
			tr := trimmed(t, recording(t, name))
			replay(t, nil, tr, Options{Config: tightLimit(tr), Passes: 1})
			replay(t, nil, tr, Options{Config: tightLimit(tr), Passes: 1, UndeclaredUses: true})
		})
	}
}

// residualSteps trains eight blocks of two layers, with a hidden state of a size.
func (w *workload) residualSteps(steps int, size float64) {
	const blocks, weight = 8, 32 * mib
	for range 2 * blocks {
		w.alloc(weight, 0)
	}
	for range steps {
		var saved [][3]int
		x := w.alloc(size, 0)
		for range blocks {
			wide, active, narrow := w.alloc(4*size, 0), w.alloc(4*size, 0), w.alloc(size, 0)
			saved, x = append(saved, [3]int{x, wide, active}), w.alloc(size, 0)
			w.free(narrow)
		}
		w.free(w.alloc(2*size, 0), w.alloc(2*size, 0), w.alloc(2*size, 0), w.alloc(512, 0))
		var gradients []int
		for _, block := range slices.Backward(saved) {
			active := w.alloc(4*size, 0)
			gradients = append(gradients, w.alloc(weight, 0), w.alloc(4096, 0))
			w.free(block[2])
			wide := w.alloc(4*size, 0)
			w.free(active, block[1])
			narrow := w.alloc(size, 0)
			gradients = append(gradients, w.alloc(weight, 0), w.alloc(16384, 0))
			w.free(wide, block[0], x)
			x = narrow
		}
		w.free(append(gradients, x)...)
		fmt.Fprintln(&w.text, "step")
	}
}

// PyTorch's expandable segments make, map and release a step's memory in pages of 20 MiB. Its other calls
// are left out of its count here, and ours are not.
func TestStepThatEndsInATrimMapsFewPages(t *testing.T) {
	for name, c := range map[string]struct {
		size             float64
		limit, timesPeer int64
	}{
		"no limit":                {32 * mib, 0, 1},
		"a limit":                 {32 * mib, 7168 * mib, 1},
		"odd sizes with no limit": {27.3 * mib, 0, 1},
		"odd sizes under a limit": {27.3 * mib, 7168 * mib, 2},
	} {
		run := func(steps int) (calls, peak int64) {
			w := new(workload)
			w.residualSteps(steps, c.size)
			tr := trimmed(t, mustRead(t, w.text.String()))
			return replay(t, nil, tr, Options{Config: alloc.Config{Limit: c.limit}, Passes: 1, UndeclaredUses: true}).Passes[0].MemoryCalls, tr.PeakLive()
		}
		before, _ := run(3)
		after, peak := run(4)
		const weights = 512 * mib
		if peer := 3 * (peak - weights) / (20 * mib); after-before > c.timesPeer*peer {
			t.Errorf("%s: the fourth step makes %d driver memory calls, and the peer %d", name, after-before, peer)
		}
	}
}
