//go:build linux && cgo

package capi

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capi/internal/service"
	"github.com/gpumem/gpumem/gputest"
	"github.com/gpumem/gpumem/snapshot/snapfile"
)

func run(t *testing.T, command ...string) string {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), command[0], command[1:]...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", strings.Join(command, " "), err, out)
	}
	return string(out)
}

// source returns a path, having told go test that its result depends on the file.
func source(t *testing.T, path string) string {
	t.Helper()
	if _, err := os.Stat(path); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestCProgram(t *testing.T) {
	if testing.Short() {
		t.Skip("builds the shared library")
	}
	source(t, "../Makefile")
	source(t, "../cmd/libgpumem/signals.c")
	source(t, "../cmd/libgpumem/signals.go")
	source(t, "testdata/check.h")
	source(t, "testdata/elastic.h")
	source(t, "testdata/serving.h")
	dir := t.TempDir()
	run(t, "make", "-C", "..", "lib", "LIB="+dir)
	compile := func(t *testing.T, name string, flags ...string) string {
		t.Helper()
		program := filepath.Join(t.TempDir(), name)
		run(t, append([]string{"cc", "-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-pthread", "-I", dir,
			source(t, "testdata/"+name+".c"), "-L", dir, "-Wl,-rpath," + dir, "-o", program}, flags...)...)
		return program
	}

	t.Run("table", func(t *testing.T) {
		saved := filepath.Join(dir, "saved.pickle")
		if out := run(t, compile(t, "program", "-lgpumem"), saved); strings.Count(out, "no live buffer") != 1 {
			t.Errorf("the one bad free_quickly was not logged once:\n%s", out)
		}
		if snaps, err := snapfile.Open(saved); err != nil || len(snaps) == 0 || snaps[0].All().Holders()[0].Requested != 1000 {
			t.Errorf("the saved snapshot lacks the buffer: %v", err)
		}
	})
	t.Run("exporter gone", func(t *testing.T) { run(t, compile(t, "exporter", "-lgpumem")) })
	// With GOGC=1 Go collects all the time, which preempts calls and would shrink stacks.
	t.Run("signals, linked", func(t *testing.T) {
		run(t, "env", "GOGC=1", compile(t, "signals", "-ldl", "-Wl,--no-as-needed", "-lgpumem"))
	})
	t.Run("signals, by dlopen", func(t *testing.T) { run(t, "env", "GOGC=1", compile(t, "signals", "-ldl")) })
}

func TestGoProgramSharesItsCache(t *testing.T) {
	if testing.Short() {
		t.Skip("builds a program")
	}
	want := "C reused Go's block: true\nlive in one allocator: 3145728\nafter Close: 1048576\n"
	if got := run(t, "go", "run", "./"+filepath.Dir(source(t, "testdata/shared/main.go"))); got != want {
		t.Errorf("got:\n%swant:\n%s", got, want)
	}
}

func TestOneInterfaceAtATime(t *testing.T) {
	a := gputest.Open(t, alloc.Config{}).Allocator
	if _, err := Open(a, a); !errors.Is(err, alloc.ErrInvalid) {
		t.Errorf("two allocators of one device: %v", err)
	}
	first, err := Open(a)
	if err != nil {
		t.Fatal(err)
	}
	if _, err := Open(a); !errors.Is(err, alloc.ErrBusy) {
		t.Errorf("a second Open: %v", err)
	}
	if status := call(func(*service.Service) error { panic("a bug") }); status == 0 {
		t.Error("a panic was reported as success")
	}
	if err := first.Close(); err != nil {
		t.Fatal(err)
	}
	if err := first.Close(); !errors.Is(err, alloc.ErrClosed) {
		t.Errorf("a second Close: %v", err)
	}
}
