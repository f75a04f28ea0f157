package trace

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

func TestLongestKeepsTheLongest(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for _, keep := range []int{1, 3, 100, 1000} {
		l, all := longest{keep: keep}, make([]time.Duration, 1000)
		for i := range all {
			all[i] = time.Duration(random.IntN(300))
			l.add(all[i])
		}
		slices.Sort(all)
		if got, want := l.sorted(), all[len(all)-keep:]; !slices.Equal(got, want) {
			t.Errorf("the longest %d are %v, want %v", keep, got, want)
		}
	}
}

// A sleep gives a time a lower bound, however busy the machine is.
const nap = 20 * time.Millisecond

// slowToGrow returns a config whose device naps whenever it is asked for memory.
func slowToGrow(t *testing.T) alloc.Config {
	d := testdevice.Sim(t, sim.Config{})
	d.Sim.SetHook(func(call string) {
		if call == "MemCreate" {
			time.Sleep(nap)
		}
	})
	return alloc.Config{Driver: d.Driver}
}

func TestColdLatencyFindsTheMiss(t *testing.T) {
	tr := mustRead(t, strings.Repeat("a 0 1000 0\nf 0\n", 5000))
	got, err := tr.ColdLatency(t.Context(), Options{Config: slowToGrow(t)})
	if err != nil || got.Slowest < nap || got.P999 >= got.Slowest {
		t.Errorf("one miss among 10,000 calls gives %+v, %v", got, err)
	}
	if got, err := mustRead(t, "step").ColdLatency(t.Context(), Options{Config: slowToGrow(t)}); err != nil || got != (Latency{}) {
		t.Errorf("no calls give %+v, %v", got, err)
	}
}

func TestHalvesAreOfTheCalls(t *testing.T) {
	// The first and third calls miss. Half of the lines would part them elsewhere.
	tr := mustRead(t, "a 0 1000 0\na 1 1000 0\na 2 33554432 0\nf 2\n"+strings.Repeat("step\n", 10))
	result, err := tr.Replay(t.Context(), Options{Config: slowToGrow(t), Passes: 1})
	if err != nil {
		t.Fatal(err)
	}
	if first := result.Passes[0]; first.SecondHalf < nap || first.Time-first.SecondHalf < nap {
		t.Errorf("of %v the second half took %v, and each half has a miss", first.Time, first.SecondHalf)
	}
	r := Result{Calls: 5, Passes: []Pass{{Time: 100, SecondHalf: 30}}}
	if whole, half := r.ColdNanoseconds(); whole != 20 || half != 10 {
		t.Errorf("a call takes %v and %v, want 20 and 10", whole, half)
	}
}
