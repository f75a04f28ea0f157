package timeline

import (
	"cmp"
	"slices"

	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/report/internal/naming"
)

// This file looks for leaks. It measures each group of buffers in several steps of a history, and reports the
// groups that hold more at nearly every measurement.

const (
	// leastSteps is the fewest rises from step to step that count as a trend.
	leastSteps = 3
	// mostChecks is the most steps that are compared. Comparing steps that are far apart lets a leak that happens
	// in only one step out of ten show as a rise each time.
	mostChecks = 9
	// In a history without steps, each part must free at least trafficTurnover times as many bytes as it keeps.
	trafficTurnover = 4
)

// Group identifies buffers that are measured together: those of one place. Buffers with no place are grouped by
// pool and size instead. A Size of 0 then stands for all of the pool's sizes that do not grow on their own.
type Group struct {
	Place naming.ID
	Pool  pools.ID
	Size  int64
}

// Growth is a group in which the bytes that stay live through a whole step keep rising.
type Growth struct {
	Group
	From, To int64
	// Steps is the number of steps between From and To, or 0 if the history has none.
	Steps int
}

// Trend is the steps of a history, and what grows across them.
type Trend struct {
	// Steps has the moments between one step and the next. If the history does not mark them, they are inferred.
	Steps []int
	// Growing has the largest rise first.
	Growing []Growth
}

// A check is one measurement. A buffer counts only if it is live through all the moments from from to to, which
// span a whole step. That leaves out temporaries, and buffers that the next step replaces.
type check struct{ from, to, step int }

// Trend finds the groups that grow from step to step. marked has the moments at which
// steps end, if those are known.
func (t *Timeline) Trend(marked []int, origins Origins) Trend {
	// Time is measured in allocations here, since other events come mostly while memory is still growing.
	start := 1
	// Skip a start-up that captures many graphs. It keeps each graph's buffers, and so looks like a leak.
	if len(t.captures) > leastSteps {
		start = slices.Max(t.captures)
	}
	older, _ := slices.BinarySearchFunc(t.Buffers, start, func(b Buffer, moment int) int { return b.Born - moment })
	made, trend := t.Buffers[older:], Trend{Steps: marked}
	if len(marked) == 0 {
		trend.Steps = t.findSteps(made, origins)
	}
	checks := checksOfSteps(trend.Steps)
	if len(trend.Steps) == 0 {
		checks = checksOfTraffic(made, origins)
	}
	if len(checks) <= leastSteps {
		return trend
	}
	// Buffers that the program frees in the end were not leaked, so the levels get a final check. If steps are
	// marked, that check comes at the last mark, since cleaning up after the last step frees leaked buffers too.
	end := t.Last()
	if len(marked) > 0 {
		end = marked[len(marked)-1]
	}
	trend.Growing = growing(t.levels(append(checks, check{from: end, to: end}), origins), checks)
	return trend
}

// checksOfSteps spreads the checks evenly over the steps.
func checksOfSteps(bounds []int) (checks []check) {
	last := len(bounds) - 2
	for i, n := 0, min(last, mostChecks-1); i <= n && n > 0; i++ {
		step := i * last / n
		checks = append(checks, check{bounds[step], bounds[step+1], step})
	}
	return checks
}

// checksOfTraffic makes the checks for a history without even steps, such as a server's, by cutting it into
// equal parts. It returns nil unless each part seems to hold whole requests, which free far more than they
// keep.
func checksOfTraffic(made []Buffer, origins Origins) (checks []check) {
	for i, last := 0, len(made)-1; i < mostChecks && last >= mostChecks; i++ {
		part := made[i*last/mostChecks : (i+1)*last/mostChecks+1]
		c := check{from: part[0].Born, to: part[len(part)-1].Born}
		leavesModel := slices.ContainsFunc(part, func(b Buffer) bool {
			origin := origins[b.Site]
			return origin.Place != naming.Unknown && origin.Role != naming.Activations && origin.Role != naming.Weights
		})
		if givenBack, kept := turnover(part, c.to); !leavesModel || givenBack < trafficTurnover*kept || origins.judge(part) == noStep {
			return nil
		}
		checks = append(checks, c)
	}
	return checks
}

// level is a group's bytes at each check, followed by its bytes at the end.
type level [mostChecks + 1]int64

func (l level) plus(m level) level {
	for i := range l {
		l[i] += m[i]
	}
	return l
}

func (t *Timeline) levels(checks []check, origins Origins) map[Group]level {
	levels := map[Group]level{}
	for _, b := range t.Buffers {
		var adds level
		for i, c := range checks {
			if b.Born <= c.from && c.to < b.Died {
				adds[i] = b.Size
			}
		}
		if adds == (level{}) {
			continue
		}
		group := Group{Place: origins[b.Site].Place}
		if group.Place == naming.Unknown {
			group.Pool, group.Size = b.Pool, b.Size
		}
		levels[group] = levels[group].plus(adds)
	}
	return levels
}

func growing(levels map[Group]level, checks []check) (all []Growth) {
	var total level
	otherSizes := map[Group]level{}
	for group, l := range levels {
		total = total.plus(l)
		if g, rises := growthOf(group, l, checks); rises {
			all = append(all, g)
		} else if pool := (Group{Pool: group.Pool}); group.Place == naming.Unknown {
			otherSizes[pool] = otherSizes[pool].plus(l)
		}
	}
	if total[len(checks)-1] <= total[0] { // the total has not grown, so one group has only replaced another
		return nil
	}
	for pool, l := range otherSizes {
		if g, rises := growthOf(pool, l, checks); rises {
			all = append(all, g)
		}
	}
	slices.SortFunc(all, func(a, b Growth) int {
		return cmp.Or(cmp.Compare(b.To-b.From, a.To-a.From), cmp.Compare(a.Place, b.Place), cmp.Compare(a.Pool, b.Pool), cmp.Compare(a.Size, b.Size))
	})
	return all
}

// growthOf reports whether a group grows. Its level must never fall from one check to the next, and may stay
// flat once in eight checks, but not at the last. At the end, the level must still be above that of the middle
// check.
func growthOf(group Group, all level, checks []check) (g Growth, rises bool) {
	n := len(checks)
	l := all[:n]
	if !slices.IsSorted(l) || all[n] <= l[n/2] || l[n-1] == l[n-2] || len(slices.Compact(slices.Clone(l))) < n-n/8 {
		return g, false
	}
	// If the first rise is far above the others, it includes the program's warm-up, so leave it out.
	first := 0
	if (l[1]-l[0])/2 > (l[n-1]-l[1])/int64(n-2) {
		first = 1
	}
	return Growth{group, l[first], l[n-1], checks[n-1].step - checks[first].step}, true
}
