package report

import (
	"cmp"
	"slices"

	"github.com/gpumem/gpumem/report/internal/timeline"
)

// chartLayers bounds the groups that the chart stacks apart. The others share a layer.
const chartLayers = 36

// grouping sorts the chart's buffers into groups, by the values of one column.
type grouping struct {
	Name, Column string
	// GroupOf is indexed by the column's values.
	GroupOf []int
	// Groups has the names, with the groups that take most of the chart first.
	Groups []string
	// LayerOf has the place in the stack, from the bottom, of the first groups. All
	// others are on top of those.
	LayerOf []int
}

// key is a column whose numbers stand for values, with what each takes of the chart.
type key[K comparable] struct {
	column string
	numbering[K]
	loads []load
}

// load has the weight by which groups are ranked, the area of their buffers in the
// chart, and that area with each buffer's multiplied by its life.
type load struct{ weight, area, areaByLife float64 }

func (l load) plus(m load) load {
	return load{l.weight + m.weight, l.area + m.area, l.areaByLife + m.areaByLife}
}

// addKey adds a column to the chart.
func addKey[K comparable](c *chart, column string, buffers []timeline.Buffer, valueOf func(timeline.Buffer) K) *key[K] {
	k := &key[K]{column: column}
	c.Columns.add(column, len(buffers), func(i int) int64 {
		b := buffers[i]
		number := k.of(valueOf(b))
		if number == len(k.loads) {
			k.loads = append(k.loads, load{})
		}
		size, life := float64(b.Size), float64(b.Died-b.Born)
		if b.Born <= c.Start && c.Start < b.Died { // what explains the peak must stand out, however brief
			k.loads[number].weight += size * float64(c.Last)
		}
		k.loads[number] = k.loads[number].plus(load{size * life, size * life, size * life * life})
		return int64(number)
	})
	return k
}

// grouping joins the values that have one name.
func (k *key[K]) grouping(name string, nameOf func(K) string) grouping {
	names, loads := make([]string, len(k.values)), map[string]load{}
	for i, value := range k.values {
		names[i] = nameOf(value)
		loads[names[i]] = loads[names[i]].plus(k.loads[i])
	}
	g := grouping{Name: name, Column: k.column, Groups: slices.Compact(slices.Sorted(slices.Values(names)))}
	slices.SortStableFunc(g.Groups, func(a, b string) int { return cmp.Compare(loads[b].weight, loads[a].weight) })
	var groups numbering[string]
	for _, name := range g.Groups {
		groups.of(name)
	}
	for _, name := range names {
		g.GroupOf = append(g.GroupOf, groups.of(name))
	}
	// Long-lived groups go at the bottom, where they do not rise and fall with the rest.
	life := func(name string) float64 { return loads[name].areaByLife / max(loads[name].area, 1) }
	stacked := slices.Clone(g.Groups[:min(len(g.Groups), chartLayers)])
	slices.SortStableFunc(stacked, func(a, b string) int { return cmp.Compare(life(b), life(a)) })
	for _, name := range g.Groups[:len(stacked)] {
		g.LayerOf = append(g.LayerOf, slices.Index(stacked, name))
	}
	return g
}
