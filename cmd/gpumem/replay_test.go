package main

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"html"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/snapfile"
	"github.com/gpumem/gpumem/snapshot/snapjson"
	"github.com/gpumem/gpumem/snapshot/torch"
)

// smallTrace peaks at 96 MiB, of which 32 are in its graph pool.
const smallTrace = "a 0 67108864 0\ncapture 0 1\na 1 33554432 1\nf 1\nend\nf 0\n"

func traceFile(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "run.trace")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func runReplay(t *testing.T, wantStatus int, args ...string) (stdout, stderr string) {
	t.Helper()
	var out, complaints strings.Builder
	if status := run(append([]string{"replay"}, args...), &out, &complaints); status != wantStatus {
		t.Fatalf("%v exits with %d, want %d:\n%s%s", args, status, wantStatus, &out, &complaints)
	}
	return out.String(), complaints.String()
}

func replayObject(t *testing.T, args ...string) (object map[string]any) {
	t.Helper()
	out, complaints := runReplay(t, 0, append(args, "--driver", "sim", "--json")...)
	if err := json.Unmarshal([]byte(out), &object); err != nil || complaints != "" {
		t.Fatalf("%v, in %s%s", err, out, complaints)
	}
	return object
}

func TestReplayJSON(t *testing.T) {
	got := replayObject(t, "--passes", "3", "--verify", "--busy", "--limit", "1 GiB", traceFile(t, smallTrace))
	for key, want := range map[string]any{
		"driver": "sim", "calls": 4.0, "captures": 1.0, "verified": true, "busy": true, "original": nil,
		"peak_live_bytes": float64(96 << 20), "cold_peak_reserved_bytes": float64(96 << 20), "cold_slowest_call_ns": nil,
		"graph_pool_peak_live_bytes": float64(32 << 20), "graph_pool_peak_reserved_bytes": float64(32 << 20),
	} {
		if got[key] != want {
			t.Errorf("%s is %v, want %v", key, got[key], want)
		}
	}
	for _, key := range []string{"cold_ms", "warm_ns_per_call", "ms_per_capture"} {
		if _, isNumber := got[key].(float64); !isNumber {
			t.Errorf("%s is %v", key, got[key])
		}
	}
	if calls, _ := got["driver_memory_calls"].([]any); len(calls) != 3 || calls[0] == 0.0 {
		t.Errorf("driver_memory_calls is %v", got["driver_memory_calls"])
	}
}

func TestReplayTimesTheColdPass(t *testing.T) {
	path := traceFile(t, smallTrace)
	got := replayObject(t, path)
	for _, key := range []string{"cold_ns_per_call", "cold_second_half_ns_per_call", "cold_p999_call_ns", "cold_slowest_call_ns"} {
		if took, _ := got[key].(float64); took <= 0 {
			t.Errorf("%s is %v", key, got[key])
		}
	}
	if out, _ := runReplay(t, 0, "--driver", "sim", path); !strings.Contains(out, "99.9th percentile") {
		t.Errorf("the slowest calls are not in:\n%s", out)
	}
	if took, timed := replayObject(t, "--no-latency", path)["cold_slowest_call_ns"]; timed {
		t.Errorf("with --no-latency the slowest call is %v", took)
	}
}

func TestReplaySaysWhichDriver(t *testing.T) {
	path := traceFile(t, smallTrace)
	want := "cuda: "
	if _, err := cuda.Load(); err != nil {
		want = "sim: the simulated device"
		if _, complaints := runReplay(t, 1, "--driver", "cuda", path); !strings.Contains(complaints, err.Error()) {
			t.Errorf("with no GPU it says %q", complaints)
		}
	}
	out, _ := runReplay(t, 0, path)
	if first, _, _ := strings.Cut(out, "\n"); !strings.Contains(first, want) || !strings.Contains(out, "96MiB") {
		t.Errorf("want %q and the peak in:\n%s", want, out)
	}
}

