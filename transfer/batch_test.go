package transfer_test

import (
	"bytes"
	"fmt"
	"log/slog"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/transfer"
)

// tenCopies runs ten copies to the device, of which four have a ready source.
func (r *rig) tenCopies(m transfer.Method, size int64) {
	r.tb.Helper()
	data := noise(10*size, 1)
	dst, src := r.device(zeros(20*size)), r.pinned(data)
	var spans []transfer.Span
	for i := range int64(10) {
		spans = append(spans, transfer.Span{Dst: 2 * i * size, Src: i * size, Size: size})
	}
	r.queued(m.Batch(r.s, transfer.Parts(dst, src, spans[:4]).SourceReady(), transfer.Parts(dst, src, spans[4:])))
	r.holds(m.String(), dst, apply(zeros(20*size), data, spans))
}

func (r *rig) useLegacyStream() {
	s, err := r.Adopt(cuda.StreamLegacy)
	r.Must(err)
	r.s = s
}

func TestBatchForms(t *testing.T) {
	kernel, batch, singles := calls{kernels: 1}, calls{batches: 1}, calls{singles: 10}
	for _, c := range []struct {
		version int
		legacy  bool
		driver  calls
	}{{12040, false, singles}, {12080, false, batch}, {13000, false, batch}, {13000, true, singles}} {
		t.Run(fmt.Sprintf("driver %d legacy %t", c.version, c.legacy), func(t *testing.T) {
			r := simRig(t, sim.Config{Version: c.version})
			if c.legacy {
				r.useLegacyStream()
			}
			for i, want := range []calls{kernel, kernel, c.driver, singles} {
				if got := r.count(func() { r.tenCopies(methods[i], 1000) }); got != want {
					t.Errorf("%v made %+v, want %+v", methods[i], got, want)
				}
			}
			if c.driver != batch {
				return
			}
			b, want := r.Device.Sim.LastBatch(), []cuda.CopyAttributes{{SourceOrder: cuda.SourceInStreamOrder}, {SourceOrder: cuda.SourceAnyTime}}
			if !slices.Equal(b.AttrsIdxs, []int64{0, 6}) || !slices.Equal(b.Attrs, want) || slices.Max(b.Dsts[6:]) > slices.Min(b.Dsts[:6]) {
				t.Errorf("got %+v, want the four ready copies last, from index 6", b)
			}
		})
	}
	t.Run("gpu", func(t *testing.T) {
		r := gpuRig(t)
		for range 2 {
			for _, m := range methods {
				r.tenCopies(m, 1000)
			}
			if r.Raw(r.s) != cuda.StreamLegacy {
				r.useLegacyStream()
			}
		}
	})
}

func TestAutoChoosesForEachCopy(t *testing.T) {
	r := simRig(t, sim.Config{})
	const span = 16 * MiB
	data := noise(span, 1)
	src := r.pinned(data)
	small := scattered(100, 4*KiB, MiB)
	large := []transfer.Span{{Dst: 2 * MiB, Src: 9 * MiB, Size: 6 * MiB}, {Dst: 9 * MiB, Src: 1, Size: 6 * MiB}}
	for _, c := range []struct {
		spans []transfer.Span
		want  calls
	}{
		{small[:1], calls{singles: 1}},
		{small, calls{kernels: 1}},
		{large, calls{batches: 1}},
		{slices.Concat(small, large), calls{kernels: 1, batches: 1}},
	} {
		dst := r.device(zeros(span))
		if got := r.count(func() { r.queued(transfer.Batch(r.s, transfer.Parts(dst, src, c.spans))) }); got != c.want {
			t.Errorf("%d copies made %+v, want %+v", len(c.spans), got, c.want)
		}
		r.holds("the batch", dst, apply(zeros(span), data, c.spans))
	}
}

func TestBatchOfOddCopies(t *testing.T) {
	// Both sides have gaps, so that no copies merge and a stray byte shows.
	random := rand.New(rand.NewPCG(5, 5))
	spans := make([]transfer.Span, 60_000)
	var at transfer.Span
	for i := range spans {
		at.Dst, at.Src = at.Dst+at.Size+1+random.Int64N(16), at.Src+at.Size+random.Int64N(16)
		if at.Size = 1 + random.Int64N(100); i%200 == 0 {
			at.Size = 1 + random.Int64N(40_000)
		}
		spans[i] = at
	}
	random.Shuffle(len(spans), func(i, j int) { spans[i], spans[j] = spans[j], spans[i] })
	before, data := noise(at.Dst+at.Size+1, 1), noise(at.Src+at.Size, 2)
	want := apply(slices.Clone(before), data, spans)
	each(t, func(_ *testing.T, r *rig) {
		host := r.pinned(data)
		for _, m := range methods {
			x := r.device(before)
			r.queued(m.Batch(r.s, transfer.Parts(x, host, spans)))
			r.holds(m.String()+" to the device", x, want)
			if r.Device.Sim != nil {
				return // the rest tests only the GPU's own code
			}
			src, y, out := r.device(data), r.device(before), r.pinned(before)
			r.queued(m.Batch(r.s, transfer.Parts(y, src, spans), transfer.Parts(out, src, spans)))
			r.holds(m.String()+" on the device", y, want)
			r.holds(m.String()+" to the host", out, want)
		}
	})
}

