package fuzz

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the seed of the first random script")
	duration  = flag.Duration("duration", 0, "how long each random or concurrent test runs, rather than for a fixed few rounds")
	stalls    = flag.Bool("stalls", true, "stall streams on a GPU; turn off under tools that run one kernel at a time")
)

// A kept script is one under testdata.
type kept struct {
	name string
	script
}

func load(tb testing.TB, folder string) (all []kept) {
	paths, err := filepath.Glob(filepath.Join("testdata", folder, "*.txt"))
	if err != nil || len(paths) == 0 {
		tb.Fatalf("no scripts in testdata/%s: %v", folder, err)
	}
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil {
			tb.Fatal(err)
		}
		s, err := parse(string(text))
		if err != nil {
			tb.Fatalf("%s: %v", path, err)
		}
		all = append(all, kept{filepath.Base(path), s})
	}
	return all
}

// ordinarySeeds is how many generated scripts the fuzzer starts from.
const ordinarySeeds = 100

func FuzzSequences(f *testing.F) {
	for _, k := range load(f, "scenarios") {
		f.Add(k.encode())
	}
	for seed := range uint64(ordinarySeeds) {
		f.Add(generate(1<<32 + seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if o := run(t, decode(data), false); o.finding != nil {
			t.Fatalf("\n%v", shrink(t, o))
		}
	})
}

func TestKeptScripts(t *testing.T) {
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		for _, k := range load(t, "*") {
			t.Run(k.name, func(t *testing.T) {
				if o := run(t, k.script, d.Sim == nil); o.finding != nil {
					t.Errorf("\n%v", o)
				}
			})
		}
	})
}

// TestRandomScripts reports one script for each kind of finding.
func TestRandomScripts(t *testing.T) {
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		const quick = 150
		start, kinds, scripts, steps := time.Now(), findings{}, uint64(0), 0
		tried := map[*op]bool{}
		wanted := func() bool { return scripts < quick || len(tried) < len(ops) && scripts < 4*quick }
		for ; *duration == 0 && wanted() || time.Since(start) < *duration; scripts++ {
			seed := *firstSeed + scripts
			o := run(t, decode(generate(seed)), d.Sim == nil)
			if o.finding != nil && d.Sim == nil { // its memory and captures are still there, and would fail the next
				t.Fatalf("seed %d:\n%v", seed, o)
			}
			kinds.report(t, fmt.Sprint("seed ", seed), o)
			steps += len(o.ran.steps)
			for _, st := range o.ran.steps {
				tried[st.op] = true
			}
		}
		for _, o := range ops {
			if !tried[o] && scripts >= 4*quick {
				t.Errorf("no script had a step %s", o.name)
			}
		}
		t.Logf("%d scripts with %d steps in %v; findings: %v", scripts, steps, time.Since(start).Round(time.Millisecond), kinds)
	})
}
