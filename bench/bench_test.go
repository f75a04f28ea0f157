package main

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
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
	wantIn(t, out.String(), "| geometric mean of 2, without trace1 |", "| total of 2, without trace1 |")
	checkManual(t, out.String())
}

// columnsByTitle returns the column names of each table that directly follows a third-level heading.
func columnsByTitle(markdown string) map[string][]string {
	tables := map[string][]string{}
	for _, section := range strings.Split(markdown, "\n### ")[1:] {
		if title, table, _ := strings.Cut(section, "\n\n"); strings.HasPrefix(table, "|") {
			head, _, _ := strings.Cut(table, "\n")
			tables[title] = strings.Split(strings.Trim(head, "| "), " | ")
		}
	}
	return tables
}

// checkManual checks that the benchmark printed each table that has a heading of its own in the manual.
// The manual may leave out tables and columns.
func checkManual(t *testing.T, output string) {
	t.Helper()
	manual, err := os.ReadFile("../docs/performance.md")
	if err != nil {
		t.Fatal(err)
	}
	printed, quoted := columnsByTitle(output), columnsByTitle(string(manual))
	if len(quoted) == 0 {
		t.Error("docs/performance.md has none of the benchmark's tables")
	}
	for title, columns := range quoted {
		for _, column := range columns {
			if !slices.Contains(printed[title], column) {
				t.Errorf("docs/performance.md has the column %q under %q, where the benchmark prints %q", column, title, printed[title])
			}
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
	for _, path := range bundledTraces() {
		if _, err := os.Stat(filepath.Join("..", path)); err != nil {
			t.Error(err)
		}
		unlisted--
	}
	if unlisted != 0 {
		t.Errorf("the benchmark leaves out %d traces", unlisted)
	}
}

// side returns an allocator's figures after one round for each value. That value is its time a call, and its MiB of waste.
func side(rounds ...float64) figures {
	best := figures{}
	for _, value := range rounds {
		best.keepLeast(figures{warm: value, cold: 10 + value, secondHalf: 5, coldReserved: 100 + value, reserved: 101 + value, lastCalls: 1})
	}
	return best
}

// tablesOf returns the tables of time and waste for contests on a trace that has 100 MiB live.
func tablesOf(t *testing.T, contests ...contest) string {
	t.Helper()
	tr, err := trace.Read(strings.NewReader("a 0 104857600 0"))
	if err != nil {
		t.Fatal(err)
	}
	for i := range contests {
		contests[i].trace, contests[i].busy = tr, side(30)
	}
	var out strings.Builder
	b := &bench{out: &out}
	if b.timeTable(contests) != nil || b.wasteTable(contests) != nil {
		t.Fatal("the tables were not written")
	}
	return out.String()
}

func TestRatiosAreAgainstTheBestPeer(t *testing.T) {
	wantIn(t, tablesOf(t,
		contest{name: "one", ours: side(11, 10, 12), peers: []figures{side(20), side(50), side(90)}},
		contest{name: "two", ours: side(10), peers: []figures{side(300), side(200), side(80)}}),
		"| one | 1 | 10 / 20 / 5 | 20 / 30 / 5 | 50 / 60 / 5 | 90 / 100 / 5 | 2.00x / 1.50x / 1.00x |", "| 8.00x / 4.50x / 1.00x |",
		"| geometric mean of all 2 |  |  |  |  |  | 4.00x / 2.60x / 1.00x |",
		"| total of all 2 | 200 | 20 | 320 | 250 | 170 | 100 | 22 | 62 | 2 |")
}

func TestTotalsCountEveryTraceThatEveryAllocatorRan(t *testing.T) {
	peers, noPeers := []figures{side(20), side(30), side(40)}, []figures{side(), side(), side()}
	wantIn(t, tablesOf(t,
		contest{name: "won", ours: side(10), peers: peers},
		contest{name: "declined", ours: side(1), peers: noPeers},
		contest{name: "crashed", ours: side(1), peers: []figures{side(20), side(), side(40)}},
		contest{name: "lost", ours: side(160), peers: peers}),
		"| declined | 100 | 1 | - |", "| crashed | 100 | 1 | 20 | - |",
		"| geometric mean of 2, without declined, crashed |  |  |  |  |  | 0.50x / 0.51x / 1.00x |",
		"| total of 2, without declined, crashed | 200 | 170 | 40 | 60 | 80 | 40 |")

	wantIn(t, tablesOf(t, contest{name: "one", ours: side(10), peers: noPeers}, contest{name: "two", ours: side(5), peers: noPeers}),
		"| total of all 2 | 200 | 15 | - | - | - | - |")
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
