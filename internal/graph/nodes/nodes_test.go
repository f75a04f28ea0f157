package nodes_test

import (
	"log/slog"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/graph/nodes"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/segments"
)

func TestReadingAnOpenCapture(t *testing.T) {
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		must := func(err error) {
			t.Helper()
			if err != nil {
				t.Fatal(err)
			}
		}
		const size = 256
		device := timeline.NewDevice(d.Driver, 0, d.Enter(), slog.New(slog.DiscardHandler))
		s, err := d.Driver.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
		must(err)
		memory, err := d.Driver.MemAlloc(4 * size)
		must(err)
		frontier := func() nodes.Frontier { return nodes.FrontierOf(device, []cuda.Stream{s}) }
		if frontier().Open() {
			t.Error("a running stream has a frontier")
		}

		must(d.Driver.StreamBeginCapture(s, cuda.CaptureRelaxed))
		reader := nodes.Reader{Device: device, SeekNCCL: true}
		for i, add := range []func(cuda.DevicePtr) error{
			func(p cuda.DevicePtr) error { return d.Fill(s, p, 4, 0) },
			func(p cuda.DevicePtr) error { return d.Driver.MemsetD8Async(p, 0, 4, s) },
			func(p cuda.DevicePtr) error { return d.Driver.MemcpyAsync(p, p-8, 4, s) },
			func(p cuda.DevicePtr) error { return d.Driver.StreamWriteValue32(s, p, 0) },
		} {
			span, before := segments.Span{Addr: memory.Add(int64(i) * size), Size: size}, frontier()
			must(reader.ReadNew(before))
			if reader.Names(span) || !before.Same(frontier()) {
				t.Errorf("node %d shows before it is added", i)
			}
			must(add(span.End() - 4))
			must(reader.ReadNew(frontier()))
			if !reader.Names(span) || before.Same(frontier()) {
				t.Errorf("node %d does not show", i)
			}
		}
		if reader.Unread != nodes.Nothing || reader.NCCL != "" {
			t.Errorf("it has a reach of %v, and the kernel %q", reader.Unread, reader.NCCL)
		}
		must(d.CaptureNode(s, cuda.NodeConditional))
		graph, err := d.Driver.StreamEndCapture(s)
		must(err)

		whole := nodes.Reader{Device: device}
		words, err := whole.ReadAll(graph)
		must(err)
		if !slices.Contains(words, memory+size-4) || whole.Unread != nodes.AllMemory {
			t.Errorf("the whole graph has the words %#x and a reach of %v", words, whole.Unread)
		}
		must(d.Driver.GraphDestroy(graph))
		must(d.Driver.MemFree(memory))
		must(d.Driver.StreamDestroy(s))
	})
}

func TestRegistrationIsReadAsNCCLDoes(t *testing.T) {
	for value, want := range map[string]nodes.Registration{
		"": nodes.Unset, "0": nodes.Off, "0x0": nodes.Off, "1": nodes.On, "-2": nodes.On, "0x10": nodes.On,
		"false": nodes.Unset,
	} {
		t.Setenv(nodes.GraphRegister, value)
		if got := nodes.NCCLRegistration(); got != want {
			t.Errorf("%q: got %v, want %v", value, got, want)
		}
	}
}
