package snapshot_test

import (
	"reflect"
	"testing"

	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/internal/sample"
)

func TestUsageAccountsForEveryReservedByte(t *testing.T) {
	snap := sample.Snapshot()
	want := snapshot.Usage{
		Reserved: 198 * mib, Live: 78*mib + mib/4 + 512, Padding: mib, Pending: 4 * mib, Held: 16 * mib, Scratch: 30 * mib,
		Stranded: 48*mib + 3*mib/4 - 512, Idle: 20 * mib,
	}
	if got := snap.All().Usage(); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
	for i := range snap.Segments {
		if snap.Segments[i].Pool == sample.KV {
			snap.Segments[i].Reserved = 0
		}
	}
	if got := snap.All().UsageByPool()[sample.KV]; got != (snapshot.Usage{Asleep: 18 * mib}) {
		t.Errorf("a sleeping pool has %+v", got)
	}
}

func TestStrandedFollowsPagesOfAnySize(t *testing.T) {
	const base = 1 << 30
	seg := sample.Tiled(snapshot.Segment{Addr: base}, sample.Block(snapshot.Live, 3*mib, 0), sample.Block(snapshot.Idle, 60*mib, 0), sample.Block(snapshot.Live, mib, 0))
	seg.PageBounds = []uint64{base, base + 2*mib, base + 6*mib, base + 54*mib, base + 64*mib}
	snap := &snapshot.Snapshot{Pools: []snapshot.Pool{{}}, Segments: []snapshot.Segment{seg}}
	if got := snap.All().Usage(); snap.Validate() != nil || got.Stranded != (3+9)*mib || got.Idle != 48*mib {
		t.Errorf("got %+v, %v", got, snap.Validate())
	}
	if snap.Segments[0].PageBounds = seg.PageBounds[:4]; snap.Validate() == nil {
		t.Error("pages that end before their segment are valid")
	}
}

func TestFailureFromAHistoryHasTheFiguresOfItsMoment(t *testing.T) {
	snap := sample.Snapshot()
	then := snap.All().Usage()
	if !snap.AtFailure() {
		t.Error("the failure is the last event, and yet not the snapshot's moment")
	}
	snap.Segments = append(snap.Segments, sample.Tiled(snapshot.Segment{Addr: 1 << 50, Kind: snapshot.Plain}, sample.Block(snapshot.Live, 64*mib, 0)))
	snap.History = append(snap.History, snapshot.Event{Action: snapshot.Reserve, Size: 64 * mib}, snapshot.Event{Action: snapshot.Alloc, Addr: 1 << 50, Size: 64 * mib})
	f := snap.LatestFailure()
	if f.Size != 2048*mib || f.Bound != snapshot.AllocatorLimit || f.Limit != 900*mib || f.Usage != then || snap.AtFailure() {
		t.Errorf("got %+v, want the usage %+v", f, then)
	}
}

func TestEstimatesShareOutWhatSamplingMissed(t *testing.T) {
	stack := func(name string) []snapshot.Frame { return []snapshot.Frame{{Function: name}} }
	snap := &snapshot.Snapshot{Pools: []snapshot.Pool{{}}, StackRate: 4, Sites: []snapshot.Site{
		{}, {Frames: stack("missed")}, {Frames: stack("a"), Sampled: true}, {Frames: stack("b"), Sampled: true},
	}}
	var blocks []snapshot.Block
	for _, kind := range []struct {
		site        snapshot.SiteID
		count, size int64
	}{{1, 50, 1024}, {2, 3, 1024}, {3, 1, 1024}, {0, 12, 1024}, {3, 1, 4096}, {0, 100, 4096}, {0, 1, mib}} {
		for range kind.count {
			blocks = append(blocks, sample.Block(snapshot.Live, kind.size, kind.site))
		}
	}
	snap.Segments = []snapshot.Segment{sample.Tiled(snapshot.Segment{Addr: 1 << 30}, blocks...)}
	before := snap.All().Holders()
	estimated, got := snap.Estimated(), map[string]int{}
	for _, h := range estimated.All().Holders() {
		site := estimated.Site(h.Site)
		got[map[bool]string{true: "~"}[site.Estimated]+site.String()] += h.Buffers
	}
	// One sample stands for at most 32 buffers, and none is like the large one.
	want := map[string]int{"missed (:0)": 50, "a (:0)": 3, "~a (:0)": 9, "b (:0)": 2, "~b (:0)": 3 + 32, "unknown site": 68 + 1}
	if !reflect.DeepEqual(got, want) || estimated.Validate() != nil || !reflect.DeepEqual(snap.All().Holders(), before) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestPrintable(t *testing.T) {
	for text, want := range map[string]string{`plain "键" \`: `plain "键" \`, "a\x1b[2J\n\x00": `a\x1b[2J\n\x00`, "\u202eb\xff\u0085": `\u202eb\xff\u0085`} {
		if got := snapshot.Printable(text); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
