package torch

import (
	"bytes"
	"maps"
	"reflect"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/internal/sample"
)

func write(tb testing.TB, snaps ...*snapshot.Snapshot) []byte {
	tb.Helper()
	var file bytes.Buffer
	if err := Write(&file, snaps...); err != nil {
		tb.Fatal(err)
	}
	return file.Bytes()
}

func TestRecordingSurvivesARoundTrip(t *testing.T) {
	want := recording(t)
	if got := read(t, write(t, want))[0]; !reflect.DeepEqual(got, want) {
		t.Error("the snapshot changed")
	}
}

func TestOursKeepsItsSumsAndLabels(t *testing.T) {
	ours := sample.Snapshot()
	got := read(t, write(t, ours))[0]
	if !maps.Equal(sums(got), sums(ours)) {
		t.Errorf("got %v, want %v", sums(got), sums(ours))
	}
	if site := got.Site(got.Pool(sample.Closed).Holders()[0].Site); !reflect.DeepEqual(site, ours.Sites[sample.Logits]) {
		t.Errorf("the survivor's site is %+v", site)
	}
	if idle := got.Stream(snapshot.NoStream).Reserved(); idle != 18*sample.MiB {
		t.Errorf("%d bytes have no stream", idle)
	}
}

func TestWriteRefusesTwoSnapshotsOfADevice(t *testing.T) {
	var file bytes.Buffer
	if err := Write(&file, sample.Snapshot(), sample.Snapshot()); err == nil || file.Len() > 0 {
		t.Errorf("got %v and %d bytes", err, file.Len())
	}
}

func TestViewerCanUndoTheHistory(t *testing.T) {
	stitchedFreed, woken, asleep := sample.Snapshot(), sample.Snapshot(), sample.Snapshot()
	stitchedFreed.Segments[1].Blocks[2].State, stitchedFreed.Segments[2].Blocks[0].State = snapshot.Idle, snapshot.Idle
	stitchedFreed.History = append(stitchedFreed.History, snapshot.Event{Action: snapshot.Free, Addr: sample.StitchedAt, Size: 31 * sample.MiB})
	for _, action := range []snapshot.Action{snapshot.Release, snapshot.Reserve} {
		woken.History = append(woken.History, snapshot.Event{Action: action, Addr: sample.Home, Size: 32 * sample.MiB})
	}
	asleep.Segments[1].Reserved = 0
	for name, c := range map[string]struct {
		snap *snapshot.Snapshot
		// atStart is the number of blocks from before the history began.
		atStart int
	}{
		"ours": {sample.Snapshot(), 6}, "stitched and freed": {stitchedFreed, 6}, "woken": {woken, 6}, "asleep": {asleep, 6},
		"one pool": {sample.Snapshot().Only(sample.Closed), 0}, "PyTorch's": {recording(t), 0},
	} {
		t.Run(name, func(t *testing.T) {
			final := physical(c.snap)
			v := viewer{T: t, blocks: map[uint64]bool{}}
			for _, seg := range final {
				v.segments = append(v.segments, span{start: seg.Addr, end: seg.Addr + uint64(seg.Size)})
				for _, b := range seg.Blocks {
					if stateNames[b.State] != stateInactive {
						v.blocks[b.Addr] = true
					}
				}
			}
			for _, s := range slices.Backward(viewerHistory(c.snap.History, final)) {
				v.undo(s)
			}
			if len(v.blocks) != c.atStart {
				t.Errorf("%d blocks are left at the start, want %d: %v", len(v.blocks), c.atStart, v.blocks)
			}
		})
	}
}

// viewer checks what PyTorch's viewer takes for granted as it undoes each step.
type viewer struct {
	*testing.T
	segments []span
	blocks   map[uint64]bool
}

func (v *viewer) segmentOf(addr uint64) int {
	return slices.IndexFunc(v.segments, func(s span) bool { return s.start <= addr && addr < s.end })
}

