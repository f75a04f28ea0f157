package layout

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
)

// smallTrace has 3 MiB live at its peak.
const smallTrace = "a 0 1048576 0\na 1 2097152 0\nf 0\nf 1\n"

func writeFile(t *testing.T, name, text string) string {
	t.Helper()
	if err := os.WriteFile(name, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return name
}

func absolute(t *testing.T, name string) string {
	t.Helper()
	name, err := filepath.Abs(name)
	if err != nil {
		t.Fatal(err)
	}
	return name
}

// publish commits the working tree to a new repository, and returns an environment
// in which the go command finds the module there. It reaches no network: the other
// modules come from this machine's module cache, which stays as it is. The build
// cache is shared, and -trimpath lets it serve sources that have moved.
func publish(t *testing.T) (env []string) {
	repository, home := t.TempDir(), t.TempDir()
	run(t, root, nil, "go", "list", "-deps", "./cmd/gpumem") // these two fill the module cache
	run(t, root, nil, "go", "mod", "graph")
	config := fmt.Sprintf("[url %q]\n\tinsteadOf = https://%s\n[user]\n\tname = test\n\temail = test@example.invalid\n", "file://"+repository, module)
	env = []string{
		"GIT_CONFIG_GLOBAL=" + writeFile(t, filepath.Join(home, "gitconfig"), config),
		"GIT_CONFIG_NOSYSTEM=1", "GIT_ALLOW_PROTOCOL=file",
		"GOPROXY=file://" + run(t, root, nil, "go", "env", "GOMODCACHE") + "/cache/download",
		"GOPRIVATE=" + module, "GONOPROXY=" + module, "GOSUMDB=off", "GOWORK=off",
		"GOMODCACHE=" + filepath.Join(home, "modules"), "GOFLAGS=-modcacherw -trimpath",
	}
	run(t, repository, env, "git", "init")
	tree := []string{"GIT_DIR=" + filepath.Join(repository, ".git"), "GIT_WORK_TREE=" + absolute(t, root)}
	run(t, root, append(tree, env...), "git", "add", ".")
	run(t, repository, env, "git", "commit", "--message", "The working tree")
	return env
}

// replay runs the main job with an installed command, and returns the peak of live bytes.
func replay(t *testing.T, command, trace string) int64 {
	t.Helper()
	var result struct {
		Live     int64 `json:"peak_live_bytes"`
		Reserved int64 `json:"peak_reserved_bytes"`
	}
	out := run(t, t.TempDir(), nil, command, "replay", "--driver=sim", "--passes=1", "--json", trace)
	if err := json.Unmarshal([]byte(out), &result); err != nil || result.Live <= 0 || result.Reserved < result.Live {
		t.Errorf("the replay printed %s: %v", out, err)
	}
	return result.Live
}

func TestInstall(t *testing.T) {
	if testing.Short() || runtime.GOOS == "windows" {
		t.Skip("builds the command three ways, with git, make and tar")
	}
	for _, tool := range []string{"git", "make", "tar"} {
		if _, err := exec.LookPath(tool); err != nil {
			t.Skip(err)
		}
	}
	dependOnSources(t)
	env := publish(t)
	trace := writeFile(t, filepath.Join(t.TempDir(), "small.trace"), smallTrace)

	t.Run("go get", func(t *testing.T) {
		project := t.TempDir()
		if err := os.CopyFS(project, os.DirFS("testdata/replay")); err != nil {
			t.Fatal(err)
		}
		run(t, project, env, "go", "mod", "init", "example.invalid/project")
		run(t, project, env, "go", "get", module+"/trace@latest")
		if got, want := run(t, project, env, "go", "run", ".", trace), "4 calls, at least 3145728 bytes reserved: true"; got != want {
			t.Errorf("the program printed %q, want %q", got, want)
		}
	})

	t.Run("go install", func(t *testing.T) {
		bin := t.TempDir()
		run(t, bin, append(env, "GOBIN="+bin), "go", "install", module+"/cmd/gpumem@latest")
		if live := replay(t, filepath.Join(bin, "gpumem"), trace); live != 3<<20 {
			t.Errorf("%d bytes were live, want 3 MiB", live)
		}
	})

	t.Run("make dist", func(t *testing.T) {
		dist, unpacked := t.TempDir(), t.TempDir()
		release := "gpumem-" + runtime.GOOS + "-" + runtime.GOARCH
		run(t, root, nil, "make", "dist", "DIST="+dist)
		run(t, unpacked, nil, "tar", "-xzf", filepath.Join(dist, release+".tar.gz"))
		folder := filepath.Join(unpacked, release)
		files := run(t, folder, nil, "ls")
		traces, _ := filepath.Glob(filepath.Join(folder, "*.trace.gz"))
		if len(traces) == 0 || !strings.Contains(files, "LICENSE") || !strings.Contains(files, "README.md") {
			t.Fatalf("the archive lacks a trace, the licence or the README:\n%s", files)
		}
		replay(t, filepath.Join(folder, "gpumem"), traces[0])
	})
}
