package report

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/report/internal/naming"
	"github.com/gpumem/gpumem/snapshot"
)

func (d *device) oldSource() string { return cmp.Or(d.old.source(), "the old snapshot") }

// poolChange is the pools of one name, in the old snapshot and the new.
type poolChange struct {
	title    string
	old, now snapshot.Usage
}

// poolChanges matches pools by name, since another run may give them other ids. Only
// those without a name are matched by id.
func (d *device) poolChanges() []poolChange {
	byName := map[string]poolChange{}
	for _, side := range []*device{d.old, d} {
		for _, pool := range side.part.Pools {
			title := cmp.Or(naming.Shortened(pool.Name), poolTitle(pool))
			if pool.ID == pools.Default { // PyTorch's has no name
				title = "default"
			}
			c := byName[title]
			c.title = title
			if side == d {
				c.now = c.now.Plus(side.byPool[pool.ID])
			} else {
				c.old = c.old.Plus(side.byPool[pool.ID])
			}
			byName[title] = c
		}
	}
	moved := func(c poolChange) int64 { return abs(c.now.Live-c.old.Live) + abs(c.now.Reserved-c.old.Reserved) }
	maps.DeleteFunc(byName, func(_ string, c poolChange) bool { return moved(c) == 0 })
	return slices.SortedFunc(maps.Values(byName), func(a, b poolChange) int {
		return cmp.Or(cmp.Compare(moved(b), moved(a)), cmp.Compare(a.title, b.title))
	})
}

// siteChange is one site's live buffers, in the old snapshot and the new.
type siteChange struct {
	name     string
	old, now share
}

func (c siteChange) bytes() int64    { return c.now.bytes - c.old.bytes }
func (c siteChange) estimated() bool { return c.now.estimated || c.old.estimated }

func (d *device) siteChanges() []siteChange {
	byName := map[string]siteChange{}
	for _, s := range d.old.bySite(d.old.timeline.Last()) {
		byName[s.name] = siteChange{name: s.name, old: s}
	}
	for _, s := range d.bySite(d.timeline.Last()) {
		byName[s.name] = siteChange{s.name, byName[s.name].old, s}
	}
	maps.DeleteFunc(byName, func(_ string, c siteChange) bool { return c.bytes() == 0 && c.now.buffers == c.old.buffers })
	return slices.SortedFunc(maps.Values(byName), func(a, b siteChange) int {
		return cmp.Or(cmp.Compare(abs(b.bytes()), abs(a.bytes())), cmp.Compare(a.name, b.name))
	})
}

func abs(n int64) int64 { return max(n, -n) }

// changeTables returns nothing unless there is an old snapshot.
func (d *device) changeTables(rows int) []table {
	if d.old == nil {
		return nil
	}
	return []table{d.poolChangeTable(rows), d.siteChangeTable(rows)}
}

func (d *device) poolChangeTable(rows int) table {
	t := newTable("pool-changes", "What changed, by pool", ">Live change", ">Was", ">Is", ">Reserved change", ">Was", ">Is", "Pool")
	for _, c := range first(&t, d.poolChanges(), rows, "pool", func(c poolChange) int64 { return c.now.Live - c.old.Live }) {
		t.add(signed(c.now.Live-c.old.Live), Size(c.old.Live), Size(c.now.Live),
			signed(c.now.Reserved-c.old.Reserved), Size(c.old.Reserved), Size(c.now.Reserved), c.title)
	}
	if len(t.Rows) == 0 {
		t.note("No pool has changed.")
	}
	return t
}

func (d *device) siteChangeTable(rows int) table {
	t := newTable("site-changes", "What changed, by site", ">Live change", ">Was", ">Is", ">Buffers", "Site")
	for _, c := range first(&t, d.siteChanges(), rows, "site", siteChange.bytes) {
		site := c.now.site
		if c.now.buffers == 0 {
			site = c.old.site
		}
		t.addSite(site, about(c.estimated())+signed(c.bytes()), c.old.size(), c.now.size(), fmt.Sprintf("%+d", c.now.buffers-c.old.buffers), c.name)
	}
	if len(t.Rows) == 0 {
		t.note("No site has changed.")
	}
	return t
}
