package report

import (
	"fmt"

	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/report/internal/naming"
	"github.com/gpumem/gpumem/snapshot"
)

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

// growthTables returns nothing unless some site keeps growing.
func (d *device) growthTables(rows int) []table {
	if len(d.trend.Growing) == 0 {
		return nil
	}
	t := newTable("growth", "Sites that keep growing", ">From", ">To", "Rise", "Site")
	for _, g := range first(&t, d.growing(), rows, "site", func(g growth) int64 { return g.to - g.from }) {
		t.addSite(g.site, Size(g.from), Size(g.to), g.rise, g.name)
	}
	if d.trend.Steps > 0 {
		t.note("A step is one round of the pattern that the history repeats. Live bytes are compared at the same point of each.")
	} else {
		t.note("The history repeats no pattern, so these are the bytes that stayed live through each ninth of it.")
	}
	return []table{t}
}
