package report

import (
	"fmt"
	"strings"

	"github.com/gpumem/gpumem/snapshot"
)

// table is what the text and the page both show.
type table struct {
	// ID names the table in the page.
	ID, Title string
	Columns   []column
	Rows      []row
	Notes     []string
	// Words explain the kinds of memory that the columns name.
	Words []word
}

type column struct {
	Name    string
	Numeric bool
}

type row struct {
	Cells []string
	// Site has the stack behind the last cell.
	Site snapshot.Site
}

// newTable takes the names of columns, with ">" before those that hold numbers.
func newTable(id, title string, columns ...string) table {
	t := table{ID: id, Title: title}
	for _, c := range columns {
		name, numeric := strings.CutPrefix(c, ">")
		t.Columns = append(t.Columns, column{name, numeric})
	}
	return t
}

func (t *table) add(cells ...string) { t.addSite(snapshot.Site{}, cells...) }

// addSite adds a row whose last cell names a site.
func (t *table) addSite(site snapshot.Site, cells ...string) {
	t.Rows = append(t.Rows, row{cells, site})
}

func (t *table) note(format string, args ...any) {
	t.Notes = append(t.Notes, fmt.Sprintf(format, args...))
}

// first returns the items that the table has room for, and notes the number and the
// bytes of any others.
func first[T any](t *table, items []T, most int, noun string, bytes func(T) int64) []T {
	if len(items) <= most {
		return items
	}
	var rest int64
	for _, item := range items[most:] {
		rest += bytes(item)
	}
	t.note("Not shown: %s of %s, with %s in all.", count(len(items)-most), plural(len(items), noun), Size(rest))
	return items[:most]
}
