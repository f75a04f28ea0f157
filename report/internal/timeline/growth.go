package timeline

import (
	"cmp"
	"slices"

	"github.com/gpumem/gpumem/snapshot"
)

const (
	// leastSteps is the fewest steps that can show a trend.
	leastSteps = 3
	// mostChecks bounds the moments that are compared, so that a leak in one step
	// out of ten still shows in every stretch.
	mostChecks = 9
	// One kind of buffer in quorum must agree on the steps. Among many, a few do by chance.
	quorum = 5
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
	starts := t.steps()
	if starts == nil {
		for i := 0; i < mostChecks && t.Last() >= mostChecks; i++ {
			all = append(all, stretch{i * t.Last() / mostChecks, (i + 1) * t.Last() / mostChecks})
		}
		return all, 0
	}
	if len(starts) > leastSteps+1 { // the first step warms up
		starts = starts[1:]
	}
	steps = len(starts) - 1
	stretches := min(steps, mostChecks-1)
	for i := range stretches + 1 {
		at := starts[i*steps/stretches]
		all = append(all, stretch{at, at})
	}
	return all, steps
}

// steps returns the moments at which the history repeats itself, or nil. No event marks
// a step, so it looks for kinds of buffer that come back at even intervals, and takes
// the number of returns that most kinds agree on.
func (t *Timeline) steps() []int {
	type kind struct {
		site snapshot.SiteID
		size int64 // stands in for a site that is unknown
	}
	births := map[kind]*[]int{}
	for _, b := range t.Buffers {
		k := kind{site: b.Site}
		if b.Site == 0 {
			k.size = b.Size
		}
		if births[k] == nil {
			births[k] = new([]int)
		}
		if b.Born > 0 {
			*births[k] = append(*births[k], b.Born)
		}
	}
	votes, example := map[int]int{}, map[int][]int{}
	voters := 0
	for _, moments := range births {
		if len(*moments) > leastSteps {
			voters++
		}
		for _, starts := range [...][]int{bursts(*moments), *moments} {
			if n := len(starts); t.evenlySpaced(starts) {
				if votes[n]++; example[n] == nil || starts[0] < example[n][0] {
					example[n] = starts
				}
				break
			}
		}
	}
	best := 0
	for n, count := range votes {
		if cmp.Or(cmp.Compare(count, votes[best]), cmp.Compare(best, n)) > 0 {
			best = n
		}
	}
	if votes[best]*quorum < voters {
		return nil
	}
	return example[best]
}

func gaps(moments []int) (gaps []int) {
	for i := 1; i < len(moments); i++ {
		gaps = append(gaps, moments[i]-moments[i-1])
	}
	return gaps
}

// bursts returns the first of each run of moments, as when every layer of a model
// makes a buffer in each step.
func bursts(moments []int) []int {
	if len(moments) <= leastSteps {
		return nil
	}
	between := gaps(moments)
	starts, longest := moments[:1:1], slices.Max(between)
	for i, gap := range between {
		if 3*gap >= longest {
			starts = append(starts, moments[i+1])
		}
	}
	return starts
}

// evenlySpaced reports whether the moments cover most of the history, with nearly all
// of their gaps close to the usual one.
func (t *Timeline) evenlySpaced(moments []int) bool {
	if len(moments) <= leastSteps || 3*(moments[len(moments)-1]-moments[0]) < 2*t.Last() {
		return false
	}
	between := gaps(moments)
	slices.Sort(between)
	outliers := len(between) / 8
	return 2*between[len(between)-1-outliers] <= 3*between[outliers]
}
