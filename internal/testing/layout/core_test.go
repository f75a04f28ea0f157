package layout

import (
	"bytes"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// mostLines is about what one person can keep in mind. A part that would pass it
// belongs in a package of its own.
const mostLines = 2300

func TestCorePackagesAreSmallTestedAndKeepTheirLocks(t *testing.T) {
	dirs, err := filepath.Glob(filepath.Join(root, "internal", "*"))
	if err != nil || len(dirs) < 10 {
		t.Fatalf("found %v: %v", dirs, err)
	}
	for _, dir := range dirs {
		files, _ := filepath.Glob(filepath.Join(dir, "*.go"))
		lines, tested := 0, len(files) == 0
		for _, path := range files {
			if strings.HasSuffix(path, "_test.go") {
				tested = true
				continue
			}
			source, err := os.ReadFile(path)
			if err != nil {
				t.Fatal(err)
			}
			lines += bytes.Count(source, []byte("\n"))
			checkLocks(t, path, source)
		}
		if lines > mostLines || !tested {
			t.Errorf("%s has %d lines, of at most %d; has tests: %t", filepath.Base(dir), lines, mostLines, tested)
		}
	}
}

// checkLocks refuses a lock that is exported or embedded, which another package could take.
func checkLocks(t *testing.T, path string, source []byte) {
	file, err := parser.ParseFile(token.NewFileSet(), path, source, 0)
	if err != nil {
		t.Fatal(err)
	}
	for node := range ast.Preorder(file) {
		field, ok := node.(*ast.Field)
		if ok && strings.HasSuffix(types.ExprString(field.Type), "Mutex") && (len(field.Names) == 0 || field.Names[0].IsExported()) {
			t.Errorf("%s shows a lock to other packages", path)
		}
	}
}
