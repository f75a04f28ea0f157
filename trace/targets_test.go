package trace

import (
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

// eagerRecordings gives the MiB that the best of the three peers wastes on each, as
// the bench command measures it.
var eagerRecordings = map[string]int64{
	"gpt2-train": 905, "llama-finetune": 1233, "llama-generate": 281, "resnet-multiscale": 40, "bert-streams": 292,
}

var longRecordings = []string{"long-finetune", "long-prefill"}

var graphRecordings = []string{"graphs-ascending", "graphs-descending"}

var recordings sync.Map

func recording(tb testing.TB, name string) *Trace {
	tb.Helper()
	open, _ := recordings.LoadOrStore(name, sync.OnceValues(func() (*Trace, error) { return Open("testdata/" + name + ".trace.gz") }))
	tr, err := open.(func() (*Trace, error))()
	if err != nil {
		tb.Fatal(err)
	}
	return tr
}

// longTest runs beside the other long tests, unless they would share a GPU.
func longTest(t *testing.T) {
	if testing.Short() {
		t.Skip("it replays whole workloads on one goroutine")
	}
	if os.Getenv("GPUMEM_TEST_GPU") != "1" {
		t.Parallel()
	}
}

func tightLimit(tr *Trace) alloc.Config {
	return alloc.Config{Limit: tr.PeakLive() + tr.PeakLive()/200 + 64*mib}
}

func TestWasteOnBothDevices(t *testing.T) {
	longTest(t)
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		var total int64
		for name, bestPeer := range eagerRecordings {
			tr := recording(t, name)
			result := replay(t, d, tr, Options{})
			waste := wasteMiB(tr, result)
			if total += waste; waste < 0 || waste > bestPeer+32 {
				t.Errorf("%s wastes %d MiB, and the best peer %d", name, waste, bestPeer)
			}
			if calls := result.Passes[5].MemoryCalls; calls != 0 {
				t.Errorf("%s makes %d driver memory calls in the sixth pass", name, calls)
			}
		}
		if t.Logf("%d MiB of waste in all", total); total > 400 {
			t.Error("that is over 400")
		}
	})
}

// Most of a first pass is the driver's time for each page that is made or mapped.
func TestFirstPassOfAVaryingWorkloadMapsFewPages(t *testing.T) {
	longTest(t)
	for name, most := range map[string]int64{"long-finetune": 4600, "long-prefill": 1500} {
		if calls := replay(t, nil, recording(t, name), Options{Passes: 1}).Passes[0].MemoryCalls; calls > most {
			t.Errorf("%s makes %d driver memory calls, want at most %d", name, calls, most)
		}
	}
}

func TestServingOnSixStreamsSettles(t *testing.T) {
	longTest(t)
	for _, busy := range []bool{false, true} {
		if calls := replay(t, nil, recording(t, "vit-serve"), Options{Busy: busy}).Passes[5].MemoryCalls; calls != 0 {
			t.Errorf("busy %t: the sixth pass makes %d driver memory calls", busy, calls)
		}
	}
}

// After each wait for the device the streams share the idle memory out again. If the first ones took
// it in place of their own holes, the last would grow.
func TestStreamsWithUndeclaredUsesHoardLittle(t *testing.T) {
	longTest(t)
	tr := recording(t, "bert-streams")
	if waste := wasteMiB(tr, replay(t, nil, tr, Options{UndeclaredUses: true})); waste > 3300 {
		t.Errorf("it wastes %d MiB, want at most 3,300", waste)
	}
}

func TestBusyWasteOnBothDevices(t *testing.T) {
	longTest(t)
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		const torchExpandable = 4222
		tr := recording(t, "bert-streams")
		if waste := wasteMiB(tr, replay(t, d, tr, Options{Busy: true})); waste > torchExpandable {
			t.Errorf("it wastes %d MiB, and PyTorch's expandable mode %d", waste, torchExpandable)
		}
	})
}

func TestTightLimitOnBothDevices(t *testing.T) {
	longTest(t)
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		for _, name := range slices.Concat(slices.Collect(maps.Keys(eagerRecordings)), longRecordings, []string{"vit-serve"}) {
			tr := recording(t, name)
			config := tightLimit(tr)
			if peak, _ := replay(t, d, tr, Options{Config: config, Passes: 3}).PeakReserved(); peak > config.Limit {
				t.Errorf("%s reserves %d, past its limit of %d", name, peak, config.Limit)
			}
		}
	})
}

func TestVerifiedOnBothDevices(t *testing.T) {
	longTest(t)
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		for name := range eagerRecordings {
			replay(t, d, recording(t, name), Options{Passes: 1, Verify: true})
		}
		for _, name := range graphRecordings {
			replay(t, d, recording(t, name), Options{Passes: 1, Verify: true})
		}
		replay(t, d, announced(t, recording(t, graphRecordings[0])), Options{Passes: 1, Verify: true})
		// Here streams must wait for each other's memory.
		streams := recording(t, "bert-streams")
		replay(t, d, streams, Options{Config: tightLimit(streams), Passes: 1, Verify: true, Busy: true})
	})
}

// shuffledCaptures has only the captures of a recording, in another order. Each is
// followed by the frees of its outputs.
func shuffledCaptures(t *testing.T, tr *Trace, seed uint64) *Trace {
	var captures []string
	madeBy, open := map[string]int{}, false
	for row := range strings.Lines(textOf(t, tr)) {
		fields := strings.Fields(row)
		if fields[0] == "capture" {
			captures, open = append(captures, ""), true
		}
		if fields[0] == "f" {
			if i, captured := madeBy[fields[1]]; captured {
				captures[i] += row
			}
		} else if last := len(captures) - 1; open {
			if captures[last], open = captures[last]+row, fields[0] != "end"; fields[0] == "a" {
				madeBy[fields[1]] = last
			}
		}
	}
	rand.New(rand.NewPCG(seed, 0)).Shuffle(len(captures), func(i, j int) { captures[i], captures[j] = captures[j], captures[i] })
	return mustRead(t, strings.Join(captures, ""))
}

// announced has other code make each capture, after a trim, as PyTorch does.
func announced(t *testing.T, tr *Trace) *Trace {
	return mustRead(t, strings.ReplaceAll(textOf(t, tr), "capture ", "empty\nannounce "))
}

func TestGraphPoolOnBothDevices(t *testing.T) {
	longTest(t)
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		ascending := recording(t, graphRecordings[0])
		for name, tr := range map[string]*Trace{
			"ascending": ascending, "descending": recording(t, graphRecordings[1]),
			"shuffled": shuffledCaptures(t, ascending, 1), "shuffled again": shuffledCaptures(t, ascending, 2),
		} {
			for kind, tr := range map[string]*Trace{"captured": tr, "announced": announced(t, tr)} {
				_, pool := replay(t, d, tr, Options{Passes: 2}).PeakReserved()
				live := tr.GraphPeakLive()
				t.Logf("%s, %s: %d MiB for %d live", name, kind, pool/mib, live/mib)
				if tr.Captures() != 23 || pool < live || pool > live+live/20 {
					t.Errorf("%s, %s: %d captures, and the pool is not within 1.05x", name, kind, tr.Captures())
				}
			}
		}
	})
}
