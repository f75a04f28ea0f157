package trace_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/trace"
)

const lentTrace = `version 2
capture 1 0
a 0 67108864 0
f 0
end
lend 1 0
a 1 33554432 0
u 1 1
f 1
sync
a 2 67108864 0
end
launch 0 0
f 2
lend 1 1
a 3 67108864 1
f 3
end
`

func textOf(t *testing.T, recorded *trace.Trace) string {
	t.Helper()
	var text strings.Builder
	if err := recorded.Write(&text); err != nil {
		t.Fatal(err)
	}
	return text.String()
}

func TestLentWorkReplaysOnTheGraphsScratch(t *testing.T) {
	read, err := trace.Read(strings.NewReader(lentTrace))
	if err != nil {
		t.Fatal(err)
	}
	testalloc.Equal(t, "the text", textOf(t, read), lentTrace)
	testalloc.Equal(t, "captures", read.Captures(), 1)
	result, err := read.Replay(t.Context(), trace.Options{Config: alloc.Config{Driver: sim.New(sim.Config{Lazy: true})}, Passes: 1, Verify: true})
	if err != nil {
		t.Fatal(err)
	}
	testalloc.Equal(t, "the peak", result.Passes[0].PeakReserved, 64*testalloc.MiB)
}

func TestLentWorkThatCannotBeRead(t *testing.T) {
	for text, want := range map[string]string{
		"lend 1 0\n":                                    "line 1: this lent work has no end",
		"lend 1 0\ncapture 1 1\n":                       "line 2: the lent work that began on line 1 has not ended",
		"announce 1 0\nend\nlend 1 0\n":                 "line 3: pool 1 has had announce",
		"capture 1 0\nend\nlend 1 0\nlaunch 0 1\nend\n": "line 4: graph 0 cannot be launched",
		"lend 1 0\nend\nlaunch 0 0\n":                   "line 3: graph 0 has not been captured",
	} {
		if _, err := trace.Read(strings.NewReader(text)); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%q: got error %v, want %q", text, err, want)
		}
	}
}

func TestLentWorkIsRecorded(t *testing.T) {
	for _, midway := range []bool{false, true} {
		f := testalloc.OpenParts(t, sim.Config{}, alloc.Config{History: 100})
		s, side := f.Lease(), f.Lease()
		pool, err := capture.NewPool(f.Allocator, "graphs")
		f.Must(err)
		var output, lasting alloc.Buffer
		f.Must(pool.Lend(s, func(l *capture.Lent) (err error) {
			if midway {
				f.Must(f.SetHistory(100))
			}
			scratch := f.Alloc(s, 1000)
			if output = f.Alloc(s, 2000); !midway {
				f.On(side, scratch)
				lasting, err = l.AllocLasting(3000)
			}
			return errors.Join(err, l.Transient(output))
		}))
		f.Free(output, lasting)
		want := "version 2\nlend 1 0\na 0 1000 0\na 1 2000 0\nu 0 1\na 2 3000 2\nf 0\nend\nf 1\nf 2\n"
		if midway {
			want = "version 2\nlend 1 0\na 0 1000 0\na 1 2000 0\nf 0\nend\nf 1\n"
		}
		recorded, _, err := trace.FromSnapshot(f.Snapshot())
		f.Must(err)
		testalloc.Equal(t, "the trace", textOf(t, recorded), want)
	}
}
