package snapfile

import (
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/heapprof"
	"github.com/gpumem/gpumem/snapshot/internal/limit"
	"github.com/gpumem/gpumem/snapshot/internal/sample"
	"github.com/gpumem/gpumem/snapshot/snapjson"
	"github.com/gpumem/gpumem/snapshot/torch"
)

func written(tb testing.TB, format Format) string {
	tb.Helper()
	var file strings.Builder
	if err := format(&file, sample.Snapshot()); err != nil {
		tb.Fatal(err)
	}
	return file.String()
}

func gzipped(file string) string {
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	_, _ = io.WriteString(w, file) // a bytes.Buffer does not fail
	_ = w.Close()
	return out.String()
}

func TestKindsAreToldApart(t *testing.T) {
	json, pickled := written(t, snapjson.Write), written(t, torch.Write)
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(json)
	for name, file := range map[string]string{
		"JSON": json, "pickle": pickled, "gzipped JSON": gzipped(json), "gzipped pickle": gzipped(pickled),
		"BOM and blank lines": "\uFEFF\r\n\r\n" + json + "\r\n", "UTF-16": utf16,
	} {
		snaps, err := Read(strings.NewReader(file))
		if err != nil || snaps[0].All().Reserved() != 198*sample.MiB {
			t.Errorf("%s: got %v, %v", name, snaps, err)
		}
		for _, n := range []int{8, len(file) / 4 * 2, len(file) - 6} {
			if _, err := Read(strings.NewReader(file[:n])); !errors.Is(err, ErrTruncated) {
				t.Errorf("%s, first %d bytes: got %v, want ErrTruncated", name, n, err)
			}
		}
	}
}

func TestBadFilesAreNamed(t *testing.T) {
	corrupt := []byte(gzipped(written(t, torch.Write)))
	corrupt[len(corrupt)-6]++
	for file, want := range map[string]error{
		"":                                       ErrEmpty,
		gzipped(""):                              ErrEmpty,
		"\uFEFF":                                 ErrEmpty,
		"PK\x03\x04":                             ErrWrongKind,
		"<!DOCTYPE html>":                        ErrWrongKind,
		written(t, heapprof.Write):               ErrWrongKind,
		gzipped(gzipped("{}")):                   ErrWrongKind,
		"\x80\x02ccollections\nOrderedDict\n)R.": ErrCode,
		string(corrupt):                          gzip.ErrChecksum,
	} {
		if _, err := Read(strings.NewReader(file)); !errors.Is(err, want) {
			t.Errorf("%.20q: got %v, want %v", file, err, want)
		}
	}
}

func TestLimitsHoldAfterDecompression(t *testing.T) {
	json, pickled := gzipped(written(t, snapjson.Write)), gzipped(written(t, torch.Write))
	for _, c := range []struct {
		limit *limit.Limit
		most  int
		file  string
	}{
		{&limit.FileBytes, len(json), json}, {&limit.FileBytes, len(pickled), pickled},
		{&limit.Frames, 5, json}, {&limit.Frames, 5, pickled},
		{&limit.Decoded, 1000, json}, {&limit.Decoded, 1000, pickled}, {&limit.PickleDecoded, 1000, pickled},
		{&limit.JSONBytes, 1000, json}, {&limit.PickleItems, 20, pickled}, {&limit.PickleValues, 100, pickled},
	} {
		usual := c.limit.Most
		c.limit.Most = int64(c.most)
		_, err := Read(strings.NewReader(c.file))
		c.limit.Most = usual
		if !errors.Is(err, ErrTooLarge) || !strings.Contains(err.Error(), c.limit.Of) {
			t.Errorf("with at most %d %s: got %v", c.most, c.limit.Of, err)
		}
	}
}

// Each pickle is endless or far past the limit, in a way of its own.
func TestAPickleTakesNoMoreMemoryThanItsLimit(t *testing.T) {
	defer func(usual limit.Limit) { limit.PickleDecoded = usual }(limit.PickleDecoded)
	limit.PickleDecoded.Most = 12 << 20
	withEvents := func(count int, event func(i int, snap *snapshot.Snapshot) snapshot.Event) io.Reader {
		snap, file := &snapshot.Snapshot{Sites: []snapshot.Site{{}}}, new(bytes.Buffer)
		for i := range count {
			snap.History = append(snap.History, event(i, snap))
		}
		if err := torch.Write(file, snap); err != nil {
			t.Fatal(err)
		}
		return file
	}
	withStacks := func(count int, frame func(site, depth int) int) io.Reader {
		return withEvents(count, func(i int, snap *snapshot.Snapshot) snapshot.Event {
			site := snapshot.Site{Frames: make([]snapshot.Frame, 100)}
			for depth := range site.Frames {
				site.Frames[depth].Line = frame(i, depth)
			}
			snap.Sites = append(snap.Sites, site)
			return snapshot.Event{Action: snapshot.OutOfMemory, Site: snapshot.SiteID(i + 1)}
		})
	}
	repeating := func(item string) io.Reader {
		return io.MultiReader(strings.NewReader("\x80\x04]"), &endless{text: item})
	}
	for name, file := range map[string]io.Reader{
		"strings":    repeating("X\x00\x00\x09\x00" + strings.Repeat("x", 9<<16) + "a"),
		"numbers":    repeating("J\x01\x02\x03\x04a"),
		"the memo":   repeating("J\x01\x02\x03\x04\x94a"),
		"stacks":     withStacks(4000, func(site, depth int) int { return site >> (depth % 12) & 1 }),
		"new frames": withStacks(300, func(site, depth int) int { return 100*site + depth }),
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := Read(file)
		runtime.ReadMemStats(&after)
		if took := int64(after.TotalAlloc - before.TotalAlloc); !errors.Is(err, ErrTooLarge) || took > 2*limit.PickleDecoded.Most {
			t.Errorf("%s: got %v, after allocating %d bytes", name, err, took)
		}
	}
}

