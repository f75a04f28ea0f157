package report

import (
	"flag"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/snapfile"
	"github.com/gpumem/gpumem/snapshot/snapjson"
)

var update = flag.Bool("update", false, "write testdata/tables.txt again")

func sample(tb testing.TB) *snapshot.Snapshot {
	tb.Helper()
	snaps, err := snapfile.Open("../snapshot/testdata/version-1.json")
	if err != nil {
		tb.Fatal(err)
	}
	return snaps[0]
}

func render(tb testing.TB, format snapfile.Format, snaps ...*snapshot.Snapshot) string {
	tb.Helper()
	var out strings.Builder
	if err := format(&out, snaps...); err != nil {
		tb.Fatal(err)
	}
	return out.String()
}

// wantText checks that text has each phrase, however its words are spaced.
func wantText(tb testing.TB, text string, phrases ...string) {
	tb.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(strings.Join(strings.Fields(text), " "), phrase) {
			tb.Errorf("%q is not in:\n%.5000s", phrase, text)
		}
	}
}

func TestText(t *testing.T) {
	const golden = "testdata/tables.txt"
	got := render(t, Options{}.Text, sample(t), &snapshot.Snapshot{Device: snapshot.Device{Index: 1}})
	if *update {
		if err := os.WriteFile(golden, []byte(got), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if want, err := os.ReadFile(golden); got != strings.ReplaceAll(string(want), "\r", "") {
		t.Errorf("the tables differ from %s (%v):\n%s", golden, err, got)
	}
}

func TestControlCharactersAreSpelledOut(t *testing.T) {
	const name, spelled = "a\x1b[2J\n\u202eb", `a\x1b[2J\n\u202eb`
	snap := sample(t)
	site := snapshot.Site{Label: name, Frames: []snapshot.Frame{{Function: name, File: name}}}
	snap.Failure = snap.LatestFailure()
	snap.Source, snap.Device.Name, snap.Pools[1].Name, snap.Graphs[0].Name, snap.Device.Processes[0].Name = name, name, name, name, name
	snap.Sites[1], snap.Failure.Site, snap.Graphs[1].Origin = site, site, site.Frames[0]
	options := Options{File: name, Old: []*snapshot.Snapshot{snap.Only(1)}, OldFile: name}
	for what, text := range map[string]string{
		"text": render(t, options.Text, snap), "page": render(t, options.HTML, snap),
		"error": Options{Pool: &snapshot.Pair{9, 9}}.Text(io.Discard, snap).Error(),
	} {
		// The page's JSON would have a raw escape as \u001b.
		if strings.ContainsAny(text, "\x1b\u202e") || strings.Contains(text, `\u001b`) || strings.Contains(text, "2J\n") || !strings.Contains(text, spelled) {
			t.Errorf("the %s is:\n%.3000s", what, text)
		}
	}
}

func TestRowsThatAreLeftOutAreAddedUp(t *testing.T) {
	snap := long(1000) // with 50 live blocks
	snap.Sites = []snapshot.Site{{}}
	for i := range snap.Segments[0].Blocks {
		b := &snap.Segments[0].Blocks[i]
		b.Site, b.Requested = snapshot.SiteID(len(snap.Sites)), 1024
		snap.Sites = append(snap.Sites, snapshot.Site{Frames: []snapshot.Frame{{Function: "f", File: "a.go", Line: i}}})
	}
	wantText(t, render(t, Options{}.Text, snap), "Not shown: 40 of 50 sites, with 40KiB in all.")
}

func TestPeakIsOfOneMoment(t *testing.T) {
	snap := sample(t)
	snap.History = append(snap.History[:len(snap.History)-1], snapshot.Event{Action: snapshot.Reserve, Size: 200 << 20}, snapshot.Event{Action: snapshot.Release, Size: 200 << 20})
	wantText(t, render(t, Options{}.Verdict, snap), "Live memory peaked at 210MiB, with 326MiB reserved.", "at event 12 of 23",
		"128MiB, model.(*Layer).Forward (layer.go:140)", "163MiB (78% of live) in 3 buffers", "peaked at another moment: 398MiB at event 22")
}

func TestSharedScratchIsOneObstacle(t *testing.T) {
	snap := &snapshot.Snapshot{Pools: []snapshot.Pool{{}, {ID: 1, Kind: snapshot.GraphPool, Handles: 1}}}
	for id := range snapshot.GraphID(3) { // each needs 2 MiB more than the last
		addr, size := uint64(id+1)<<30, int64(id+1)<<21
		snap.Graphs = append(snap.Graphs, snapshot.Graph{ID: id + 1, Pool: 1, Name: fmt.Sprint("batch ", id+1), Shared: size})
		snap.Segments = append(snap.Segments, snapshot.Segment{
			Addr: addr, Size: size, Reserved: 2 << 20, Pool: 1, Kind: snapshot.Window, Graph: id + 1,
			Blocks: []snapshot.Block{{Addr: addr, Size: size, State: snapshot.Scratch}},
		})
	}
	wantText(t, render(t, Options{}.Text, snap), "SITE 6MiB 1 scratch of the pool's graphs batch 3 Kept is")
}

func TestAnyHistoryGetsAReport(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	sizes := []int64{0, 1, 1 << 20, 1 << 62, math.MaxInt64}
	for range 100 {
		snap := sample(t)
		snap.StackRate, snap.History = random.IntN(3), make([]snapshot.Event, random.IntN(30))
		for i := range snap.History {
			snap.History[i] = snapshot.Event{
				Action: snapshot.Action(random.IntN(int(snapshot.Wake) + 1)), Time: random.Int64(), Addr: snap.Segments[random.IntN(4)].Addr,
				Size: sizes[random.IntN(len(sizes))], Pool: pools.ID(random.IntN(6)), Site: snapshot.SiteID(random.IntN(5)),
			}
		}
		wantText(t, render(t, Options{}.Text, snap), "reserved from the driver")
		wantText(t, render(t, Options{Pool: &snapshot.Pair{0, 1}}.HTML, snap), "</html>")
	}
}

func TestSize(t *testing.T) {
	for bytes, want := range map[int64]string{
		0: "0B", 100: "100B", 1536: "1.5KiB", 10 << 20: "10MiB", 512 << 20: "512MiB", 1000 << 20: "1000MiB", 1280 << 20: "1.25GiB", -2048: "-2KiB",
	} {
		if got := Size(bytes); got != want {
			t.Errorf("Size(%d) = %s, want %s", bytes, got, want)
		}
	}
}

// long returns a snapshot with so many events, and a tenth as many blocks.
func long(events int) *snapshot.Snapshot {
	seg := snapshot.Segment{Addr: 1 << 30, Size: int64(events/10) * 1024}
	seg.Reserved = seg.Size
	for i := range events / 10 {
		seg.Blocks = append(seg.Blocks, snapshot.Block{Addr: seg.Addr + uint64(i)*1024, Size: 1024, State: snapshot.State(i % 2)})
	}
	snap := &snapshot.Snapshot{Pools: []snapshot.Pool{{}}, Segments: []snapshot.Segment{seg}, History: make([]snapshot.Event, events)}
	for i := range snap.History {
		snap.History[i] = snapshot.Event{Time: int64(i), Size: 1024, Action: [...]snapshot.Action{snapshot.Alloc, snapshot.Free}[i%2]}
	}
	return snap
}

func TestMapDrawsEachStateToScale(t *testing.T) {
	for _, snap := range []*snapshot.Snapshot{sample(t), long(100_000)} {
		devices, _ := Options{}.devices([]*snapshot.Snapshot{snap})
		maps, _ := devices[0].segmentMaps(newStackTable())
		drawn := map[string]float64{}
		for _, m := range maps {
			for _, row := range m.Rows {
				for _, c := range row {
					percent, _ := strconv.ParseFloat(c.Width, 64)
					drawn[c.State] += percent / 100 * float64(m.rowBytes)
				}
			}
		}
		for _, state := range shownStates {
			if want := float64(snap.All().Bytes(state)); math.Abs(drawn[stateWords[state].Name]-want) > want/100 {
				t.Errorf("%.0f bytes are drawn %v, want %.0f", drawn[stateWords[state].Name], state, want)
			}
		}
	}
}

// FuzzReport takes any snapshot that the reader accepts, however odd its history.
func FuzzReport(f *testing.F) {
	odd := sample(f)
	odd.StackRate, odd.Failure, odd.Peak.Reserved, odd.Pools[1].Asleep = 2, odd.LatestFailure(), 1, true
	f.Add(render(f, snapjson.Write, odd.Only(0)))
	f.Add(render(f, snapjson.Write, odd))
	f.Fuzz(func(t *testing.T, file string) {
		snaps, err := snapjson.Read(strings.NewReader(file))
		if err != nil {
			return
		}
		for _, options := range []Options{{}, {Pool: &snapshot.Pair{0, 1}, Old: []*snapshot.Snapshot{odd}}} {
			if text := render(t, options.Text, snaps...); strings.Contains(text, "%!") && !strings.Contains(file, "%") {
				t.Errorf("a format is broken in:\n%s", text)
			}
			render(t, options.HTML, snaps...)
			render(t, options.JSON, snaps...)
		}
	})
}

func BenchmarkHTML(b *testing.B) {
	for _, events := range []int{100_000, 1_000_000, 10_000_000} {
		b.Run(fmt.Sprint(events), func(b *testing.B) {
			snap, size := long(events), 0
			for b.Loop() {
				size = len(render(b, Options{}.HTML, snap))
			}
			b.ReportMetric(float64(size), "page-bytes")
		})
	}
}
