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
			c := byName[title]
			if c.title = title; side == d {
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

// growth is a site whose live bytes keep rising through the history.
type growth struct {
	name, rise string
	site       snapshot.Site
	from, to   int64
}

func (d *device) growing() (all []growth) {
	sites, estimated := map[naming.ID]snapshot.SiteID{}, map[naming.ID]bool{}
	for id, place := range d.placeOf {
		sites[place], estimated[place] = max(sites[place], id), estimated[place] || d.whole.Site(id).Estimated
	}
	for _, g := range d.trend.Growing {
		place, name := naming.Unknown, "all of pool "+d.poolTitle(pools.ID(g.Group))
		if d.sitesTell {
			place, name = naming.ID(g.Group), d.places.Name(naming.ID(g.Group))
		}
		rise := about(estimated[place]) + signed(g.To-g.From) + " through the history"
		if steps := d.trend.Steps; steps > 0 {
			rise = fmt.Sprintf("%s%s a step, over %s", about(estimated[place]), signed((g.To-g.From)/int64(steps)), plural(steps, "step"))
		}
		all = append(all, growth{name, rise, d.whole.Site(sites[place]), g.From, g.To})
	}
	return all
}

func (d *device) growthTable(rows int) table {
	t := newTable("growth", "Sites that keep growing", ">From", ">To", "Rise", "Site")
	for _, g := range first(&t, d.growing(), rows, "site", func(g growth) int64 { return g.to - g.from }) {
		t.addSite(g.site, Size(g.from), Size(g.to), g.rise, g.name)
	}
	if d.trend.Steps > 0 {
		t.note("A step is one round of the pattern that the history repeats. Live bytes are compared at the same point of each.")
	} else {
		t.note("The history repeats no pattern, so these are the bytes that stayed live through each ninth of it.")
	}
	return t
}
