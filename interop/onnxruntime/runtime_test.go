//go:build linux && cgo

package onnxruntime

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	ort "github.com/yalue/onnxruntime_go"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

// These tests need a CPU build of ONNX Runtime.

func installation(tb testing.TB) string {
	prefix := os.Getenv("GPUMEM_ONNXRUNTIME")
	if prefix == "" {
		tb.Skip("set GPUMEM_ONNXRUNTIME to a conda environment with onnxruntime-cpp")
	}
	return prefix
}

func must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func errOf[T any](_ T, err error) error { return err }

func startRuntime(tb testing.TB) {
	ort.SetSharedLibraryPath(filepath.Join(installation(tb), "lib/libonnxruntime.so"))
	must(tb, ort.InitializeEnvironment(ort.WithLogLevelFatal()))
	tb.Cleanup(func() { must(tb, ort.DestroyEnvironment()) })
}

func newOptions(tb testing.TB) *ort.SessionOptions {
	options, err := ort.NewSessionOptions()
	must(tb, err)
	tb.Cleanup(func() { must(tb, options.Destroy()) })
	must(tb, options.SetIntraOpNumThreads(1))
	must(tb, options.SetLogSeverityLevel(ort.LoggingLevelFatal))
	return options
}

func newSession(options *ort.SessionOptions) (*ort.DynamicAdvancedSession, error) {
	model, output := encoder()
	return ort.NewDynamicAdvancedSessionWithONNXData(model, []string{"x"}, []string{output}, options)
}

// openSession returns a session on ONNX Runtime's own allocator, or on host's if that is not nil.
func openSession(tb testing.TB, host *Host) *ort.DynamicAdvancedSession {
	options := newOptions(tb)
	if host != nil {
		must(tb, host.Configure(options))
	}
	session, err := newSession(options)
	must(tb, err)
	tb.Cleanup(func() { must(tb, session.Destroy()) })
	return session
}

func openHost(tb testing.TB, d *testdevice.Device, config alloc.Config) (*testalloc.Fixture, *Host) {
	f := testalloc.Open(tb, d, config)
	host, err := RegisterHost(f.Allocator)
	must(tb, err)
	tb.Cleanup(func() { must(tb, host.Close()) })
	return f, host
}

func inputOf(tokens int) []float32 {
	return randomValues(rand.New(rand.NewPCG(3, uint64(tokens))), tokens*width)
}

func infer(session *ort.DynamicAdvancedSession, input []float32) ([]float32, error) {
	x, err := ort.NewTensor(ort.NewShape(int64(len(input)/width), width), input)
	if err != nil {
		return nil, err
	}
	defer x.Destroy() //nolint:errcheck // it cannot fail
	outputs := []ort.Value{nil}
	if err := session.Run([]ort.Value{x}, outputs); err != nil {
		return nil, err
	}
	return outputs[0].(*ort.Tensor[float32]).GetData(), outputs[0].Destroy()
}

func TestAModelGivesTheSameResults(t *testing.T) {
	startRuntime(t)
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		f, host := openHost(t, d, alloc.Config{Poison: true})
		theirs := openSession(t, nil)
		if live := f.Stats().PinnedLive; live != 0 {
			t.Errorf("a session that was not set up took %d bytes", live)
		}
		ours, weights := openSession(t, host), f.Stats().PinnedLive
		if least := int64(4 * layers * 11 * width * width); weights < least {
			t.Errorf("%d bytes are live, but the weights have %d", weights, least)
		}
		var runs sync.WaitGroup
		for _, tokens := range []int{1, 7, 64, 300, 1100} {
			runs.Go(func() {
				want, theirErr := infer(theirs, inputOf(tokens))
				got, ourErr := infer(ours, inputOf(tokens))
				if theirErr != nil || ourErr != nil || !slices.Equal(got, want) || len(got) != tokens*width || got[0] == 0 {
					t.Errorf("with %d tokens the results differ: errors %v and %v", tokens, theirErr, ourErr)
				}
			})
		}
		runs.Wait()
		const largestScores = 4 * 1100 * 1100
		if stats := f.Stats(); stats.PinnedLive != weights || stats.PinnedReserved < weights+largestScores {
			t.Errorf("after the runs %d bytes are live of %d, with weights of %d", stats.PinnedLive, stats.PinnedReserved, weights)
		}
		testalloc.WantError(t, "closing under a session", host.Close(), alloc.ErrBusy)
	})
}

