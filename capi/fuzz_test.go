//go:build linux && cgo

package capi

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the seed of the first random script")
	duration  = flag.Duration("duration", 0, "how long each random or concurrent test runs, rather than for a fixed few rounds")
)

func FuzzTable(f *testing.F) {
	for seed := range uint64(100) {
		f.Add(generate(1<<32 + seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if o := runScript(t, decode(data)); o.finding != nil {
			t.Fatalf("\n%v", shrink(t, o))
		}
	})
}

func TestKeptScripts(t *testing.T) {
	paths, err := filepath.Glob("testdata/findings/*.txt")
	if err != nil || len(paths) == 0 {
		t.Fatalf("no scripts: %v", err)
	}
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			text, readErr := os.ReadFile(path)
			s, err := parse(string(text))
			if err := errors.Join(readErr, err); err != nil {
				t.Fatal(err)
			}
			if o := runScript(t, s); o.finding != nil {
				t.Errorf("\n%v", o)
			} else if len(o.ran.steps) < len(s.steps) {
				t.Errorf("only these steps could be taken:\n%v", o.ran)
			}
		})
	}
}

// TestRandomScripts reports one script for each kind of finding.
func TestRandomScripts(t *testing.T) {
	const quick = 150
	start, kinds, taken, scripts, steps := time.Now(), map[string]int{}, map[*op]bool{}, uint64(0), 0
	for ; *duration == 0 && scripts < quick || time.Since(start) < *duration; scripts++ {
		o := runScript(t, decode(generate(*firstSeed+scripts)))
		if kind := kindOf(o.finding); kind != "" {
			if kinds[kind]++; kinds[kind] == 1 {
				t.Errorf("seed %d:\n%v", *firstSeed+scripts, shrink(t, o))
			}
		}
		if errors.Is(o.finding, errStuck) { // its thread may still call the table
			return
		}
		steps += len(o.ran.steps)
		for _, st := range o.ran.steps {
			taken[st.op] = true
		}
	}
	for _, o := range ops {
		if !taken[o] && scripts >= quick {
			t.Errorf("no script took a step %s", o.name)
		}
	}
	t.Logf("%d scripts with %d steps in %v; findings: %v", scripts, steps, time.Since(start).Round(time.Millisecond), kinds)
}

var numbers = regexp.MustCompile(`0x[0-9a-f]+|-?[0-9.]+( [KMG]?i?B)?`)

// kindOf tells findings apart, whatever their addresses and sizes.
func kindOf(err error) string {
	if err == nil {
		return ""
	}
	first, _, _ := strings.Cut(err.Error(), "\n")
	first = numbers.ReplaceAllString(first, "")
	return first[:min(len(first), 70)]
}

// shrink returns a smaller script with the same kind of finding, in bounded time.
func shrink(tb testing.TB, best outcome) outcome {
	deadline, kind := time.Now().Add(3*time.Second), kindOf(best.finding)
	try := func(s script) {
		if time.Now().Before(deadline) && !errors.Is(best.finding, errStuck) {
			if o := runScript(tb, s); kindOf(o.finding) == kind {
				best = o
			}
		}
	}
	for before := ""; before != best.ran.String(); {
		before = best.ran.String()
		for n := max(len(best.ran.steps)/2, 1); n > 0; n /= 2 {
			for i := len(best.ran.steps) - n; i >= 0; i = min(i-n, len(best.ran.steps)-n) {
				try(script{best.ran.options, slices.Delete(slices.Clone(best.ran.steps), i, i+n)})
			}
		}
		for i := range optionNames {
			if best.ran.has(1 << i) {
				try(script{best.ran.options &^ (1 << i), best.ran.steps})
			}
		}
	}
	return best
}

// String is a script that can be saved under testdata/findings.
func (o outcome) String() string {
	return fmt.Sprintf("# %s\n%v", strings.ReplaceAll(strings.TrimSpace(o.finding.Error()), "\n", "\n# "), o.ran)
}
