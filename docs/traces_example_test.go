package docs_test

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/trace"
)

func Example_recordTrace() {
	a, s := start(alloc.Config{})
	dir, err := os.MkdirTemp("", "gpumem")
	check(err)
	serve := func() {
		x, err := s.Alloc(64 << 20)
		check(err, x.Free())
	}

	recorder, err := trace.Record(a, 10_000_000) // keep at most this many events
	check(err)
	serve() // the work to record
	t, err := recorder.Stop()
	check(err)
	check(t.Save(filepath.Join(dir, "run.trace.gz")))

	fmt.Println(t.Calls(), "calls")
	check(s.Release(), a.Close(), os.RemoveAll(dir))
	// Output: 2 calls
}
