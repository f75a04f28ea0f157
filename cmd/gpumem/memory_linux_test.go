package main

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

const roomUnderCap = 400 << 20

// runCapped runs the command in this process, under a cap that leaves roomUnderCap.
func runCapped(kind string, args []string) {
	used := func(field int) (pages int64) {
		sizes, _ := os.ReadFile("/proc/self/statm")
		_, _ = fmt.Sscan(strings.Fields(string(sizes))[field], &pages)
		return pages * int64(os.Getpagesize())
	}
	if kind == "container" { // a test may not make a real one
		guardMemory(roomUnderCap-used(1), func(err error) {
			if used(1) < roomUnderCap { // or the kernel would have ended the process
				fmt.Println(err)
			}
			os.Exit(1)
		})
		os.Exit(run(args, os.Stdout, os.Stderr))
	}
	resource, most := unix.RLIMIT_AS, uint64(used(0)+2*roomUnderCap)
	if kind == "ulimit -d" {
		resource, most = unix.RLIMIT_DATA, uint64(used(5)+roomUnderCap)
	}
	if err := unix.Setrlimit(resource, &unix.Rlimit{Cur: most, Max: most}); err != nil {
		panic(err)
	}
	os.Args = append([]string{"gpumem"}, args...)
	main()
}

func TestACapOnMemoryGivesAnErrorAndNoCrash(t *testing.T) {
	if kind := os.Getenv("GPUMEM_TEST_CAP"); kind != "" {
		runCapped(kind, []string{"replay", "--driver=sim", "--passes=1", os.Getenv("GPUMEM_TEST_FILE")})
	}
	if testing.Short() {
		t.Skip("the race detector needs more memory than the cap")
	}
	var text bytes.Buffer
	for id := range 4_000_000 { // within the limits, and over a GiB to replay
		fmt.Fprintf(&text, "a %d 1 0\n", id)
	}
	large := filepath.Join(t.TempDir(), "large.trace")
	if err := os.WriteFile(large, text.Bytes(), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, kind := range []string{"container", "ulimit -v", "ulimit -d"} {
		for file, status := range map[string]int{torchSnapshot: 0, large: 1} {
			child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
			child.Env = append(child.Environ(), "GPUMEM_TEST_CAP="+kind, "GPUMEM_TEST_FILE="+file, "GOMAXPROCS=2", "MALLOC_ARENA_MAX=1")
			out, _ := child.CombinedOutput() // the status is checked below
			if child.ProcessState.ExitCode() != status || bytes.Contains(out, []byte("cap on memory")) != (status == 1) {
				t.Errorf("%s, %s: %v:\n%.500s", kind, file, child.ProcessState, out)
			}
		}
	}
}
