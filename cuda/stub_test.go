//go:build linux

package cuda

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"unsafe"
)

// stubState mirrors the variable "stub" of testdata/stub.c.
type stubState struct {
	calls           [256]byte
	args            [14]uint64
	result          uint64
	captureStatus   uint64
	outArg, outSize uint64
	inArg, inSize   uint64
	out, in         [256]byte
}

// stub is the real driver over a library that records its calls.
type stub struct {
	*driver
	*stubState
	path string
}

// gcc compiles source, or skips the test if there is no compiler.
func gcc(tb testing.TB, source string, flags ...string) {
	tb.Helper()
	cmd := exec.Command("gcc", append(flags, "-x", "c", "-")...)
	cmd.Stdin = strings.NewReader(source)
	if out, err := cmd.CombinedOutput(); errors.Is(err, exec.ErrNotFound) {
		tb.Skip("needs gcc")
	} else if err != nil {
		tb.Fatalf("gcc: %v\n%s", err, out)
	}
}

// newStub builds a library that also has the named functions, as recorders.
func newStub(tb testing.TB, recorders ...string) stub {
	tb.Helper()
	source, err := os.ReadFile("testdata/stub.c")
	if err != nil {
		tb.Fatal(err)
	}
	for _, name := range append(recorders, "cuInit") {
		source = fmt.Appendf(source, "RECORDER(%s)\n", name)
	}
	s := stub{path: filepath.Join(tb.TempDir(), "libcuda.so")}
	gcc(tb, string(source), "-shared", "-fPIC", "-pthread", "-o", s.path)
	d, err := load(s.path)
	if err != nil {
		tb.Fatal(err)
	}
	s.driver, s.stubState = d.(*driver), (*stubState)(pointerFromC(uintptr(s.symbol(tb, "stub"))))
	s.reset()
	return s
}

func (s stub) symbol(tb testing.TB, name string) symbol {
	tb.Helper()
	lookUp, err := openLibrary(s.path)
	if err != nil {
		tb.Fatal(err)
	}
	address, err := lookUp(name)
	if err != nil {
		tb.Fatal(err)
	}
	return symbol(address)
}

func (s stub) reset() { *s.stubState = stubState{} }

func (s stub) called() string { return string(bytes.TrimRight(s.calls[:], " \x00")) }

// answer makes recorders write v through their argument number arg.
func answer[T any](s stub, arg uint64, v ...T) {
	s.outArg = arg
	s.outSize = uint64(copy(s.out[:], unsafe.Slice((*byte)(unsafe.Pointer(&v[0])), len(v)*int(unsafe.Sizeof(v[0])))))
}

// watch makes recorders keep the n values at their argument number arg.
func watch[T any](s stub, arg uint64, n int) []T {
	kept := unsafe.Slice((*T)(unsafe.Pointer(&s.in)), n)
	s.inArg, s.inSize = arg, uint64(n)*uint64(unsafe.Sizeof(kept[0]))
	return kept
}

// expect compares printed values, which lets it take a call's results whole.
func expect(t *testing.T, want string) func(got ...any) {
	return func(got ...any) {
		t.Helper()
		if text := strings.TrimSpace(fmt.Sprintln(got...)); text != want {
			t.Errorf("got %q, want %q", text, want)
		}
	}
}
