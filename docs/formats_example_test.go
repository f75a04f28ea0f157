package docs_test

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/snapshot/snapfile"
	"github.com/gpumem/gpumem/snapshot/snapjson"
)

func Example_snapshotFile() {
	a, s := start(alloc.Config{})
	x, err := s.Alloc(64 << 20)
	check(err)
	dir, err := os.MkdirTemp("", "gpumem")
	check(err)

	path := filepath.Join(dir, "memory.json")
	check(snapfile.Save(path, snapjson.Write, a.Snapshot()))
	snaps, err := snapfile.Open(path) // one snapshot for each device
	check(err)
	fmt.Println(snaps[0].All().Live()>>20, "MiB live")

	check(x.Free(), s.Release(), a.Close(), os.RemoveAll(dir))
	// Output: 64 MiB live
}