func TestKernelAtEveryAlignment(t *testing.T) {
	const stride = 2 * KiB * 3
	sizes := []int64{1, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 511, 512, 528, 1040, 1552, 2047, 2048, 2064, 4111}
	var spans []transfer.Span
	for _, size := range sizes {
		for skews := range int64(16 * 16) {
			spans = append(spans, transfer.Span{Dst: int64(len(spans))*stride + skews%16, Src: skews / 16, Size: size})
		}
	}
	r, size, data := gpuRig(t), int64(len(spans))*stride, noise(stride, 1)
	dst := r.device(zeros(size))
	r.queued(transfer.Kernel.Batch(r.s, transfer.Parts(dst, r.device(data), spans)))
	r.holds("the batch", dst, apply(zeros(size), data, spans))
}

func TestBatchInCapture(t *testing.T) {
	for _, m := range methods {
		t.Run(m.String(), func(t *testing.T) {
			each(t, func(t *testing.T, r *rig) {
				const span = MiB
				in, out, spans := r.pinned(zeros(span)), r.pinned(zeros(span)), scattered(100, 4*KiB, span)
				back, decoy := slices.Clone(spans), r.device(zeros(span))
				for i := range back {
					back[i].Src = back[i].Dst
				}
				g := r.capture(func() { // which is also the kernel's first use
					scratch := r.Alloc(r.s, span)
					r.queued(m.Batch(r.s, transfer.Parts(scratch, in, spans)))
					r.queued(m.Batch(r.s, transfer.Parts(out, scratch, back)))
					r.Free(scratch)
				})
				for seed := range byte(2) {
					// This list would overwrite the graph's if that were free.
					r.Must(r.queued(transfer.Kernel.Batch(r.s, transfer.Parts(decoy, in, spans))).Wait(r.ctx))
					data := noise(span, seed)
					copy(must(in.Bytes()), data)
					r.Must(g.Launch(r.s))
					r.holds("a launch", out, apply(zeros(span), data, spans))
				}
				r.Must(g.Close())
				if live := r.Stats().PinnedLive; live != 2*span {
					t.Errorf("%d pinned bytes are live, want only the test's own", live)
				}
			})
		})
	}
}

// The graph's nodes do not name the buffers of a batch that the kernel runs.
func TestGraphKeepsABatchsBuffers(t *testing.T) {
	each(t, func(_ *testing.T, r *rig) {
		const span = MiB
		dst, src, spans := r.device(zeros(span)), r.Alloc(r.s, span), scattered(50, KiB, span)
		r.Fill(r.s, src, 1)
		g := r.capture(func() { r.queued(transfer.Kernel.Batch(r.s, transfer.Parts(dst, src, spans))) })
		r.Free(src)
		r.device(noise(span, 2))
		r.Must(g.Launch(r.s))
		r.holds("the launch", dst, apply(zeros(span), testdevice.Pattern(span, 1), spans))
		r.Must(g.Close())
	})
}