func TestReplayRefuses(t *testing.T) {
	path := traceFile(t, smallTrace)
	for want, args := range map[string][]string{
		"line 3: gpumem: out of memory": {"--limit", "80MiB", path},
		"line 2: buffer 7 is not live":  {traceFile(t, "step\nf 7")},
		"the trace is empty":            {traceFile(t, "")},
		"truncated":                     {traceFile(t, `{"format": "gpumem-snap`)},
		"no-such.trace":                 {"no-such.trace"},
		"at least 1":                    {"--passes", "0", path},
		`"lots" is not a size`:          {"--limit", "lots", path},
		`"1,5GiB" is not a size`:        {"--limit", "1,5GiB", path},
		"would replace":                 {"--snapshot", path, path},
		"is for snapshots":              {"--source-device", "0", path},
	} {
		if out, complaints := runReplay(t, 1, append(args, "--driver", "sim")...); out != "" || !strings.Contains(complaints, want) {
			t.Errorf("%v prints %q and %q, want %q", args, out, complaints, want)
		}
	}
}

func TestReplayWritesThePeak(t *testing.T) {
	path := traceFile(t, smallTrace)
	liveIn := func(file string) int64 {
		snaps, err := snapfile.Open(file)
		if err != nil {
			t.Fatal(err)
		}
		return snaps[0].All().Live()
	}
	for name, allocator := range map[string]string{"peak.json": "gpumem", "peak.pickle": "PyTorch"} {
		out := filepath.Join(t.TempDir(), name)
		replayObject(t, "--snapshot", out, path)
		again := replayObject(t, out)
		if original, _ := again["original"].(map[string]any); liveIn(out) != 96<<20 || again["peak_live_bytes"] != float64(96<<20) || original["allocator"] != allocator {
			t.Errorf("%s has %d bytes live, and replays as %v", name, liveIn(out), again)
		}
	}
	out := filepath.Join(t.TempDir(), "full.json")
	if runReplay(t, 1, "--driver", "sim", "--limit", "80MiB", "--snapshot", out, path); liveIn(out) != 64<<20 {
		t.Errorf("out of memory, the snapshot has %d bytes live", liveIn(out))
	}
}

func TestReplayWritesWhatTheNameSays(t *testing.T) {
	path := traceFile(t, smallTrace)
	for name, start := range map[string]string{"a.json.gz": "{", "a.PICKLE.gz": "\x80", "a.htm.gz": "<!DOCTYPE", "heap.pb.gz": "\x0a"} {
		out := filepath.Join(t.TempDir(), name)
		replayObject(t, "--snapshot", out, path)
		data, _ := os.ReadFile(out)
		plain, err := gzip.NewReader(bytes.NewReader(data))
		if err == nil {
			data, err = io.ReadAll(plain)
		}
		if err != nil || !bytes.HasPrefix(data, []byte(start)) {
			t.Errorf("%s holds %.12q (%v), want %q", name, data, err, start)
		}
	}
}

func TestReplayFromAPipe(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("needs /dev/fd")
	}
	pipe := func(text string) string {
		r, w, err := os.Pipe()
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = r.Close() })
		if _, err := io.WriteString(w, text); errors.Join(err, w.Close()) != nil {
			t.Fatal("the pipe cannot be filled")
		}
		return fmt.Sprint("/dev/fd/", r.Fd())
	}
	if got := replayObject(t, pipe(smallTrace))["calls"]; got != 4.0 {
		t.Errorf("the trace has %v calls", got)
	}
	if _, complaints := runReplay(t, 1, pipe("\x80\x04].")); !strings.Contains(complaints, "from a pipe") {
		t.Errorf("of a snapshot it says %q", complaints)
	}
}

func TestReplayBesidePyTorch(t *testing.T) {
	if out, _ := runReplay(t, 0, "--driver", "sim", torchSnapshot); !strings.Contains(out, "PyTorch reserved     498MiB") || !strings.Contains(out, "an upper bound") {
		t.Errorf("PyTorch's peak, or the word on ours, is not in:\n%s", out)
	}
}

