package layout

import (
	"bytes"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

const (
	module = "github.com/gpumem/gpumem"
	root   = "../../.."
)

// layers is the table of docs/design.md, with the helper packages added and some
// rows put in order. A package imports only from the rows below
// its own. An entry also covers the packages under it that have none of their own,
// and those may import each other.
var layers = [][]string{
	{"cmd", "docs", "examples", "fuzz", "bench", "python/tests", "internal/testing/layout"},
	{"interop"},
	{"capi", "trace", "metrics", "report", "gputest"},
	{"internal/testing/testalloc"},
	{"capture", "transfer"},
	{"alloc"},
	{"internal/core"},
	{"internal/share"},
	{"internal/graph", "internal/elastic"},
	{"internal/sleep"},
	{"internal/pinned"},
	{"internal/heap"},
	{"internal/stream/scope", "internal/graph/nodes", "internal/graph/launch"},
	{"internal/stream/lease", "internal/mem/window"},
	{"internal/mem/place"},
	{"internal/mem/arena"},
	{"internal/mem/pages"},
	{"segments"},
	{"internal/mem/blocks", "internal/stream/timeline", "internal/history", "internal/blame", "internal/testing/testdevice", "internal/testing/ctable"},
	{"snapshot", "cuda/sim", "cuda/nvml", "internal/cublas"},
	{"pools", "cuda", "internal/fault", "internal/sizes"},
}

// place returns the entry that covers a package and its row, or -1.
func place(pkg string) (entry string, row int) {
	for ; pkg != "."; pkg = path.Dir(pkg) {
		if row := slices.IndexFunc(layers, func(row []string) bool { return slices.Contains(row, pkg) }); row >= 0 {
			return pkg, row
		}
	}
	return "", -1
}

func mayImport(importer, imported string) bool {
	from, fromRow := place(importer)
	to, toRow := place(imported)
	return fromRow >= 0 && (toRow > fromRow || to == from)
}

// run runs a command in dir with more environment, and returns what it printed.
func run(t *testing.T, dir string, env []string, command ...string) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), command[0], command[1:]...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	cmd.Env = append(cmd.Environ(), env...)
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", strings.Join(command, " "), err, out, &stderr)
	}
	return strings.TrimSpace(string(out))
}

// dependOnSources keeps go test from reusing a result after the sources changed.
// It notes the files that a test looks at, but not those that its commands read.
func dependOnSources(t *testing.T) {
	t.Helper()
	err := filepath.WalkDir(root, func(_ string, entry os.DirEntry, err error) error {
		if err == nil && entry.Name() == ".git" && entry.IsDir() {
			return filepath.SkipDir
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestTheRule(t *testing.T) {
	for _, test := range []struct {
		importer, imported string
		want               bool
	}{
		{"alloc", "internal/heap", true},
		{"snapshot/torch", "snapshot", true},
		{"cuda/sim", "cuda", true},
		{"cuda", "cuda/sim", false},
		{"internal/heap", "alloc", false},
		{"capture", "transfer", false},
		{"unlisted", "cuda", false},
		{"alloc", "unlisted", false},
	} {
		if got := mayImport(test.importer, test.imported); got != test.want {
			t.Errorf("mayImport(%q, %q) = %v", test.importer, test.imported, got)
		}
	}
}

func TestImportsPointDown(t *testing.T) {
	dependOnSources(t)
	listing := run(t, root, []string{"CGO_ENABLED=1"}, "go", "list", "-e", "-tags=gorgonia", "-f", `{{.ImportPath}} {{join .Imports " "}}`, "./...")
	for line := range strings.Lines(listing) {
		fields := strings.Fields(line)
		importer := strings.TrimPrefix(fields[0], module+"/")
		if _, row := place(importer); row < 0 {
			t.Errorf("%s is in no layer: add it to the table here and in docs/design.md", importer)
			continue
		}
		for _, imported := range fields[1:] {
			imported, ours := strings.CutPrefix(imported, module+"/")
			switch {
			case !ours:
			case !mayImport(importer, imported):
				t.Errorf("%s imports %s, which is not below it", importer, imported)
			case strings.HasPrefix(importer, "examples/") && strings.HasPrefix(imported, "internal/") && imported != "internal/cublas":
				t.Errorf("%s imports %s, but examples show the public API", importer, imported)
			}
		}
	}
}

func TestCoreIsLightAndPortable(t *testing.T) {
	dependOnSources(t)
	const program = "./testdata/light"
	allowed := []string{module, "github.com/ebitengine/purego", "github.com/google/btree", "github.com/petermattis/goid", "go.uber.org/atomic"}
	for _, platform := range []string{"linux/amd64", "linux/arm64", "darwin/arm64", "windows/amd64"} {
		t.Run(platform, func(t *testing.T) {
			system, architecture, _ := strings.Cut(platform, "/")
			env := []string{"CGO_ENABLED=0", "GOOS=" + system, "GOARCH=" + architecture}
			linked := strings.Fields(run(t, ".", env, "go", "list", "-deps", "-f", "{{with .Module}}{{.Path}}{{end}}", program))
			for _, name := range slices.Compact(slices.Sorted(slices.Values(linked))) {
				if !slices.Contains(allowed, name) && !strings.HasPrefix(name, "golang.org/x/") {
					t.Errorf("a program that imports alloc and capture links %s", name)
				}
			}
			if !testing.Short() {
				// Nothing runs the program, and optimizing it would nearly double the time.
				run(t, ".", env, "go", "build", "-trimpath", "-gcflags=all=-N -l -dwarf=false", "-o", t.TempDir(), program)
			}
		})
	}
}
