package report

import (
	"bufio"
	"embed"
	"fmt"
	"html/template"
	"io"
	"io/fs"
	"strings"
	"sync"

	"github.com/gpumem/gpumem/report/internal/naming"
	"github.com/gpumem/gpumem/snapshot"
)

const pageRows = 50

//go:embed page
var pageFiles embed.FS

// joined returns the page's files that match a pattern, as one text.
func joined(pattern string) string {
	var all strings.Builder
	names, _ := fs.Glob(pageFiles, pattern) // the pattern is well formed
	for _, name := range names {
		text, _ := pageFiles.ReadFile(name) // it is embedded
		all.Write(text)
	}
	return all.String()
}

var pageTemplate = sync.OnceValue(func() *template.Template {
	return template.Must(template.New("page.html").Funcs(template.FuncMap{
		"script": func() template.JS { return template.JS(joined("page/*.js")) },
		"style":  func() template.CSS { return template.CSS(joined("page/*.css")) },
		"size":   Size,
		"states": func() (words []word) {
			for _, state := range shownStates {
				words = append(words, stateWords[state])
			}
			return words
		},
		// The template's table needs the stacks as well.
		"with_stacks": func(t table, stacks *stackTable) any {
			return struct {
				table
				Stacks *stackTable
			}{t, stacks}
		},
	}).ParseFS(pageFiles, "page/page.html"))
})

type page struct {
	Title   string
	Devices []devicePage
	// Downloads are offered only by a Handler.
	Downloads []download
	Stacks    *stackTable
}

type devicePage struct {
	Title, Source           string
	Verdict                 verdict
	Changes, Growth, States []table
	Chart                   *chart
	Maps                    []*poolMap
	Unmapped                string
}

// HTML writes one page that needs no other file and no network. It has all that
// Text has, a timeline of every buffer, and a map of the blocks.
func (o Options) HTML(w io.Writer, snaps ...*snapshot.Snapshot) error {
	return o.writePage(w, nil, snaps)
}

func (o Options) writePage(w io.Writer, downloads []download, snaps []*snapshot.Snapshot) error {
	devices, err := o.devices(snaps)
	if err != nil {
		return err
	}
	p := page{Title: strings.TrimSuffix("GPU memory: "+snapshot.Printable(o.File), ": "), Downloads: downloads, Stacks: newStackTable()}
	for _, d := range failuresFirst(devices) {
		shown := devicePage{Title: d.title(), Source: d.source(), Verdict: d.verdict(), Changes: d.changeTables(pageRows)}
		shown.Growth, shown.States = d.growthTables(pageRows), d.stateTables(pageRows)
		if shown.Chart, err = d.chart(p.Stacks); err != nil {
			return err
		}
		shown.Maps, shown.Unmapped = d.segmentMaps(p.Stacks)
		p.Devices = append(p.Devices, shown)
	}
	out := bufio.NewWriter(w)
	if err := pageTemplate().Execute(out, p); err != nil {
		return err
	}
	return out.Flush()
}

// Share returns bytes as a percentage of the width of the verdict's bar, which shows
// what is in use, the failed request after it, and the limit.
func (v verdict) Share(bytes int64) string {
	width := float64(v.Request)
	for _, a := range v.InUse() {
		width += float64(a.Bytes)
	}
	return fmt.Sprintf("%.3f", 100*float64(bytes)/max(width, float64(v.Limit), 1))
}

// InUse returns the account without the room that nothing had taken.
func (v verdict) InUse() []amount {
	if n := len(v.Account); n > 0 && v.Account[n-1].word == unused {
		return v.Account[:n-1]
	}
	return v.Account
}

// stackTable holds the page's stacks, and stores each frame and each stack only once. It is written to the page
// last, so the template may add to it until then.
type stackTable struct {
	Frames []pageFrame
	// Stacks index Frames, innermost first. Stack 0 is empty.
	Stacks [][]int

	frameIDs numbering[snapshot.Frame]
	stackIDs map[stackKey]int
}

// stackKey identifies a stack by the memory of its slice of frames, which all copies of a site share.
type stackKey struct {
	first *snapshot.Frame
	depth int
}

type pageFrame struct {
	Function, Where string
	// Full is the function with its C++ signature, if it has one.
	Full string `json:",omitempty"`
	// Telling is set for the kinds of frame that names are made from, and not for plumbing.
	Telling bool `json:",omitempty"`
}

func newStackTable() *stackTable {
	return &stackTable{Stacks: [][]int{{}}, stackIDs: map[stackKey]int{}}
}

// Add returns the index of a site's stack.
func (t *stackTable) Add(site snapshot.Site) int {
	if len(site.Frames) == 0 {
		return 0
	}
	key := stackKey{&site.Frames[0], len(site.Frames)}
	if t.stackIDs[key] == 0 {
		stack := make([]int, len(site.Frames))
		for i, f := range site.Frames {
			stack[i] = t.frame(f)
		}
		t.stackIDs[key], t.Stacks = len(t.Stacks), append(t.Stacks, stack)
	}
	return t.stackIDs[key]
}

func (t *stackTable) frame(f snapshot.Frame) int {
	id := t.frameIDs.of(f)
	if id == len(t.Frames) {
		kind, function := naming.Describe(f)
		shown := pageFrame{Function: function, Where: strings.TrimPrefix(f.File, "??"), Telling: kind >= naming.Backward}
		if f.Line > 0 {
			shown.Where += fmt.Sprint(":", f.Line)
		}
		if function != f.Function {
			shown.Full = f.Function
		}
		t.Frames = append(t.Frames, shown)
	}
	return id
}