func TestReplayNamesWhatTheWholeRunNeeds(t *testing.T) {
	out := filepath.Join(t.TempDir(), "failure.json")
	_, verdict := runReplay(t, 1, "--driver", "sim", "--limit", "8GiB", "--snapshot", out, "../../trace/testdata/gpt2-train.trace.gz")
	var saved strings.Builder
	run([]string{"snapshot", out}, &saved, &saved)
	for _, text := range []string{verdict, saved.String()} {
		if !strings.Contains(text, "The whole run needs 25.5GiB, so keep at least 17.5GiB less live") || strings.Contains(text, "Growing") {
			t.Errorf("the verdict is:\n%s", text)
		}
	}
}

// leakyTrace has six layers, and keeps 5 MiB in each step. Its peak is in the first.
func leakyTrace(steps int) string {
	var all strings.Builder
	for step := range steps {
		for layer := range 6 {
			fmt.Fprintf(&all, "a 9 12582912 0\na %d 8388608 0\nf 9\n", layer)
		}
		fmt.Fprintf(&all, "a %d 5242880 0\nf 5\nf 4\nf 3\nf 2\nf 1\nf 0\nstep\n", 10+step)
	}
	return "a 0 4294967296 0\nf 0\n" + all.String() + "capture 0 1\na 0 1000 1\nend\n"
}

func TestAReplaysPageHasTheWholeRun(t *testing.T) {
	for _, steps := range []int{20, 400} {
		out := filepath.Join(t.TempDir(), "run.html")
		replayObject(t, "--passes", "1", "--snapshot", out, traceFile(t, leakyTrace(steps)))
		data, _ := os.ReadFile(out)
		page := html.UnescapeString(string(data))
		for want, times := range map[string]int{
			fmt.Sprintf("<dd>+5MiB a step, over %d steps: buffers of 5MiB in pool 0", steps-2): 1,
			`"Kind":"step"`: steps, `"Kind":"peak","Text":"peak 4GiB"`: 1, `"Kind":"capture"`: 1, "<dt>Growing": 1,
		} {
			if got := strings.Count(page, want); got != times {
				t.Errorf("with %d steps, the page has %s %d times, want %d", steps, want, got, times)
			}
		}
	}
}

func TestReplayMakesTheFailedRequest(t *testing.T) {
	const mib = 1 << 20
	// PyTorch has two segments of 64 MiB, each half free, and the device has 10 MiB more.
	save := func(request, deviceFree int64, survives bool) string {
		s := &snapshot.Snapshot{Pools: []snapshot.Pool{{}}, Device: snapshot.Device{Free: deviceFree}}
		for _, addr := range []uint64{1 << 30, 2 << 30} {
			s.Segments = append(s.Segments, snapshot.Segment{Addr: addr, Size: 64 * mib, Reserved: 64 * mib, Kind: snapshot.Plain, Blocks: []snapshot.Block{
				{Addr: addr, Size: 32 * mib, Requested: 32 * mib, State: snapshot.Live}, {Addr: addr + 32*mib, Size: 32 * mib},
			}})
		}
		s.History = []snapshot.Event{{Action: snapshot.Alloc, Addr: 1 << 30, Size: 32 * mib}, {Action: snapshot.OutOfMemory, Size: request}}
		if survives {
			s.History = append(s.History, snapshot.Event{Action: snapshot.Alloc, Addr: 2 << 30, Size: 32 * mib})
		}
		path := filepath.Join(t.TempDir(), "failed.pickle")
		if err := snapfile.Save(path, torch.Write, s); err != nil {
			t.Fatal(err)
		}
		return path
	}
	for _, c := range []struct {
		path   string
		peak   int64
		served any
		says   string
	}{
		{save(60*mib, 10*mib, false), 124 * mib, true, "60MiB, which gpumem serves within the 138MiB that the recorded run had"},
		{save(90*mib, 10*mib, false), 154 * mib, false, "90MiB, which gpumem cannot serve either within the 138MiB"},
		{save(90*mib, 10*mib, true), 64 * mib, true, "90MiB, which gpumem serves"},
		{save(1<<50, 10*mib, false), 64 * mib, false, "cannot serve"},
		{save(60*mib, 900*mib, false), 124 * mib, nil, "give --limit"},
	} {
		got := replayObject(t, c.path)
		text, _ := runReplay(t, 0, "--driver", "sim", c.path)
		if failed, _ := got["failed_request"].(map[string]any); failed["served"] != c.served || got["peak_live_bytes"] != float64(c.peak) ||
			!strings.Contains(text, c.says) || !strings.Contains(text, "(64MiB of waste), in the recorded run") {
			t.Errorf("want %q, got %v and:\n%s", c.says, got, text)
		}
	}
	if _, complaints := runReplay(t, 1, "--driver", "sim", "--limit", "100MiB", save(60*mib, 10*mib, false)); !strings.Contains(complaints, "cannot serve either within the limit of 100MiB") {
		t.Errorf("under a limit it says %s", complaints)
	}
}