func TestAFailedAllocationIsTheSessionsError(t *testing.T) {
	startRuntime(t)
	d := testdevice.Sim(t, sim.Config{})
	f, host := openHost(t, d, alloc.Config{})
	wantOurMessage := func(doing string, call func() error) {
		live := f.Stats().PinnedLive
		for _, method := range []string{"MemHostRegister", "MemHostAlloc"} {
			d.Sim.Fail(sim.Failure{Method: method, Persist: true, Result: cuda.ErrOutOfMemory})
		}
		defer d.Sim.Heal()
		if err := call(); err == nil || !strings.Contains(err.Error(), "cannot pin") || f.Stats().PinnedLive != live {
			t.Errorf("%s left %d bytes live of %d, and gave %v", doing, f.Stats().PinnedLive, live, err)
		}
	}
	options := newOptions(t)
	must(t, host.Configure(options))
	wantOurMessage("loading", func() error { return errOf(newSession(options)) })
	session := openSession(t, host)
	wantOurMessage("running", func() error { return errOf(infer(session, inputOf(1500))) })
	must(t, errOf(infer(session, inputOf(1500))))
}

func TestRegistering(t *testing.T) {
	d := testdevice.Sim(t, sim.Config{Devices: 2})
	first, second := testalloc.Open(t, d, alloc.Config{}), testalloc.Open(t, d, alloc.Config{Device: 1})
	testalloc.WantError(t, "with no environment", errOf(RegisterDevice(t.Context(), first.Allocator)), alloc.ErrInvalid)
	startRuntime(t)
	testalloc.WantError(t, "no allocator", errOf(RegisterDevice(t.Context(), nil)), alloc.ErrInvalid)
	testalloc.WantError(t, "no allocator for the host", errOf(RegisterHost(nil)), alloc.ErrInvalid)
	for range 2 {
		device, err := RegisterDevice(t.Context(), first.Allocator)
		must(t, err)
		other, err := RegisterDevice(t.Context(), second.Allocator)
		must(t, err)
		testalloc.WantError(t, "a device twice", errOf(RegisterDevice(t.Context(), first.Allocator)), alloc.ErrBusy)
		s := first.Lease()
		testalloc.WantError(t, "a stream of another device", other.AppendCUDA(newOptions(t), s, nil), alloc.ErrOtherAllocator)
		testalloc.WantError(t, "no options", device.AppendCUDA(nil, s, nil), alloc.ErrInvalid)
		if err := device.AppendCUDA(newOptions(t), s, nil); err == nil || !strings.Contains(err.Error(), "CUDA") {
			t.Errorf("a build without the CUDA provider gave %v", err)
		}
		p, err := device.alloc(1, 0)
		must(t, err)
		testalloc.WantError(t, "closing with a live buffer", device.Close(), alloc.ErrBusy)
		for _, err := range []error{device.free(p), device.Close(), other.Close()} {
			must(t, err)
		}
		testalloc.WantError(t, "closing twice", device.Close(), alloc.ErrClosed)
		testalloc.WantError(t, "a session after Close", device.AppendCUDA(newOptions(t), s, nil), alloc.ErrClosed)
		must(t, s.Release())
	}
	if leased := first.Stats().LeasedStreams; leased != 0 {
		t.Errorf("%d streams are still leased", leased)
	}
}

func TestOurDeclarationsAgreeWithTheHeader(t *testing.T) {
	source := "#include <onnxruntime_c_api.h>\n#include \"table.h\"\n"
	for ours, theirs := range map[string]string{
		"version": "version", "alloc": "Alloc", "free": "Free", "info": "Info", "reserve": "Reserve", "get_stats": "GetStats", "alloc_on_stream": "AllocOnStream",
	} {
		source += fmt.Sprintf("_Static_assert(offsetof(gpumem_ort_table, %s) == offsetof(OrtAllocator, %s), \"\");\n", ours, theirs)
	}
	for ours, theirs := range map[string]string{"CREATE_MEMORY_INFO": "CreateMemoryInfo", "SYNC_STREAM_GET_HANDLE": "SyncStream_GetHandle"} {
		source += fmt.Sprintf("_Static_assert(GPUMEM_ORT_%s * sizeof(void *) == offsetof(OrtApi, %s), \"\");\n", ours, theirs)
	}
	source += `_Static_assert(OrtDeviceAllocator == 0 && OrtMemTypeDefault == 0 && offsetof(OrtApiBase, GetApi) == 0, "");`
	headers := filepath.Join(installation(t), "include/onnxruntime/core/session")
	compiler := exec.CommandContext(t.Context(), "cc", "-fsyntax-only", "-I.", "-I"+headers, "-xc", "-")
	compiler.Stdin = strings.NewReader(source)
	if output, err := compiler.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, output)
	}
}

func BenchmarkModel(b *testing.B) {
	startRuntime(b)
	_, host := openHost(b, testdevice.Sim(b, sim.Config{}), alloc.Config{})
	for _, tokens := range []int{1, 64, 1024} {
		for i, name := range []string{"own", "gpumem"} {
			b.Run(fmt.Sprint(tokens, " tokens/", name), func(b *testing.B) {
				session, input := openSession(b, []*Host{nil, host}[i]), inputOf(tokens)
				for b.Loop() {
					must(b, errOf(infer(session, input)))
				}
			})
		}
	}
}
