package report

import (
	"fmt"

	"github.com/gpumem/gpumem/report/internal/naming"
	"github.com/gpumem/gpumem/snapshot"
)

// growth is a group of buffers whose live bytes keep rising from step to step.
type growth struct {
	name, rise string
	site       snapshot.Site
	from, to   int64
}

func (d *device) growing() (all []growth) {
	sites, estimated := map[naming.ID]snapshot.SiteID{}, map[naming.ID]bool{}
	for id, origin := range d.origins {
		if id, place := snapshot.SiteID(id), origin.Place; place != naming.Unknown {
			sites[place], estimated[place] = id, estimated[place] || d.whole.Site(id).Estimated
		}
	}
	for _, g := range d.trend.Growing {
		name := d.places.Name(g.Place)
		if g.Size > 0 {
			name = sizeGroup(g.Size) + " in pool " + d.poolTitle(g.Pool)
		} else if g.Place == naming.Unknown {
			name = "buffers of varied sizes in pool " + d.poolTitle(g.Pool)
		}
		rise := signed(g.To-g.From) + " through the history"
		if g.Steps > 0 {
			rise = fmt.Sprintf("%s a step, over %s", signed((g.To-g.From)/int64(g.Steps)), plural(g.Steps, "step"))
		}
		all = append(all, growth{name, about(estimated[g.Place]) + rise, d.whole.Site(sites[g.Place]), g.From, g.To})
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
	switch {
	case len(d.part.Steps) > 0:
		t.note("These are the bytes that stayed live through a whole step.")
	case len(d.trend.Steps) > 0:
		t.note("These are the bytes that stayed live through a whole step: one round of the pattern that the history repeats.")
	default:
		t.note("The history repeats no pattern, so these are the bytes that stayed live through each ninth of it.")
	}
	return []table{t}
}