// Each file is damaged at its start, so only a check before parsing calls it too large.
func TestOpenChecksTheSizeFirst(t *testing.T) {
	defer func(file, json limit.Limit) { limit.FileBytes, limit.JSONBytes = file, json }(limit.FileBytes, limit.JSONBytes)
	limit.FileBytes.Most, limit.JSONBytes.Most = 16<<20, 8<<20
	open := func(file string) error {
		path := filepath.Join(t.TempDir(), "snapshot")
		if err := os.WriteFile(path, []byte(file), 0o600); err != nil {
			t.Fatal(err)
		}
		_, err := Open(path)
		return err
	}
	half := strings.Repeat("\xff", 9<<20)
	start, rest := gzipped("\x80\x04"+half), gzipped(half)
	stated := gzipped("\x80\x04" + half + half)
	damaged := stated[:len(stated)/2] + strings.Repeat("\xff", 100) + stated[len(stated)/2:]
	for name, file := range map[string]string{"plain": "\x80\x04" + half + half, "by the stated size": damaged, "two members": start + rest} {
		if err := open(file); !errors.Is(err, ErrTooLarge) {
			t.Errorf("%s: got %v", name, err)
		}
	}
	if err := open(start); err == nil || errors.Is(err, ErrTooLarge) {
		t.Errorf("within the limit: got %v", err)
	}
	zipped := gzipped(written(t, torch.Write))
	for n := len(gzipMagic); n < len(zipped); n += 50 {
		if err := open(zipped[:n]); !errors.Is(err, ErrTruncated) {
			t.Errorf("the first %d bytes: got %v", n, err)
		}
	}
}

func TestSaveIsWholeOrNothing(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "snapshot")
	if err := Save(path, snapjson.Write, sample.Snapshot()); err != nil {
		t.Fatal(err)
	}
	halfway := func(w io.Writer, _ ...*snapshot.Snapshot) error {
		_, _ = io.WriteString(w, "{")
		return io.ErrShortWrite
	}
	for _, target := range []string{path, path + "-new"} {
		if err := Save(target, halfway); !errors.Is(err, io.ErrShortWrite) {
			t.Errorf("got %v", err)
		}
	}
	files, _ := os.ReadDir(dir)
	if _, err := Open(path); err != nil || len(files) != 1 {
		t.Errorf("the folder has %v, and the first file gives %v", files, err)
	}
}

func FuzzRead(f *testing.F) {
	for _, format := range []Format{snapjson.Write, torch.Write} {
		f.Add(written(f, format))
		f.Add(gzipped(written(f, format)))
	}
	f.Fuzz(func(t *testing.T, file string) {
		snaps, err := Read(strings.NewReader(file))
		if err != nil {
			return
		}
		for _, format := range []Format{snapjson.Write, torch.Write, heapprof.Write} {
			if err := format(io.Discard, snaps...); err != nil {
				t.Errorf("what was read cannot be written: %v", err)
			}
		}
	})
}

// endless repeats its text, and counts what is read of it.
type endless struct {
	text string
	read int
}

func (e *endless) Read(p []byte) (int, error) {
	for i := range p {
		p[i] = e.text[(e.read+i)%len(e.text)]
	}
	e.read += len(p)
	return len(p), nil
}

func TestFilesOfEmptyRecordsAreRefusedEarly(t *testing.T) {
	const header = `{"format":"gpumem-snapshot","version":1,"snapshots":[`
	for start, item := range map[string]string{
		header: "{},", header + `{"history":[`: "{},", header + `{"SEGMENTS":[`: "{},", header + `{"p\u006fols":[`: "null,",
		header + `{"segments":[{"blocks":[`: "{},", header + `{"sites":[`: "{},", header + `{"frames":[`: "{},",
		"\x80\x04]": "}a", "\x80\x02]": "(" + strings.Repeat("]", 1000) + "e",
	} {
		rest := &endless{text: item}
		if _, err := Read(io.MultiReader(strings.NewReader(start), rest)); !errors.Is(err, ErrTooLarge) || rest.read > 32<<20 {
			t.Errorf("%q: got %v after %d bytes", start, err, rest.read)
		}
	}
}
