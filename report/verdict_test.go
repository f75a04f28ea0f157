package report

import (
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/blame"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/snapfile"
	"github.com/gpumem/gpumem/snapshot/snapjson"
	"github.com/gpumem/gpumem/snapshot/torch"
)

const mib = 1 << 20

// rig is an allocator on a simulated device of 1 GiB, with one stream.
type rig struct {
	*testalloc.Fixture
	t      *testing.T
	stream alloc.Stream
}

func newRig(t *testing.T, config alloc.Config) rig {
	f := testalloc.Open(t, testdevice.Sim(t, sim.Config{Memory: 1024 * mib}), config)
	return rig{f, t, f.Lease()}
}

// keep frees a buffer at the test's end, unless it is freed by then.
func (r rig) keep(b alloc.Buffer, err error) alloc.Buffer {
	r.t.Helper()
	r.Must(err)
	r.t.Cleanup(func() { _ = b.Free() })
	return b
}

// reopened returns a snapshot as it is after a trip through a file.
func reopened(t *testing.T, format snapfile.Format, snap *snapshot.Snapshot) *snapshot.Snapshot {
	t.Helper()
	snaps, err := snapfile.Read(strings.NewReader(render(t, format, snap)))
	if err != nil {
		t.Fatal(err)
	}
	return snaps[0]
}

// Each case runs with the default settings: no history and no stacks.
func TestVerdictNamesTheCause(t *testing.T) {
	for name, c := range map[string]struct {
		limit int64
		fail  func(rig) (alloc.Buffer, error)
		cause blame.Cause
		want  []string
	}{
		"live data": {256 * mib, func(r rig) (alloc.Buffer, error) {
			r.keep(r.stream.Alloc(192 * mib))
			return r.stream.Alloc(96 * mib)
		}, blame.LiveData, []string{"a request for 96MiB failed, because 192MiB of live data", "256MiB, the allocator's limit", "at least 32MiB less", "needed 288MiB"}},

		"a huge request": {0, func(r rig) (alloc.Buffer, error) { return r.stream.Alloc(4096 * mib) }, blame.HugeRequest, []string{"1GiB, the device's memory"}},

		"a pool's limit": {0, func(r rig) (alloc.Buffer, error) {
			pool, err := r.NewPool("kv")
			r.Must(errors.Join(err, pool.SetLimit(64*mib)))
			r.keep(r.stream.Alloc(512 * mib))
			r.keep(pool.Alloc(r.stream, 48*mib))
			return pool.Alloc(r.stream, 32*mib)
		}, blame.LiveData, []string{"48MiB of live data", "64MiB, the limit of pool", "Raise the pool's limit"}},

		"stranded memory": {64 * mib, func(r rig) (alloc.Buffer, error) {
			var freed []alloc.Buffer
			for range 32 { // a small buffer is left in every 2 MiB
				r.keep(r.stream.Alloc(mib / 4))
				freed = append(freed, r.keep(r.stream.Alloc(7*mib/8)), r.keep(r.stream.Alloc(7*mib/8)))
			}
			r.Free(freed...)
			return r.stream.Alloc(16 * mib)
		}, blame.Fragmentation, []string{"because of fragmentation: 56MiB was free", "To blame 56MiB, stranded by live 8MiB in 32 buffers", "a pool of their own"}},

		"pending frees": {256 * mib, func(r rig) (alloc.Buffer, error) {
			other, b := r.Lease(alloc.Collectives()), r.keep(r.stream.Alloc(192*mib))
			r.t.Cleanup(r.Hold(other))
			r.Fill(other, b, 1)
			r.Free(b)
			return r.stream.Alloc(128 * mib)
		}, blame.PendingFrees, []string{"192MiB was pending", "To blame 192MiB, pending on another stream", "call Sync"}},

		"graphs": {256 * mib, func(r rig) (alloc.Buffer, error) {
			pool, err := capture.NewPool(r.Allocator, "decode")
			r.Must(err)
			_, err = capture.Run(r.t.Context(), r.stream, pool, func(*capture.Scope) error { return r.Alloc(r.stream, 192*mib).Free() })
			r.Must(err)
			return r.stream.Alloc(128 * mib)
		}, blame.Graphs, []string{"graphs kept 192MiB", "To blame 192MiB, scratch of the pool's graphs: decode: report.TestVerdict", "scratch the working memory of graphs"}},

		"another user": {0, func(r rig) (alloc.Buffer, error) {
			var theirs cuda.DevicePtr
			r.Must(r.Do(func() (err error) { theirs, err = r.Driver().MemAlloc(900 * mib); return err }))
			r.t.Cleanup(func() { r.Must(r.Do(func() error { return r.Driver().MemFree(theirs) })) })
			return r.stream.Alloc(256 * mib)
		}, blame.OtherUsers, []string{"900MiB was in use outside the allocator", "nvidia-smi"}},
	} {
		t.Run(name, func(t *testing.T) {
			var saved *snapshot.Snapshot
			r := newRig(t, alloc.Config{Limit: c.limit, SnapshotOnOutOfMemory: func(s *snapshot.Snapshot) { saved = s }})
			if _, err := c.fail(r); !errors.Is(err, alloc.ErrOutOfMemory) {
				t.Fatalf("got %v", err)
			}
			snap := reopened(t, snapjson.Write, saved)
			wantText(t, render(t, Options{}.Text, snap), append(c.want, "Asked by report.TestVerdictNamesTheCause.func")...)
			var got summary
			if err := json.Unmarshal([]byte(render(t, Options{}.JSON, snap)), &got); err != nil || got.Verdicts[0].Cause != c.cause {
				t.Errorf("got %+v, %v; want the cause %s", got.Verdicts, err, c.cause)
			}
		})
	}
}

