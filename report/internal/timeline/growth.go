package timeline

import (
	"cmp"
	"slices"

	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/report/internal/naming"
)

const (
	// leastSteps is the fewest rises from step to step that show a trend.
	leastSteps = 3
	// mostChecks bounds the steps that are compared, so that a leak in one step
	// out of ten still shows between any two.
	mostChecks = 9
	// trafficTurnover is how many times what it keeps a history without steps must give back.
	trafficTurnover = 4
)

// Group is the buffers of one place. Those with no place are grouped by pool and size,
// and a Size of 0 stands for all of the pool's sizes that do not grow by themselves.
type Group struct {
	Place naming.ID
	Pool  pools.ID
	Size  int64
}

// Growth is a group whose lasting bytes keep rising.
type Growth struct {
	Group
	From, To int64
	// Steps is the number of steps between From and To, or 0 if the history has none.
	Steps int
}

// Trend is the steps of a history, and what grows across them.
type Trend struct {
	// Steps has the moments between one step and the next, as marked or else as found.
	Steps []int
	// Growing has the largest rise first.
	Growing []Growth
}

// A check is the moments through which a buffer must live to count: those of one whole
// step, so that temporaries never count, and neither does what the next step replaces.
type check struct{ from, to, step int }

// Trend finds the groups that grow from step to step. marked has the moments at which
// steps end, if those are known.
func (t *Timeline) Trend(marked []int, origins Origins) Trend {
	// Allocations are the clock here: other events come mostly while memory still grows.
	start := 1
	if len(t.captures) > leastSteps { // a start-up that captures graph after graph, and keeps each one's buffers, looks like a leak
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
	// A program that frees the buffers in the end wanted them until then. Only marks tell
	// that from cleaning up after the last step.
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

// checksOfTraffic cuts a history that has no even steps, such as a server's, into equal
// parts. Each must hold whole requests, which give back far more than they keep.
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

// level is a group's bytes at each check, and then in the end.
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
	if total[len(checks)-1] <= total[0] { // one group has only taken another's place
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

// growthOf allows a level to stay as it is once in eight checks, but not at the last.
func growthOf(group Group, all level, checks []check) (g Growth, rises bool) {
	n := len(checks)
	l := all[:n]
	if !slices.IsSorted(l) || all[n] <= l[n/2] || l[n-1] == l[n-2] || len(slices.Compact(slices.Clone(l))) < n-n/8 {
		return g, false
	}
	// A first rise that is far above the others has the program's warm-up in it.
	first := 0
	if (l[1]-l[0])/2 > (l[n-1]-l[1])/int64(n-2) {
		first = 1
	}
	return Growth{group, l[first], l[n-1], checks[n-1].step - checks[first].step}, true
}