func TestReplayChoosesAmongDevices(t *testing.T) {
	save := func(sizes ...int64) string {
		var snaps []*snapshot.Snapshot
		for i, size := range sizes {
			s := &snapshot.Snapshot{Device: snapshot.Device{Index: i}}
			if snaps = append(snaps, s); size > 0 {
				s.History = []snapshot.Event{{Action: snapshot.Free, Addr: 512, Size: size}}
			}
		}
		path := filepath.Join(t.TempDir(), "devices.json")
		if err := snapfile.Save(path, snapjson.Write, snaps...); err != nil {
			t.Fatal(err)
		}
		return path
	}
	for want, args := range map[float64][]string{5: {save(0, 5)}, 6: {"--source-device", "0", save(6, 7)}} {
		if got := replayObject(t, args...)["peak_live_bytes"]; got != want {
			t.Errorf("%v has %v bytes live, want %v", args, got, want)
		}
	}
	for want, path := range map[string]string{"[0 2]: choose one": save(1, 0, 1), "no history": save(0)} {
		if _, complaints := runReplay(t, 1, path); !strings.Contains(complaints, want) {
			t.Errorf("it says %q, want %q", complaints, want)
		}
	}
}

func TestReplaySpills(t *testing.T) {
	arguments := []string{"--driver", "sim", "--limit", "25GiB", "--json", "../../trace/testdata/gpt2-train.trace.gz"}
	runReplay(t, 1, arguments...)
	printed, complaints := runReplay(t, 0, append(arguments, "--spill", "1GiB", "--verify", "--passes", "2")...)
	var got replaySummary
	if err := json.Unmarshal([]byte(printed), &got); err != nil || complaints != "" {
		t.Fatal(err, complaints)
	}
	if missing := got.PeakLive - 25<<30; got.PeakReserved != 25<<30 || got.PeakHost < missing || got.PeakHost > missing+64<<20 {
		t.Errorf("%d bytes are missing, and it took %d on the device and %d on the host", missing, got.PeakReserved, got.PeakHost)
	}
}

func TestBusyStreamsShareWhatTheySpill(t *testing.T) {
	const limit = 2500 << 20
	printed, _ := runReplay(t, 0, "--driver", "sim", "--busy", "--undeclared-uses", "--passes", "2", "--no-latency", "--json",
		"--limit", fmt.Sprint(limit), "--spill", "8GiB", "../../trace/testdata/generated/six-streams.trace.gz")
	var got replaySummary
	if err := json.Unmarshal([]byte(printed), &got); err != nil || got.PeakHost > 2*(got.PeakLive-limit) {
		t.Errorf("%d bytes are missing, and it took %d on the host: %v", got.PeakLive-limit, got.PeakHost, err)
	}
}

func TestAReplaysSpillsAreNamedByTheTraceAlone(t *testing.T) {
	trace := traceFile(t, "a 0 134217728 0\na 1 134217728 0\na 2 1073741824 0\n")
	_, printed := runReplay(t, 1, "--driver", "sim", "--limit", "192MiB", "--spill", "256MiB", trace)
	if !strings.Contains(printed, "On the host") || strings.Contains(printed, ".go:") {
		t.Errorf("the verdict should list the spill, with no frame of the replay's own:\n%s", printed)
	}
}
