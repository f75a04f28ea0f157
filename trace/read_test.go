package trace

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

// everyLine has each form of line, as Write writes it.
const everyLine = `version 2
a 0 1000 0
a 1 3000000 7
wait 7 0
u 0 7
done 0 7
wait 0 7
capture 5 7
a 2 40000000 7
a 3 5 7
a 4 0 0
f 2
f 1
end
launch 0 0
step
sync 7
f 3
destroy 0
close 5
sync
empty 2097152
empty
`

func mustRead(tb testing.TB, text string) *Trace {
	tb.Helper()
	t, err := Read(strings.NewReader(text))
	if err != nil {
		tb.Fatal(err)
	}
	return t
}

func textOf(tb testing.TB, t *Trace) string {
	tb.Helper()
	var text strings.Builder
	if err := t.Write(&text); err != nil {
		tb.Fatal(err)
	}
	return text.String()
}

func gzipped(text string) string {
	var data bytes.Buffer
	w := gzip.NewWriter(&data)
	_, _ = io.WriteString(w, text) // a Buffer takes everything
	_ = w.Close()
	return data.String()
}

func TestReadCounts(t *testing.T) {
	tr := mustRead(t, everyLine)
	got := []int64{int64(tr.Calls()), int64(tr.Captures()), tr.PeakLive(), tr.GraphPeakLive()}
	if want := []int64{8, 1, 43001005, 40000005}; !reflect.DeepEqual(got, want) {
		t.Errorf("calls, captures, live and graph live are %v, want %v", got, want)
	}
}

func TestReadHoweverSaved(t *testing.T) {
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(everyLine)
	if err != nil {
		t.Fatal(err)
	}
	for name, text := range map[string]string{
		"as written":      everyLine,
		"gzip":            gzipped(everyLine),
		"CRLF":            strings.ReplaceAll(everyLine, "\n", "\r\n"),
		"BOM in gzip":     gzipped("\ufeff" + everyLine),
		"UTF-16":          utf16,
		"upper case":      strings.ToUpper(everyLine),
		"tabs":            strings.ReplaceAll(everyLine, " ", " \t"),
		"commas":          strings.ReplaceAll(everyLine, " ", ", "),
		"spreadsheet":     ";;;\n" + strings.NewReplacer(" ", ";", "\n", ";;\r\n", "sync", `"sync"`).Replace(everyLine),
		"empty rows":      "\n" + strings.ReplaceAll(everyLine, "\n", "\n \n"),
		"comments":        "# a title\n" + strings.ReplaceAll(everyLine, "\n", " # why\n"),
		"no version":      strings.TrimPrefix(everyLine, "version 2\n"),
		"no last newline": strings.TrimSpace(everyLine),
		"sparse ids":      strings.NewReplacer("a 3 ", "a 18446744073709551615 ", "f 3\n", "f 18446744073709551615\n").Replace(everyLine),
	} {
		t.Run(name, func(t *testing.T) {
			if got := textOf(t, mustRead(t, text)); got != everyLine {
				t.Errorf("read as:\n%s", got)
			}
		})
	}
}

// Earlier releases refuse a version that they do not know, so only a trace that needs it says 2.
func TestWriteGivesTheOldestVersion(t *testing.T) {
	for text, want := range map[string]string{
		"version 1\na 0 1 0":           "a 0 1 0\n",
		"version 2\na 0 1 0":           "a 0 1 0\n",
		"wait 8 9":                     "version 2\nwait 8 9\n",
		"version 1\na 5 1 0\ndone 5 3": "version 2\na 0 1 0\ndone 0 3\n",
	} {
		if got := textOf(t, mustRead(t, text)); got != want {
			t.Errorf("%q is written as %q, want %q", text, got, want)
		}
	}
}

func TestReadReusedID(t *testing.T) {
	if got, want := textOf(t, mustRead(t, "a 9 1 0\nf 9\na 9 2 0\nf 9")), "a 0 1 0\nf 0\na 1 2 0\nf 1\n"; got != want {
		t.Errorf("read as %q, want %q", got, want)
	}
}

func numbered(format string, n int) string {
	var text strings.Builder
	for i := range n {
		fmt.Fprintf(&text, format, i)
	}
	return text.String()
}