func (v *viewer) undo(s Step) {
	changed := span{start: s.Addr, end: s.Addr + uint64(s.Size)}
	switch s.Name {
	case actionAlloc:
		delete(v.blocks, s.Addr)
	case actionFreeCompleted:
		v.blocks[s.Addr] = true
	case actionFreeRequested:
		if !v.blocks[s.Addr] {
			v.Fatalf("%+v frees no block", s)
		}
	case actionSegmentFree:
		if slices.ContainsFunc(v.segments, func(o span) bool { return o.start < changed.end && changed.start < o.end }) {
			v.Fatalf("%+v overlaps a segment", s)
		}
		v.segments = append(v.segments, changed)
	case actionSegmentAlloc, actionSegmentMap:
		i := v.segmentOf(s.Addr)
		if i < 0 || changed.end > v.segments[i].end || s.Name == actionSegmentAlloc && v.segments[i] != changed {
			v.Fatalf("%+v matches no segment", s)
		}
		v.segments = append(v.segments, span{start: changed.end, end: v.segments[i].end})
		v.segments[i].end = changed.start
	}
	for addr := range v.blocks {
		if v.segmentOf(addr) < 0 {
			v.Fatalf("before %+v, the block at %#x is in no segment", s, addr)
		}
	}
}

func TestReservedMemoryGrowsInTheViewer(t *testing.T) {
	const home, mib = sample.Home, sample.MiB
	event := func(action snapshot.Action, addr uint64, size int64) snapshot.Event {
		return snapshot.Event{Action: action, Addr: addr, Size: size * mib}
	}
	ours := &snapshot.Snapshot{
		Pools:    []snapshot.Pool{{}},
		Segments: []snapshot.Segment{sample.Tiled(snapshot.Segment{Addr: home}, sample.Block(snapshot.Live, 10*mib, 0), sample.Block(snapshot.Idle, 38*mib, 0))},
		History: []snapshot.Event{
			event(snapshot.Reserve, 0, 16), event(snapshot.Alloc, home, 10),
			event(snapshot.Reserve, 0, 64), event(snapshot.Alloc, home+10*mib, 60), event(snapshot.Free, home+10*mib, 60),
			event(snapshot.Release, 0, 64), event(snapshot.Reserve, 0, 32), event(snapshot.Alloc, home+10*mib, 30), event(snapshot.Free, home+10*mib, 30),
		},
	}
	var reserved int64
	var atEachAlloc []int64
	for _, e := range read(t, write(t, ours))[0].History {
		_, added := e.Change()
		if reserved += added; e.Action == snapshot.Alloc {
			atEachAlloc = append(atEachAlloc, reserved/mib)
		}
	}
	if want := []int64{16, 80, 48}; !slices.Equal(atEachAlloc, want) {
		t.Errorf("the segment events add up to %v MiB at the allocations, want %v", atEachAlloc, want)
	}
}

// The first segment has no pages yet when 4 bytes are reserved. Searching it 4 bytes at a time would take hours.
func TestATinyGrowthSkipsPagesThatCannotGo(t *testing.T) {
	const home, huge, mib = sample.Home, 1 << 40, sample.MiB
	_, steps := View(&snapshot.Snapshot{
		Pools: []snapshot.Pool{{}},
		Segments: []snapshot.Segment{
			sample.Tiled(snapshot.Segment{Addr: home}, sample.Block(snapshot.Idle, huge, 0)),
			sample.Tiled(snapshot.Segment{Addr: home + 2*huge}, sample.Block(snapshot.Idle, 2*mib, 0)),
		},
		History: []snapshot.Event{{Action: snapshot.Reserve, Size: 4}, {Action: snapshot.Reserve, Addr: home, Size: huge}},
	})
	if len(steps) != 2 || steps[0].Addr != home+2*huge+2*mib-4 || steps[0].Size != 4 || steps[1].Size != huge {
		t.Errorf("the steps are %+v, want the last 4 bytes of the second segment, and then the first segment", steps)
	}
}

func TestFailureSurvivesInAPickle(t *testing.T) {
	ours := sample.Snapshot()
	ours.Failure = ours.LatestFailure()
	ours.Failure.Site, ours.Failure.DeviceFree, ours.History = ours.Sites[sample.Logits], 7, nil
	got := read(t, write(t, ours))[0].Failure
	if got == nil || got.Size != 2048*sample.MiB || got.DeviceFree != 7 || !reflect.DeepEqual(got.Site, ours.Failure.Site) {
		t.Errorf("got %+v", got)
	}
}
