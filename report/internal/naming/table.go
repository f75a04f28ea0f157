package naming

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gpumem/gpumem/snapshot"
)

// ID numbers the places in a Table, from 0.
type ID int

// Unknown is the place of buffers with neither a stack nor a label.
const Unknown ID = 0

// Table groups sites into places, and names each place. Sites are one place if they have the same label and the
// same telling calls, whatever library code lies between those calls. The sites may come from several
// snapshots.
type Table struct {
	places []place
	ids    map[string]ID
	calls  map[snapshot.Frame]call
	names  []string // made when first needed
}

type place struct {
	label string
	calls []string // innermost first
	lead  int      // the index of the call that names the place
}

// NewTable returns a table that has only the Unknown place.
func NewTable() *Table {
	return &Table{places: []place{{}}, ids: map[string]ID{"": Unknown}, calls: map[snapshot.Frame]call{}}
}

// Add returns a site's place. A new place may change the names of others.
func (t *Table) Add(site snapshot.Site) ID {
	calls := make([]call, len(site.Frames))
	for i, f := range site.Frames {
		calls[i] = t.call(f)
	}
	calls, lead := telling(calls)
	p := place{label: site.Label, lead: lead}
	for _, c := range calls {
		p.calls = append(p.calls, c.text)
	}
	key := strings.Join(append([]string{p.label}, p.calls...), "\x00")
	id, known := t.ids[key]
	if !known {
		id = ID(len(t.places))
		t.places, t.ids[key], t.names = append(t.places, p), id, nil
	}
	return id
}

func (t *Table) call(f snapshot.Frame) call {
	c, known := t.calls[f]
	if !known {
		c = newCall(f)
		c.role = roleOf(f, c.kind)
		t.calls[f] = c
	}
	return c
}

// Calls returns the telling calls of a place, innermost first.
func (t *Table) Calls(id ID) []string { return t.places[id].calls }

// Name returns a name that no other place in the table has.
func (t *Table) Name(id ID) string {
	if t.names == nil {
		t.nameAll()
	}
	return t.names[id]
}

func (p place) plainName() string {
	if len(p.calls) == 0 && p.label == "" {
		return "no stack recorded"
	}
	var parts []string
	if p.label != "" {
		parts = append(parts, Shortened(p.label))
	}
	if len(p.calls) > 0 {
		parts = append(parts, p.calls[p.lead])
	}
	if p.lead > 0 {
		return strings.Join(parts, ": ") + ", in " + p.calls[0]
	}
	return strings.Join(parts, ": ")
}

func (t *Table) nameAll() {
	t.names = make([]string, len(t.places))
	sharing := map[string][]ID{}
	for id, p := range t.places {
		t.names[id] = p.plainName()
		sharing[t.names[id]] = append(sharing[t.names[id]], ID(id))
	}
	for _, ids := range sharing {
		t.tellApart(ids, 1, nil)
	}
	// Places that still have the same name differ only in calls that names leave out.
	taken := map[string]int{}
	for id, name := range t.names {
		if taken[name]++; taken[name] > 1 {
			t.names[id] = fmt.Sprintf("%s #%d", name, taken[name])
		}
	}
}

// mostCallers bounds the callers in one name. It keeps the nearest and the farthest.
const mostCallers = 3

// tellApart extends the places' names with the callers in which they differ. The places have the same stack for
// depth calls beyond their lead call. callers lists the callers that have already set them apart from other
// places.
func (t *Table) tellApart(ids []ID, depth int, callers []string) {
	byCaller := map[string][]ID{}
	for _, id := range ids {
		caller := ""
		if p := t.places[id]; len(ids) > 1 && p.lead+depth < len(p.calls) {
			caller = p.calls[p.lead+depth]
		}
		byCaller[caller] = append(byCaller[caller], id)
	}
	if len(callers) > mostCallers {
		callers = slices.Delete(slices.Clone(callers), 1, 2)
	}
	for caller, ids := range byCaller {
		switch {
		case caller == "" && len(callers) > 0:
			for _, id := range ids {
				t.names[id] += ", from " + strings.Join(callers, ", from ")
			}
		case caller == "":
		case len(byCaller) == 1:
			t.tellApart(ids, depth+1, callers)
		default:
			t.tellApart(ids, depth+1, append(slices.Clip(callers), caller))
		}
	}
}