func TestReadNamesTheBadLine(t *testing.T) {
	for _, c := range []struct {
		text  string
		line  int
		cause string
	}{
		{"step\n\nalloc 1 2 3", 3, `unknown operation "alloc"`},
		{"\nMy trace\nstep", 2, "a title or header, which needs a #"},
		{"PK\x03\x04", 1, "this is not a trace"},
		{"a 1 1,024", 1, `want "a ID BYTES STREAM"`},
		{"a,1,,0", 1, `BYTES is ""`},
		{"a;1;1,024;0", 1, `BYTES is "1,024"`},
		{"# title\rstep\r", 1, "end lines with LF or CRLF"},
		{"a 1 2", 1, `want "a ID BYTES STREAM"`},
		{"sync 1 2", 1, `want "sync" or "sync STREAM"`},
		{"a 1 -5 0", 1, `BYTES is "-5"`},
		{"a 1 1,024 0", 1, `BYTES is "1,024"`},
		{"a 1 9223372036854775808 0", 1, "bytes in one size"},
		{"a 1 4611686018427387904 0\na 2 1 0", 2, "bytes live at once"},
		{"a 1 1 0\na 1 1 0", 2, "already allocated, since line 1"},
		{"a 1 1 0\nf 1\nf 1", 3, "buffer 1 is not live"},
		{"u 4 0", 1, "buffer 4 is not live"},
		{"end", 1, "no capture"},
		{"step\ncapture 0 0\nstep", 2, "no end"},
		{"capture 0 0\ncapture 1 1", 2, "line 1 has not ended"},
		{"capture 0 0\nsync\nend", 2, "would break the capture"},
		{"capture 0 3\nsync 3\nend", 2, "would break the capture"},
		{"capture 0 0\nend\ncapture 0 0\nlaunch 0 0\nend", 4, "would break the capture"},
		{"capture 0 0\nlaunch 0 1\nend", 2, "has not been captured"},
		{"capture 0 0\nend\ndestroy 0\nlaunch 0 0", 4, "destroyed on line 3"},
		{"close 2\ncapture 2 0", 2, "pool 2 was closed on line 1"},
		{"version 3\nnew", 1, `version "3", and this release reads versions 1 to 2`},
		{"version 0", 1, `version "0"`},
		{"wait 1", 1, `want "wait STREAM OTHER"`},
		{"wait 1 x", 1, `OTHER is "x"`},
		{"a 1 1 0\nf 1\ndone 1 0", 3, "buffer 1 is not live"},
		{"capture 0 3\nwait 1 3\nend", 2, "wait would break the capture"},
		{numbered("wait 0 %d\n", maxStreams+1), maxStreams + 1, "4,096 streams"},
		{"step\n" + strings.Repeat("x", maxLineBytes+1), 2, "bytes in one line"},
		{numbered("sync %d\n", maxStreams+1), maxStreams + 1, "4,096 streams"},
		{numbered("close %d\n", maxPools+1), maxPools + 1, "65,536 pools"},
		{strings.Repeat("capture 0 0\nend\n", maxGraphs+1), 2*maxGraphs + 1, "65,536 captures"},
	} {
		_, err := Read(strings.NewReader(c.text))
		if bad, ok := errors.AsType[*LineError](err); !ok || bad.Line != c.line || !strings.Contains(err.Error(), c.cause) {
			t.Errorf("%.40q gives %v, want line %d and %q", c.text, err, c.line, c.cause)
		}
	}
}

func TestReadRefusesWholeFiles(t *testing.T) {
	zipped := gzipped(everyLine)
	cases := map[string]error{
		"": ErrEmpty, "# nothing\n\n": ErrEmpty, gzipped(""): ErrEmpty,
		"\x80\x04}.": ErrSnapshot, "\n {\"format\":" + strings.Repeat(" ", 2*maxLineBytes): ErrSnapshot,
	}
	for length := 2; length < len(zipped); length++ {
		cases[zipped[:length]] = ErrTruncated
	}
	for text, want := range cases {
		if _, err := Read(strings.NewReader(text)); !errors.Is(err, want) {
			t.Errorf("%.40q gives %v, want %v", text, err, want)
		}
	}
}

// endless repeats its text for ever.
type endless string

func (e endless) Read(p []byte) (int, error) { return copy(p, e), nil }

func TestReadStopsAtItsLimit(t *testing.T) {
	if _, err := Read(endless("#" + strings.Repeat("-", 4000) + "\n")); !errors.Is(err, ErrTooLarge) {
		t.Errorf("an endless file gives %v", err)
	}
}

func TestOpenMeasuresALongFileFirst(t *testing.T) {
	start := strings.Repeat("#"+strings.Repeat("-", 999)+"\n", 5000) + "f 1\n"
	for rest, tooLong := range map[int]bool{0: false, maxLines: true} {
		path := filepath.Join(t.TempDir(), "long.trace")
		if err := os.WriteFile(path, []byte(start+strings.Repeat("\n", rest)), 0o600); err != nil {
			t.Fatal(err)
		}
		_, err := Open(path)
		if _, badLine := errors.AsType[*LineError](err); errors.Is(err, ErrTooLarge) != tooLong || badLine == tooLong {
			t.Errorf("with %d lines after the bad one: got %v", rest, err)
		}
	}
}

func TestSave(t *testing.T) {
	for name, start := range map[string]string{"plain.trace": "version 2\na 0", "zipped.trace.gz": "\x1f\x8b"} {
		path := filepath.Join(t.TempDir(), name)
		if err := mustRead(t, everyLine).Save(path); err != nil {
			t.Fatal(err)
		}
		if data, err := os.ReadFile(path); !bytes.HasPrefix(data, []byte(start)) {
			t.Errorf("%s starts with %.4q (%v)", name, data, err)
		}
		if saved, err := Open(path); err != nil || textOf(t, saved) != everyLine {
			t.Errorf("%s does not read back: %v", name, err)
		}
	}
}

func FuzzRead(f *testing.F) {
	for _, seed := range []string{everyLine, gzipped(everyLine), "\ufeffversion 1\r\nA 7 1 0 # x\r\nf 7", "capture 0 0\nend\nend"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		first, err := Read(strings.NewReader(text))
		if err != nil {
			return
		}
		second := mustRead(t, textOf(t, first))
		first.lines, second.lines = nil, nil
		if !reflect.DeepEqual(first, second) {
			t.Errorf("written and read again, %+v became %+v", first, second)
		}
	})
}
