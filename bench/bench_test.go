package main

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/trace"
)

// roleVariable makes the test binary play another program.
const roleVariable = "GPUMEM_TEST_ROLE"

func TestMain(m *testing.M) {
	switch os.Getenv(roleVariable) {
	case "peer":
		playPeer(os.Args[1])
	case "crashing peer":
		fmt.Fprintln(os.Stderr, "no CUDA here")
		os.Exit(1)
	case "wordy peer":
		fmt.Println("no private pools")
	case "bench":
		main()
	default:
		os.Exit(m.Run())
	}
}

// playPeer stands in for torch_replay.cpp. Its peak is the number of traces that
// this process has been given.
func playPeer(argument string) {
	if argument == "micro" {
		fmt.Println("pair_ns_1_1 4321 snapshot_ns_1000 765000")
		return
	}
	warmTime := 300
	if strings.Contains(os.Getenv("PYTORCH_ALLOC_CONF"), "expandable") {
		warmTime = 200
	}
	served, supported := 0, true
	for in := bufio.NewScanner(os.Stdin); in.Scan(); {
		word, passes, _ := strings.Cut(in.Text(), " ")
		supported = supported && word != "wait"
		if word != "run" {
			continue
		}
		served++
		if supported {
			fmt.Printf("warm_ns %d cold_ns %s second_half_ns 7 p999_us 8 slowest_us 9 peak_reserved_MiB %[3]d graph_pool_MiB %[3]d", warmTime, passes, served)
		}
		fmt.Println()
		supported = true
	}
}

// newBench returns a short run on the simulated device, with the test binary as the peers.
func newBench(t *testing.T, role string, sections []string, traces ...string) (*bench, *strings.Builder) {
	t.Setenv(roleVariable, role)
	out := new(strings.Builder)
	b := &bench{Sections: sections, Driver: "sim", Rounds: 2, Passes: 3, Peers: true, PeerProgram: os.Args[0], out: out, pairs: 100, events: 1000}
	for i, text := range traces {
		path := filepath.Join(t.TempDir(), fmt.Sprint("trace", i, ".trace"))
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		b.Traces = append(b.Traces, path)
	}
	return b, out
}

func wantIn(t *testing.T, text string, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if !strings.Contains(text, want) {
			t.Errorf("%q is not in:\n%s", want, text)
		}
	}
}

const tiny, graph = "a 0 1048576 0\nf 0\n", "capture 0 0\na 0 2097152 0\nend\n"

func TestWholeRun(t *testing.T) {
	b, out := newBench(t, "peer", []string{"traces", "calls", "observers", "others", "waits", "hits"}, tiny, tiny+"wait 0 1\n", tiny, graph, graph)
	if err := b.run(); err != nil {
		t.Fatal(err)
	}
	wantIn(t, out.String(), "SIMULATED",
		"| 300 / 3 / 7 | 200 / 3 / 7 | 300 / 3 / 7 |", "| 8 / 9 | 8 / 9 | 8 / 9 |",
		"| - | - | - | - |\n| trace2 |", // the peers decline a trace with waits
		"| 4 | 4 | 4 | 4 |",             // one process serves every round and trace,
		"| 7 | 7 |", "| 1 | 1 |",        // but the one after a trace with graphs is new
		"| 4,321 |", "| 765 |", "| sampled stacks |", "| `Announce` |", "| 64 fills of 1 GiB |", "| a snapshot with 1,000 events |")

	manual, err := os.ReadFile("../docs/performance.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, table := range strings.Split(out.String(), "### ")[1:] {
		head, _, _ := strings.Cut(table, "|---")
		if !strings.Contains(string(manual), "### "+head) {
			t.Errorf("docs/performance.md has no table that begins:\n%s", head)
		}
	}
}

func TestAFailureCostsNoOtherFigure(t *testing.T) {
	for role, want := range map[string]string{"crashing peer": "no CUDA here", "wordy peer": "PyTorch default: "} {
		b, out := newBench(t, role, []string{"traces", "observers"}, "f 1\n", tiny)
		err := b.run()
		if err == nil {
			t.Fatalf("a %s gives no error", role)
		}
		wantIn(t, err.Error(), want, "buffer 1 is not live")
		wantIn(t, out.String(), "| trace1 | 2 |", "| - | - | - | - |", "| sampled stacks |")
	}
}

func TestBundledTracesAreAllThere(t *testing.T) {
	recorded, _ := filepath.Glob("../trace/testdata/*.trace.gz")
	generated, _ := filepath.Glob("../trace/testdata/*/*.trace.gz")
	unlisted := len(recorded) + len(generated)
	for _, g := range bundledGroups() {
		for _, path := range g.paths {
			if _, err := os.Stat(filepath.Join("..", path)); err != nil {
				t.Error(err)
			}
			unlisted--
		}
	}
	if unlisted != 0 {
		t.Errorf("%d traces are in no group", unlisted)
	}
}

func TestRatiosAreAgainstTheBestPeer(t *testing.T) {
	tr, err := trace.Read(strings.NewReader("a 0 104857600 0"))
	if err != nil {
		t.Fatal(err)
	}
	side := func(rounds ...float64) figures {
		best := figures{}
		for _, value := range rounds {
			best.keepLeast(figures{warm: value, cold: 10 + value, secondHalf: 5, coldReserved: 100 + value, reserved: 101 + value, lastCalls: 1})
		}
		return best
	}
	groups := []group{{name: "both", contests: []contest{
		{"one", tr, side(11, 10, 12), side(30), []figures{side(20), side(50), side(90)}},
		{"two", tr, side(10), side(30), []figures{side(300), side(200), side(80)}},
	}}}
	var out strings.Builder
	b := &bench{out: &out}
	if b.timeTable(groups) != nil || b.wasteTable(groups) != nil {
		t.Fatal("the tables were not written")
	}
	wantIn(t, out.String(),
		"| one | 1 | 10 / 20 / 5 | 20 / 30 / 5 | 50 / 60 / 5 | 90 / 100 / 5 | 2.00x / 1.50x / 1.00x |", "| 8.00x / 4.50x / 1.00x |",
		"| geometric mean of both |  |  |  |  |  | 4.00x / 2.60x / 1.00x |",
		"| total of both | 200 | 20 | 320 | 250 | 170 | 100 | 22 | 62 | 2 |")
}

// importer stands in for CUDA IPC, which cannot reach another process's simulated device.
type importer struct{ cuda.Driver }

func (d importer) IpcOpenMemHandle(cuda.IPCHandle) (cuda.DevicePtr, error) {
	return d.MemAlloc(64 * mib)
}
func (d importer) IpcCloseMemHandle(p cuda.DevicePtr) error { return d.MemFree(p) }

func TestImportFromASecondProcess(t *testing.T) {
	t.Setenv(roleVariable, "bench")
	err := withRig(alloc.Config{Driver: importer{sim.New(sim.Config{})}}, func(r *rig) error {
		err := r.importFrom(exec.Command(os.Args[0], "--exporter", "--driver", "sim"))
		wantIn(t, fmt.Sprint(r.names), "`Import` of", "`Import.Close`")
		return err
	})
	if err != nil {
		t.Error(err)
	}
}
