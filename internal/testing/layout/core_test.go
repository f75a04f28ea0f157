package layout

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// fixedFields are the exported fields of the structs that have a lock, or that the heap's lock guards. Each is
// set before the struct is shared and never again, or has a lock of its own.
var fixedFields = map[string][]string{
	"arena.Arena":       {"Account", "Serial"},
	"arena.Shared":      {"Index", "Sites", "Externals"},
	"heap.Heap":         {"Captures", "Owner", "Device", "Leases", "Events", "Sites"},
	"heap.Pool":         {"Name", "Kind", "Plain", "Sleepable", "Role", "ReadOnly"},
	"heap.Cache":        {"Pool", "Role", "Graph"},
	"heap.State":        {},
	"lease.Stream":      {"Line"},
	"pages.Store":       {"Device", "Paged", "Headroom", "Events"},
	"pages.Account":     {"Pool"},
	"pages.Range":       {},
	"pages.Space":       {},
	"timeline.Device":   {"Driver", "Context", "Ordinal", "Log", "Failed"},
	"timeline.Timeline": {"ID", "Raw"},
}

// breaches lists how the structs of a file show their state, or point upwards unseen.
func breaches(file *ast.File) (found []string) {
	isLock := func(f *ast.Field) bool { return strings.HasSuffix(types.ExprString(f.Type), "Mutex") }
	for node := range ast.Preorder(file) {
		spec, ok := node.(*ast.TypeSpec)
		if !ok {
			continue
		}
		body, ok := spec.Type.(*ast.StructType)
		if !ok {
			continue
		}
		owner := file.Name.Name + "." + spec.Name.Name
		fixed, guards := fixedFields[owner]
		guards = guards || slices.ContainsFunc(body.Fields.List, isLock)
		for _, field := range body.Fields.List {
			_, isFunc := field.Type.(*ast.FuncType)
			if isLock(field) && len(field.Names) == 0 {
				found = append(found, owner+" embeds a lock")
			}
			for _, name := range field.Names {
				switch {
				case types.ExprString(field.Type) == "any":
					found = append(found, fmt.Sprintf("%s.%s can point anywhere", owner, name))
				case !name.IsExported():
				case isFunc && name.Name != "OnOutOfMemory": // the user's own hook
					found = append(found, fmt.Sprintf("%s.%s lets a higher layer be called", owner, name))
				case guards && !slices.Contains(fixed, name.Name):
					found = append(found, fmt.Sprintf("%s.%s is beside a lock", owner, name))
				}
			}
		}
	}
	return found
}

func TestBreachesAreSeen(t *testing.T) {
	const source = `package p
		type a struct { mu sync.Mutex; Count int }
		type b struct { sync.Mutex; up any; Changed func() }
		type c struct { Count int; local func() }`
	file, err := parser.ParseFile(token.NewFileSet(), "", source, 0)
	if found := breaches(file); err != nil || len(found) != 4 {
		t.Errorf("found %q: %v", found, err)
	}
}

func TestCorePackagesAreTestedAndHideTheirState(t *testing.T) {
	tested := map[string]bool{}
	err := filepath.WalkDir(filepath.Join(root, "internal"), func(path string, entry fs.DirEntry, err error) error {
		dir := filepath.Dir(path)
		switch {
		case err != nil:
			return err
		case entry.Name() == "testing":
			return filepath.SkipDir
		case strings.HasSuffix(path, "_test.go"):
			tested[dir] = true
		case strings.HasSuffix(path, ".go"):
			if !tested[dir] {
				tested[dir] = false
			}
			file, err := parser.ParseFile(token.NewFileSet(), path, nil, 0)
			if err != nil {
				return err
			}
			for _, breach := range breaches(file) {
				t.Error(breach)
			}
		}
		return nil
	})
	if err != nil || len(tested) < 10 {
		t.Fatalf("found %v: %v", tested, err)
	}
	for dir, has := range tested {
		if !has {
			t.Errorf("%s has no tests", dir)
		}
	}
}