func TestVerdictOfALaterSnapshot(t *testing.T) {
	r := newRig(t, alloc.Config{Limit: 256 * mib})
	b := r.keep(r.stream.Alloc(192 * mib))
	r.Free(b)
	wantText(t, render(t, Options{}.Verdict, r.Snapshot()), "Reserved memory peaked at 192MiB", "by a request for 192MiB", "Asked by report.TestVerdictOfALaterSnapshot")

	b = r.keep(r.stream.Alloc(192 * mib))
	_, _ = r.stream.Alloc(96 * mib) // it fails
	r.Free(b)
	wantText(t, render(t, Options{}.Verdict, r.Snapshot()), "because 192MiB of live data", "Since then memory has changed")
}

func pyTorchRecording(t *testing.T) *snapshot.Snapshot {
	t.Helper()
	snaps, err := snapfile.Open("../snapshot/testdata/torch-2.11-graph-pool.pickle")
	if err != nil {
		t.Fatal(err)
	}
	return snaps[0]
}

func TestVerdictOnAPyTorchFailure(t *testing.T) {
	// The recording's peak is at event 902, with 331MiB live and 414MiB reserved.
	snap := pyTorchRecording(t)
	const full = "424MiB, which is what was reserved and the 10MiB"
	for _, c := range []struct {
		size, free int64
		want       []string
	}{
		{64 * mib, 10 * mib, []string{full, "because of fragmentation", "gpumem would most likely have served"}},
		{256 * mib, 10 * mib, []string{full, "because 331MiB of live data", "at least 163MiB less live", "the largest share is activations"}},
		{256 * mib, 9000 * mib, []string{"because 331MiB of live data", "Limit the program's own", "set_per_process_memory_fraction"}},
	} {
		failed := *snap
		failed.Device.Free = c.free
		failed.History = slices.Insert(slices.Clone(snap.History), 902, snapshot.Event{Action: snapshot.OutOfMemory, Size: c.size, Site: snap.History[1].Site})
		wantText(t, render(t, Options{}.Verdict, reopened(t, torch.Write, &failed)),
			append(c.want, "a request for "+Size(c.size), "Asked by __init__ (modeling_llama.py:353)", "at event 903")...)
	}
}

