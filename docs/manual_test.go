package docs_test

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/yuin/goldmark"
	"github.com/yuin/goldmark/ast"
	"github.com/yuin/goldmark/text"
)

var repository = os.DirFS("..")

// page is a Markdown file of the manual.
type page struct {
	source         string
	anchors, links []string
	blocks         []codeBlock
}

type codeBlock struct{ language, code string }

func read(t *testing.T, name string) string {
	t.Helper()
	data, err := fs.ReadFile(repository, name)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func glob(t *testing.T, patterns ...string) (names []string) {
	t.Helper()
	for _, pattern := range patterns {
		found, err := fs.Glob(repository, pattern)
		if err != nil {
			t.Fatal(err)
		}
		names = append(names, found...)
	}
	return names
}

// GitHub makes a heading's anchor by dropping these characters, and putting hyphens for spaces.
var notInAnchors = regexp.MustCompile(`[^\pL\pN _-]`)

func parse(t *testing.T, name string) page {
	t.Helper()
	p := page{source: read(t, name)}
	source := []byte(p.source)
	err := ast.Walk(goldmark.DefaultParser().Parse(text.NewReader(source)), func(node ast.Node, entering bool) (ast.WalkStatus, error) {
		if !entering {
			return ast.WalkContinue, nil
		}
		switch node := node.(type) {
		case *ast.Heading:
			title := strings.ToLower(string(node.Lines().Value(source)))
			p.anchors = append(p.anchors, strings.ReplaceAll(notInAnchors.ReplaceAllString(title, ""), " ", "-"))
		case *ast.Link:
			p.links = append(p.links, string(node.Destination))
		case *ast.Image:
			p.links = append(p.links, string(node.Destination))
		case *ast.FencedCodeBlock:
			p.blocks = append(p.blocks, codeBlock{string(node.Language(source)), string(node.Lines().Value(source))})
		}
		return ast.WalkContinue, nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func eachPage(t *testing.T, check func(t *testing.T, name string, p page)) {
	for _, name := range glob(t, "*.md", "docs/*.md") {
		t.Run(path.Base(name), func(t *testing.T) { check(t, name, parse(t, name)) })
	}
}

func TestLinksLeadSomewhere(t *testing.T) {
	eachPage(t, func(t *testing.T, name string, p page) {
		for _, link := range p.links {
			if strings.Contains(link, "://") {
				continue
			}
			file, anchor, hasAnchor := strings.Cut(link, "#")
			target := name
			if file != "" {
				target = path.Join(path.Dir(name), file)
			}
			if _, err := fs.Stat(repository, target); err != nil {
				t.Errorf("%s: %v", link, err)
			} else if hasAnchor && !slices.Contains(parse(t, target).anchors, anchor) {
				t.Errorf("%s: no such heading", link)
			}
		}
	})
}

// compiled lists, for each language, the files that CI compiles or type-checks, and that the manual may quote.
var compiled = map[string][]string{
	"go":     {"docs/*example_test.go", "*/example_test.go", "*/*/example_test.go", "examples/*/*.go"},
	"python": {"docs/examples/*.py", "examples/*.py"},
	"c":      {"docs/examples/*.c", "capi/gpumem.h"},
	"cpp":    {"examples/*/*.cpp"},
}

func TestCodeBlocksAreQuotedFromCompiledFiles(t *testing.T) {
	withoutLayout := func(code string) string { return " " + strings.Join(strings.Fields(code), " ") + " " }
	eachPage(t, func(t *testing.T, _ string, p page) {
		for _, block := range p.blocks {
			if slices.Contains([]string{"sh", "text", "json", "dockerfile"}, block.language) {
				continue
			}
			quotes := func(file string) bool {
				return strings.Contains(withoutLayout(read(t, file)), withoutLayout(block.code))
			}
			if !slices.ContainsFunc(glob(t, compiled[block.language]...), quotes) {
				t.Errorf("this %q block is in none of %v:\n%s", block.language, compiled[block.language], block.code)
			}
		}
	})
}

func TestPythonPagesHaveNoGoNames(t *testing.T) {
	goName := regexp.MustCompile("\\b(alloc|capture|transfer|trace|snapshot|report|Config|Allocator|Stats|Buffer)\\.[A-Z]\\w*|`Err[A-Z]\\w*|```go")
	for _, name := range []string{"pytorch", "cupy", "memory-problems", "spill", "handover"} {
		if found := goName.FindAllString(read(t, "docs/"+name+".md"), -1); found != nil {
			t.Errorf("%s.md has %v", name, found)
		}
	}
}

func TestPerformancePageIsShort(t *testing.T) {
	words := strings.Fields(read(t, "docs/performance.md"))
	if len(words) > 2500 {
		t.Errorf("it has %d words: keep what helps someone choose or tune, and leave the rest to `make bench`", len(words))
	}
}