func TestBatchOverlap(t *testing.T) {
	each(t, func(t *testing.T, r *rig) {
		const span = MiB
		before := noise(span, 1)
		x, y, host := r.device(before), r.device(zeros(span)), r.pinned(zeros(span))
		good := scattered(300, KiB, span/2)
		one := func(dst, src, size int64) []transfer.Span { return []transfer.Span{{Dst: dst, Src: src, Size: size}} }
		written := good[7].Dst
		for name, c := range map[string]struct {
			bad  transfer.Group
			want error
		}{
			"the same destination":    {transfer.Parts(x, y, good[7:8]), transfer.ErrOverlap},
			"one byte of it":          {transfer.Parts(x, host, one(written+KiB-1, 0, 1)), transfer.ErrOverlap},
			"through a view":          {transfer.Parts(must(x.Slice(written, 10)), y, one(9, 0, 1)), transfer.ErrOverlap},
			"all of them":             {transfer.Whole(x, y), transfer.ErrOverlap},
			"reading a destination":   {transfer.Parts(y, x, one(0, written+KiB-1, 1)), transfer.ErrOverlap},
			"writing a source":        {transfer.Parts(host, y, one(good[7].Src, 0, 1)), transfer.ErrOverlap},
			"its own source":          {transfer.Parts(y, y, one(0, 99, 100)), transfer.ErrOverlap},
			"the end of its source":   {transfer.Parts(y, y, one(99, 0, 100)), transfer.ErrOverlap},
			"past the destination":    {transfer.Parts(y, host, one(span-1, 0, 2)), alloc.ErrBounds},
			"past the source":         {transfer.Parts(y, host, one(0, span-1, 2)), alloc.ErrBounds},
			"past a view":             {transfer.Parts(must(y.Slice(0, 10)), host, one(0, 0, 11)), alloc.ErrBounds},
			"a negative offset":       {transfer.Parts(y, host, one(-1, 0, 1)), alloc.ErrBounds},
			"a negative size":         {transfer.Parts(y, host, one(8, 8, -1)), alloc.ErrBounds},
			"an end that wraps round": {transfer.Parts(y, host, one(math.MaxInt64, math.MaxInt64, math.MaxInt64)), alloc.ErrBounds},
		} {
			for _, m := range methods {
				done, err := m.Batch(r.s, transfer.Parts(x, host, good), c.bad)
				r.refused(name, c.want)(done, err)
				if !strings.Contains(fmt.Sprint(err), "group 1") {
					t.Errorf("%s: %q does not name the group", name, err)
				}
			}
		}
		r.holds("after every refusal", x, before)
		r.holds("after every refusal", y, zeros(span))
	})
}

func TestAdjacentCopiesMerge(t *testing.T) {
	r := simRig(t, sim.Config{})
	const count, size = 200, 256
	data := noise(count*size, 1)
	dst, src, spans := r.device(zeros(count*size)), r.pinned(data), make([]transfer.Span, count)
	for i := range int64(count) {
		spans[i] = transfer.Span{Dst: i * size, Src: i * size, Size: size}
	}
	run := func(groups ...transfer.Group) int {
		return r.count(func() { r.queued(transfer.Singles.Batch(r.s, groups...)) }).singles
	}
	if got := run(transfer.Parts(dst, src, spans[:50]), transfer.Parts(dst, src, spans[50:])); got != 1 {
		t.Errorf("neighbours made %d copies, want 1", got)
	}
	r.holds("the merged copy", dst, data)

	first, second := r.device(zeros(size)), r.device(zeros(size))
	if r.On(r.s, first).Add(size) != r.On(r.s, second) {
		t.Fatal("the test needs adjacent buffers")
	}
	if got := run(transfer.Whole(first, must(src.Slice(0, size))), transfer.Whole(second, must(src.Slice(size, size)))); got != 2 {
		t.Errorf("two adjacent buffers made %d copies, want 2", got)
	}
}

func TestBatchWithoutTheKernelOrTheBatchCall(t *testing.T) {
	var logged bytes.Buffer
	r := newRig(t, testdevice.Sim(t, sim.Config{}), alloc.Config{Logger: slog.New(slog.NewTextHandler(&logged, nil))})
	const noCompiler cuda.Result = 221
	d := r.Device.Sim
	d.Fail(sim.Failure{Method: "ModuleLoadData", Persist: true, Result: noCompiler})
	r.tenCopies(transfer.Auto, 100)
	d.Fail(sim.Failure{Method: "MemcpyBatchAsync", Result: cuda.ErrNotSupported})
	if got := r.count(func() { r.tenCopies(transfer.Auto, 100) }); got.singles != 10 {
		t.Errorf("made %+v, want ten single copies", got)
	}
	if loads, warnings := d.Calls("ModuleLoadData"), strings.Count(logged.String(), "JIT_COMPILER_NOT_FOUND"); loads != 1 || warnings != 1 {
		t.Errorf("%d loads and %d warnings, want one of each", loads, warnings)
	}
	r.refused("insisting on the kernel", noCompiler)(transfer.Kernel.Batch(r.s, transfer.Whole(r.device(zeros(1)), r.device(zeros(1)))))
	d.Heal()
	r.tenCopies(transfer.Kernel, 100)
}

func TestRaceDetectorSeesABatch(t *testing.T) {
	for _, m := range methods {
		for side := range 2 {
			r := simRig(t, sim.Config{})
			buffers := []alloc.Buffer{r.device(zeros(MiB)), r.device(zeros(MiB))}
			r.queued(m.Batch(r.s, transfer.Parts(buffers[0], buffers[1], scattered(10, KiB, MiB))))
			r.Fill(r.Lease(), buffers[side], 1)
			r.refused(m.String()+" beside an unordered write", sim.ErrRace)(alloc.Event{}, r.Device.Sim.Err())
			r.Device.Sim.ClearErr()
		}
	}
}