// However small a share the free memory is, it is the cause if the request would fit with it.
func TestCauseFollowsTheArithmetic(t *testing.T) {
	const limit = 40_000 * mib
	for _, c := range []struct {
		request, stranded, outside int64
		want                       string
	}{
		{4000 * mib, 800 * mib, 0, "because of fragmentation: 800MiB was free"},
		{4000 * mib, 800 * mib, 500 * mib, "the request are 640MiB under the limit"},
		{4000 * mib, 800 * mib, 0, "That leaves only 640MiB for later requests"},
		{4000 * mib, 100 * mib, 0, "Keep at least 60MiB less live"},
		{4000 * mib, 100 * mib, 500 * mib, "of live data left no room"}, // every program has a CUDA context
		{4000 * mib, 100 * mib, 9000 * mib, "8.79GiB was in use outside the allocator"},
	} {
		free := c.request - 160*mib
		reserved := limit - c.outside - free
		wantText(t, render(t, Options{}.Verdict, &snapshot.Snapshot{Failure: &snapshot.Failure{
			Request: snapshot.Request{Size: c.request}, Bound: snapshot.DeviceSize, Limit: limit, DeviceFree: free, Outside: c.outside,
			Usage: snapshot.Usage{Reserved: reserved, Live: reserved - c.stranded, Stranded: c.stranded},
		}}), c.want)
	}
}

func TestUsesOfAPyTorchPeak(t *testing.T) {
	text := render(t, Options{}.Text, pyTorchRecording(t))
	// The model has 37.8MiB of weights, and no gradient yet. The 32MiB are a workspace of cuBLAS.
	wantText(t, text, "93.9MiB (28% of live) activations 91.6MiB (28% of live) temporaries of the backward pass 75.6MiB (23% of live) optimizer state",
		"37.8MiB (11% of live) weights 32MiB (10% of live) of no known use", "the largest share is activations, so use a smaller batch")
	if strings.Contains(text, "trim") || strings.Contains(text, "_record_memory_history") {
		t.Errorf("advice that does not fit is in:\n%s", text)
	}

	m := newModel(8, false)
	m.train(mib)
	warm := len(m.snap.History)
	m.train(mib)
	wantText(t, render(t, Options{}.Verdict, m.snapshot(0)), "256MiB (47% of live) optimizer state", "128MiB (23% of live) weights", "128MiB (23% of live) gradients",
		"the largest share is optimizer state, so use an 8-bit")
	wantText(t, render(t, Options{}.Verdict, m.snapshot(warm)), "~128MiB (23% of live) weights", "the largest share is optimizer state", "have the sizes of gradients")

	m = newModel(8, false)
	m.forward(mib, 1, false)
	wantText(t, render(t, Options{}.Verdict, m.snapshot(0)), "the largest share is weights, so load them in a narrower type")
}

func TestTheDeviceThatFailedComesFirst(t *testing.T) {
	snaps := []*snapshot.Snapshot{pyTorchRecording(t), sample(t), {Device: snapshot.Device{Index: 2}}}
	snaps[1].Device.Index = 1
	for _, format := range []snapfile.Format{Options{}.Text, Options{}.HTML} {
		text := render(t, format, snaps...)
		order := []int{strings.Index(text, "Out of memory"), strings.Index(text, "Live memory peaked at 331MiB"), strings.Index(text, "0B is live")}
		if order[0] < 0 || !slices.IsSorted(order) {
			t.Errorf("the verdicts are at %v", order)
		}
	}
}

func TestSleepingPoolIsNotLive(t *testing.T) {
	r := newRig(t, alloc.Config{History: 1000})
	pool, err := r.NewPool("weights", alloc.Sleepable())
	r.Must(err)
	r.keep(pool.Alloc(r.stream, 512*mib))
	r.Must(pool.Sleep(t.Context(), alloc.DiscardContents))
	r.keep(r.stream.Alloc(64 * mib))
	snap := r.Snapshot()
	wantText(t, render(t, Options{}.Text, snap), "Live memory peaked at 512MiB, with 512MiB reserved", "total 64MiB 64MiB 512MiB", "asleep: buffers of sleeping pools")
	r.Must(pool.Wake())
	wantText(t, render(t, Options{}.Verdict, r.Snapshot()), "Live memory peaked at 576MiB, with 576MiB reserved")
}

