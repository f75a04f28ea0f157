package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/gpumem/gpumem/report"
	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/heapprof"
	"github.com/gpumem/gpumem/snapshot/snapfile"
	"github.com/gpumem/gpumem/snapshot/torch"
)

type snapshotCmd struct {
	Pool   *poolFlag `placeholder:"ID" help:"Cover only this pool, given as 1 or as PyTorch's pair 0,1."`
	Diff   string    `placeholder:"OLD" help:"Add what has changed since this older snapshot, by pool and by site."`
	JSON   bool      `help:"Print the verdict, the sums by pool and any changes as JSON."`
	HTML   string    `placeholder:"OUT" help:"Write a self-contained report page."`
	Pprof  string    `placeholder:"OUT" help:"Write a heap profile for go tool pprof."`
	Pickle string    `placeholder:"OUT" help:"Write a pickle for PyTorch's viewer."`
	File   string    `arg:"" help:"A gpumem or PyTorch snapshot, gzipped or not."`
}

// poolFlag is a pool's id: a number, or a pair with or without Python's brackets.
type poolFlag snapshot.Pair

func (p *poolFlag) UnmarshalText(text []byte) error {
	first, second, isPair := strings.Cut(strings.Trim(string(text), "()[] "), ",")
	if !isPair {
		first, second = "0", first
	}
	for i, part := range [...]string{first, second} {
		n, err := strconv.ParseUint(strings.TrimSpace(part), 10, 64)
		if err != nil {
			return fmt.Errorf("%q is not a pool id such as 1 or 0,1", text)
		}
		p[i] = n
	}
	return nil
}

func (c *snapshotCmd) Run(con *console) error {
	if err := c.checkOutputs(); err != nil {
		return err
	}
	whole, err := snapfile.Open(c.File)
	if err != nil {
		return err
	}
	options := report.Options{Pool: (*snapshot.Pair)(c.Pool), File: c.File, OldFile: c.Diff}
	if c.Diff != "" {
		if options.Old, err = snapfile.Open(c.Diff); err != nil {
			return err
		}
	}
	// A pool that only the old snapshot has can be compared, but not converted.
	parts, err := options.Narrow(whole...)
	if err != nil && (c.Diff == "" || c.Pprof != "" || c.Pickle != "") {
		return err
	}
	for _, out := range []struct {
		path   string
		format snapfile.Format
		snaps  []*snapshot.Snapshot
	}{{c.HTML, options.HTML, whole}, {c.Pprof, heapprof.Write, parts}, {c.Pickle, torch.Write, parts}} {
		if out.path == "" {
			continue
		}
		if err := snapfile.Save(out.path, out.format, out.snaps...); err != nil {
			return err
		}
	}
	if c.JSON {
		return options.JSON(con.out, whole...)
	}
	return options.Text(con.out, whole...)
}

// checkOutputs refuses an output that would replace the input or another output.
func (c *snapshotCmd) checkOutputs() error {
	taken := []string{c.File, c.Diff}
	for _, path := range []string{c.HTML, c.Pprof, c.Pickle} {
		if path == "" {
			continue
		}
		for _, other := range taken {
			if sameFile(path, other) {
				return fmt.Errorf("writing %s would replace %s: give each output a name of its own", path, other)
			}
		}
		taken = append(taken, path)
	}
	return nil
}

// sameFile reports whether two paths name one file, which need not exist yet.
func sameFile(a, b string) bool {
	same := func(a, b string) bool {
		// A file that is not there has no FileInfo, and SameFile says no.
		infoA, _ := os.Stat(a)
		infoB, _ := os.Stat(b)
		return os.SameFile(infoA, infoB)
	}
	return same(a, b) || filepath.Base(a) == filepath.Base(b) && same(filepath.Dir(a), filepath.Dir(b))
}
