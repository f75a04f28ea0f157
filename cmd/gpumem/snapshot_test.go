package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/pprof/profile"
)

const (
	torchSnapshot = "../../snapshot/testdata/torch-2.11-graph-pool.pickle"
	ownSnapshot   = "../../snapshot/testdata/version-1.json"
)

// runSnapshot returns what the command prints, having checked its exit status.
func runSnapshot(t *testing.T, wantStatus int, args ...string) string {
	t.Helper()
	var out strings.Builder
	if status := run(append([]string{"snapshot"}, args...), &out, &out); status != wantStatus {
		t.Fatalf("%v exits with %d, want %d:\n%s", args, status, wantStatus, &out)
	}
	return out.String()
}

func snapshotSums(t *testing.T, args ...string) string {
	t.Helper()
	var printed struct {
		Pools []struct {
			ID        [2]int `json:"id"`
			Reserved  int64  `json:"reserved_bytes"`
			Allocated int64  `json:"allocated_bytes"`
		} `json:"pools"`
	}
	if err := json.Unmarshal([]byte(runSnapshot(t, 0, append(args, "--json")...)), &printed); err != nil {
		t.Fatal(err)
	}
	return fmt.Sprint(printed.Pools)
}

func TestSnapshotSums(t *testing.T) {
	if got, want := snapshotSums(t, torchSnapshot), "[{[0 0] 497025024 100663296} {[0 1] 25165824 0}]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	for _, id := range []string{"1", "0,1", "(0, 1)"} {
		if got, want := snapshotSums(t, "--pool", id, torchSnapshot), "[{[0 1] 25165824 0}]"; got != want {
			t.Errorf("--pool %s: got %s, want %s", id, got, want)
		}
	}
}

func TestSnapshotOutputsCoverOnePool(t *testing.T) {
	dir := t.TempDir()
	page, heap, pickle := filepath.Join(dir, "a.html"), filepath.Join(dir, "a.pb.gz"), filepath.Join(dir, "a.pickle")
	text := runSnapshot(t, 0, "--pool", "3", "--html", page, "--pprof", heap, "--pickle", pickle, ownSnapshot)
	html, _ := os.ReadFile(page)
	for _, shown := range []string{text, string(html)} {
		if !strings.Contains(shown, "pool is closed, but still live: 9MiB") || strings.Contains(shown, "decode") {
			t.Errorf("got %s", shown)
		}
	}
	if got, want := snapshotSums(t, pickle), "[{[0 3] 10485760 9437184}]"; got != want {
		t.Errorf("the pickle has %s, want %s", got, want)
	}
	data, _ := os.ReadFile(heap)
	if p, err := profile.ParseData(data); err != nil || fmt.Sprint(p.Sample[0].Value, len(p.Sample)) != "[1 9437184 9437184] 2" {
		t.Errorf("the profile is %v, %v", p, err)
	}
}

func TestSnapshotErrorsNameTheCause(t *testing.T) {
	dir := t.TempDir()
	empty, out := filepath.Join(dir, "empty"), filepath.Join(dir, "out")
	if err := os.WriteFile(empty, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	for want, args := range map[string][]string{
		"no pool 9; the pools are: 0; 1 (kv); 2 (decode); 3 (warmup)": {"--pool", "9", "--html", out, ownSnapshot},
		`"kv" is not a pool id`:    {"--pool", "kv", ownSnapshot},
		"empty: the file is empty": {"--html", out, empty},
		"not a memory snapshot":    {"snapshot.go"},
		"would replace " + empty:   {"--pickle", empty, empty},
		"would replace " + out:     {"--pickle", out, "--html", out, ownSnapshot},
		"invalid output path":      {"--html", filepath.Join(out, "a.html"), ownSnapshot},
	} {
		if got := runSnapshot(t, 1, args...); !strings.Contains(got, want) {
			t.Errorf("%v prints %q, want %q", args, got, want)
		}
	}
	if files, _ := os.ReadDir(dir); len(files) != 1 {
		t.Errorf("failures left files behind: %v", files)
	}
}

func TestSnapshotOutputsUnderTwoNames(t *testing.T) {
	input, err := filepath.Abs(ownSnapshot)
	if err != nil {
		t.Fatal(err)
	}
	dir := t.TempDir()
	t.Chdir(dir)
	if got := runSnapshot(t, 1, "--html", "out", "--pickle", filepath.Join(dir, "out"), input); !strings.Contains(got, "would replace out") {
		t.Errorf("it prints %q", got)
	}
}

func TestSnapshotDiff(t *testing.T) {
	older := filepath.Join(t.TempDir(), "older.pickle")
	runSnapshot(t, 0, "--pool", "0", "--pickle", older, ownSnapshot)
	text := strings.Join(strings.Fields(runSnapshot(t, 0, "--diff", older, ownSnapshot)), " ")
	for _, want := range []string{"+27.3MiB live and +86MiB reserved, since " + older, "+18MiB 0B 18MiB +40MiB 0B 40MiB kv", "+18MiB 0B 18MiB +2 kv cache"} {
		if !strings.Contains(text, want) {
			t.Errorf("%q is not in %s", want, text)
		}
	}
	if got := runSnapshot(t, 0, "--json", "--pool", "1", "--diff", ownSnapshot, older); !strings.Contains(got, `"live_bytes": -18874368`) {
		t.Errorf("of a pool that is gone it prints %s", got)
	}
	if got := runSnapshot(t, 1, "--diff", older, "--html", older, ownSnapshot); !strings.Contains(got, "would replace") {
		t.Errorf("it prints %s", got)
	}
}

func TestFailedReplayIsExplained(t *testing.T) {
	const trace, headline = "../../trace/testdata/llama-finetune.trace.gz", "Out of memory: a request for 3.74GiB failed, because 4.8GiB of live data"
	page := filepath.Join(t.TempDir(), "oom.html")
	_, text := runReplay(t, 1, "--driver", "sim", "--limit", "8GiB", "--snapshot", page, trace)
	html, _ := os.ReadFile(page)
	for _, shown := range []string{text, string(html)} {
		if !strings.Contains(shown, headline) || !strings.Contains(shown, "a replay of "+trace+", where memory ran out, line 1553") {
			t.Errorf("got %.9000s", shown)
		}
	}
}
