package timeline

import (
	"cmp"
	"slices"
)

const (
	// leastSteps is the fewest steps that can show a trend.
	leastSteps = 3
	// mostChecks bounds the moments that are compared, so that a leak in one step
	// out of ten still shows in every stretch.
	mostChecks = 9
)

// Growth is a group of buffers whose live bytes keep rising.
type Growth struct {
	Group    int
	From, To int64
}

// Trend is what grows in a history.
type Trend struct {
	// Steps is the number of steps between From and To, or 0 if the history does
	// not repeat itself.
	Steps int
	// Growing has the largest rise first.
	Growing []Growth
}

// Trend finds the groups that grow from step to step, and have not been freed by the
// end. groupOf numbers a buffer's group.
func (t *Timeline) Trend(groupOf func(Buffer) int) Trend {
	checks, steps := t.stretches()
	levels := map[int][]int64{}
	for _, b := range t.Buffers {
		for i, check := range checks {
			if b.Born <= check.from && check.to < b.Died {
				group := groupOf(b)
				if levels[group] == nil {
					levels[group] = make([]int64, len(checks))
				}
				levels[group][i] += b.Size
			}
		}
	}
	atEnd := map[int]int64{}
	for b := range t.At(t.Last()) {
		atEnd[groupOf(b)] += b.Size
	}
	trend := Trend{Steps: steps}
	for group, level := range levels {
		if keepsRising(level) && atEnd[group] > level[len(level)/2] {
			trend.Growing = append(trend.Growing, Growth{group, level[0], level[len(level)-1]})
		}
	}
	slices.SortFunc(trend.Growing, func(a, b Growth) int {
		return cmp.Or(cmp.Compare(b.To-b.From, a.To-a.From), cmp.Compare(a.Group, b.Group))
	})
	return trend
}

// keepsRising allows one stretch in eight to stay level, but not the last.
func keepsRising(level []int64) bool {
	n := len(level)
	return slices.IsSorted(level) && level[n-1] > level[n-2] && len(slices.Compact(slices.Clone(level))) >= n-n/8
}

// stretch is the moments through which a buffer must live to count.
type stretch struct{ from, to int }

// stretches returns the same moment of several steps. In a history without steps it
// returns equal parts instead, so that short-lived buffers do not count.
func (t *Timeline) stretches() (all []stretch, steps int) {
	// Allocations are the clock here: other events come mostly while memory still grows.
	older, _ := slices.BinarySearchFunc(t.Buffers, 1, func(b Buffer, moment int) int { return b.Born - moment })
	made := t.Buffers[older:]
	starts := findSteps(made)
	if starts == nil {
		for i, last := 0, len(made)-1; i < mostChecks && last >= mostChecks; i++ {
			all = append(all, stretch{made[i*last/mostChecks].Born, made[(i+1)*last/mostChecks].Born})
		}
		return all, 0
	}
	if len(starts) > leastSteps+1 { // the first step warms up
		starts = starts[1:]
	}
	steps = len(starts) - 1
	stretches := min(steps, mostChecks-1)
	for i := range stretches + 1 {
		at := made[starts[i*steps/stretches]].Born
		all = append(all, stretch{at, at})
	}
	return all, steps
}
