package snapjson

import (
	"bytes"
	"errors"
	"os"
	"reflect"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/internal/limit"
	"github.com/gpumem/gpumem/snapshot/internal/sample"
)

func encode(tb testing.TB, snaps ...*snapshot.Snapshot) string {
	tb.Helper()
	var file strings.Builder
	if err := Write(&file, snaps...); err != nil {
		tb.Fatal(err)
	}
	return file.String()
}

// The file stands for those that users have saved: never write it again.
func TestVersion1StillOpens(t *testing.T) {
	data, err := os.ReadFile("../testdata/version-1.json")
	if err != nil {
		t.Fatal(err)
	}
	got, err := Read(bytes.NewReader(data))
	if err != nil || !reflect.DeepEqual(got, []*snapshot.Snapshot{sample.Snapshot()}) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestRoundTripKeepsEverything(t *testing.T) {
	want := []*snapshot.Snapshot{
		sample.Snapshot(),
		{Device: snapshot.Device{Index: 1}, Pools: []snapshot.Pool{{ID: 7, Asleep: true, Torch: &snapshot.Pair{3, 7}}}},
		{Device: snapshot.Device{Index: 2, Processes: []snapshot.Process{}}, History: []snapshot.Event{{Addr: 1<<57 + 1}}},
	}
	first := want[0]
	first.Source, first.StackRate, first.Failure, first.Sites[1].Sampled = "a replay", 128, first.LatestFailure(), true
	first.Failure.Site = snapshot.Site{Frames: []snapshot.Frame{{Function: "only here"}}}
	first.Steps, first.Failure.RunPeak = []int{3, 9}, 7
	first.Peak = snapshot.Peak{Request: first.Failure.Request, Reserved: 9, Live: 8}
	first.Segments[1].PageBounds = []uint64{sample.Home, sample.Home + 2*sample.MiB, sample.Home + 64*sample.MiB}
	file := encode(t, want...)
	if got, err := Read(strings.NewReader(file)); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
	for _, text := range []string{`"addr":"0x200000000000001"`, `"state":"pending"`, `"stream":"none"`, `"action":"begin_capture"`} {
		if !strings.Contains(file, text) {
			t.Errorf("the file lacks %s", text)
		}
	}
}

func TestLongListUnderAnUnknownKeyIsIgnored(t *testing.T) {
	file := strings.Replace(encode(t, sample.Snapshot()), `"pools":`, `"notes":[`+strings.Repeat("0,", 1<<20)+`0],"pools":`, 1)
	if _, err := Read(strings.NewReader(file)); err != nil {
		t.Error(err)
	}
}

func TestBadFilesAreNamed(t *testing.T) {
	good := encode(t, sample.Snapshot())
	edit := func(from, to string) string { return strings.Replace(good, from, to, 1) }
	for want, file := range map[string]string{
		"is empty":                     " \n",
		"truncated":                    good[:len(good)/2],
		`JSON without "format"`:        `{"segments": []}`,
		"bad at byte 2":                "{'format': 1}",
		"exceeded max depth":           `{"a":` + strings.Repeat("[", 20000),
		"it is version 2":              `{"format": "gpumem-snapshot", "snapshots": 5, "version": 2}`,
		`"version" is not written as`:  edit(`"version":1`, `"version":"1"`),
		"list of snapshots is empty":   `{"format": "gpumem-snapshot", "version": 1}`,
		"two snapshots of device 0":    `{"format": "gpumem-snapshot", "version": 1, "snapshots": [{}, {}]}`,
		"after top-level value":        good + good,
		`unknown state "asleep"`:       edit(`"state":"idle"`, `"state":"asleep"`),
		`"home" is not an address`:     edit(`"0x7f0000000000"`, `"home"`),
		"frame 99 is not listed":       edit(`"frames":[0,`, `"frames":[99,`),
		"blocks do not tile it":        edit(`"size":20971520`, `"size":20971521`),
		"16,384 frames in one stack":   edit(`"frames":[0,`, `"frames":[`+strings.Repeat("0,", 1<<14)),
		"more than 67,108,864 JSON va": "{" + strings.Repeat(",", int(limit.JSONValues.Most)+1),
	} {
		_, err := Read(strings.NewReader(file))
		if err == nil || !strings.Contains(err.Error(), want) || errors.Is(err, ErrNewerVersion) != (want == "it is version 2") {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func FuzzRead(f *testing.F) {
	f.Add(encode(f, sample.Snapshot()))
	f.Add(encode(f, sample.Snapshot().Only(sample.Closed)))
	f.Add(encode(f, &snapshot.Snapshot{}))
	f.Fuzz(func(t *testing.T, file string) {
		snaps, err := Read(strings.NewReader(file))
		if err != nil {
			return
		}
		snaps[0].All().Obstacles()
		once := encode(t, snaps...)
		again, err := Read(strings.NewReader(once))
		if err != nil || encode(t, again...) != once {
			t.Errorf("what was read does not survive a round trip: %v", err)
		}
	})
}