func TestSampledStacksGiveMarkedEstimates(t *testing.T) {
	r := newRig(t, alloc.Config{Stacks: alloc.SampledStacks})
	for range 3072 {
		r.keep(r.stream.Alloc(1024))
	}
	wantText(t, render(t, Options{}.Text, r.Snapshot()), "~3MiB ~3,072 report.TestSampledStacksGiveMarkedEstimates", "sizes marked ~ are estimates")
}

func TestChanges(t *testing.T) {
	r := newRig(t, alloc.Config{Stacks: alloc.AllStacks, History: 1 << 16})
	pool, err := r.NewPool("kv")
	r.Must(err)
	labelled := func(label string, b alloc.Buffer) alloc.Buffer { r.Must(b.SetLabel(label)); return b }
	labelled("weights", r.keep(r.stream.Alloc(64*mib)))
	warmup := labelled("warm-up", r.keep(r.stream.Alloc(16*mib)))
	old := reopened(t, snapjson.Write, r.Snapshot())
	r.Free(warmup)
	for range 12 {
		r.Free(labelled("activations", r.Alloc(r.stream, 8*mib)))
		labelled("leak", r.keep(pool.Alloc(r.stream, 4*mib)))
	}
	options := Options{Old: []*snapshot.Snapshot{old}, OldFile: "old.json"}
	text := render(t, options.Text, r.Snapshot())
	wantText(t, text, "Changed +32MiB live", "since old.json", "+48MiB 0B 48MiB", "-16MiB 80MiB 64MiB",
		"+48MiB 0B 48MiB +12 leak:", "-16MiB 16MiB 0B -1 warm-up:", "Growing +4MiB a step, over 10 steps: leak:")
	_, changes, _ := strings.Cut(text, "What changed, by site")
	if changes, _, _ = strings.Cut(changes, "Live memory by site"); strings.Contains(changes, "weights") || strings.Contains(changes, "activations") {
		t.Errorf("a steady site is among the changes:\n%s", changes)
	}
	wantText(t, render(t, options.HTML, r.Snapshot()), "What changed, by pool", "What changed, by site", "Sites that keep growing")
}

func TestReportNamesWhatIsOnTheHost(t *testing.T) {
	r := newRig(t, alloc.Config{Limit: 64 * mib, Spill: 256 * mib, History: 100})
	r.Must(r.keep(r.stream.Alloc(100 * mib)).SetLabel("logits"))
	r.Must(r.keep(r.stream.Alloc(8 * mib)).SetLabel("gradient"))
	snap := reopened(t, snapjson.Write, r.Snapshot())
	text := strings.Join(strings.Fields(render(t, Options{}.Text, snap)), " ")
	for _, part := range []string{"On the host 36MiB of 1 buffer, logits", "8MiB of 1 buffer, gradient", "44MiB has spilled to the host", "SPILLED", "took up to 44MiB of the host's memory"} {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from: %s", part, text)
		}
	}
	render(t, Options{}.HTML, snap)
	if reserved := reopened(t, torch.Write, snap).All().Reserved(); reserved != 64*mib {
		t.Errorf("PyTorch's format has %d bytes reserved, want the device's 64 MiB", reserved)
	}
}

func TestCapturingGraphAfterGraphIsNoLeak(t *testing.T) {
	r := newRig(t, alloc.Config{History: 1 << 16, Stacks: alloc.AllStacks})
	pool, err := capture.NewPool(r.Allocator, "decode")
	r.Must(err)
	work := func() {
		for range 8 {
			r.Churn(r.stream, 4*mib)
		}
	}
	rounds := func(then func()) string {
		for range 16 {
			r.keep(r.stream.Alloc(2 * mib))
			work()
			then()
		}
		return render(t, Options{}.Text, r.Snapshot())
	}
	if text := rounds(func() {
		_, err := capture.Run(t.Context(), r.stream, pool, func(*capture.Scope) error { work(); return nil })
		r.Must(err)
	}); strings.Contains(text, "Growing") {
		t.Errorf("the start-up is taken for a leak:\n%s", text)
	}
	if text := rounds(func() {}); !strings.Contains(text, "+2MiB a step") {
		t.Errorf("the leak after the start-up is missed:\n%s", text)
	}
}
