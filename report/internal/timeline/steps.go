package timeline

import (
	"cmp"
	"maps"
	"slices"
)

// findSteps infers the moments at which steps begin, for a history that does not mark them. It returns nil if
// it finds no steps.
//
// Each kind of buffer that is allocated at even intervals proposes those allocations as the starts of steps,
// and votes for that number of steps. A model's layers also repeat evenly, so a proposal counts only if the
// allocations between two of its starts look like a whole step. The proposal that looks most like steps wins,
// and votes break a tie.
func (t *Timeline) findSteps(made []Buffer, origins Origins) (moments []int) {
	type proposer struct {
		kind
		survives bool // never freed; kept apart since a leak may share its site with each layer's temporaries
	}
	births := map[proposer][]int{}
	for i, b := range made {
		p := proposer{origins.kindOf(b), b.Died > t.Last()}
		births[p] = append(births[p], i)
	}
	votes, proposals := map[int]int{}, map[int][]int{} // by the number of starts
	voters := 0
	for _, indexes := range births {
		if spansMost(indexes, len(made)) {
			voters++
		}
		for _, starts := range [...][]int{bursts(indexes), indexes} {
			if n := len(starts); evenlySpaced(starts, len(made)) {
				if votes[n]++; proposals[n] == nil || starts[0] < proposals[n][0] {
					proposals[n] = starts
				}
				break
			}
		}
	}
	best, bestLikeness := 0, noStep
	for _, n := range slices.Sorted(maps.Keys(proposals)) {
		// Among many kinds, a few are evenly spaced by chance. That happens only with few starts, so such a proposal
		// needs a quorum.
		if n < manyReturns && votes[n]*quorum < voters {
			continue
		}
		starts, least := proposals[n], sureStep
		for _, i := range [...]int{n / 4, n / 2, n - 2} {
			least = min(least, origins.judge(made[starts[i]:starts[i+1]+1]))
		}
		if least > noStep && cmp.Or(cmp.Compare(least, bestLikeness), cmp.Compare(votes[n], votes[best])) > 0 {
			best, bestLikeness = n, least
		}
	}
	for _, i := range proposals[best] {
		moments = append(moments, made[i].Born)
	}
	return moments
}

// A proposal with fewer than manyReturns starts needs the votes of at least 1/quorum of the kinds of buffer.
const (
	manyReturns = 12
	quorum      = 10
)

func gaps(indexes []int) (gaps []int) {
	for i := 1; i < len(indexes); i++ {
		gaps = append(gaps, indexes[i]-indexes[i-1])
	}
	return gaps
}

// bursts splits indexes at their long gaps, and returns the first index of each run. That finds the steps when
// every layer of a model makes the same kind of buffer in each step.
func bursts(indexes []int) []int {
	if len(indexes) <= leastSteps {
		return nil
	}
	between := gaps(indexes)
	starts, longest := indexes[:1:1], slices.Max(between)
	for i, gap := range between {
		if 3*gap >= longest {
			starts = append(starts, indexes[i+1])
		}
	}
	return starts
}

// spansMost reports whether there are more than leastSteps indexes, and they span at least two thirds of total.
func spansMost(indexes []int, total int) bool {
	return len(indexes) > leastSteps && 3*(indexes[len(indexes)-1]-indexes[0]) >= 2*total
}

// evenlySpaced reports whether the indexes cover most of total, with nearly all
// of their gaps close to the usual one.
func evenlySpaced(indexes []int, total int) bool {
	if !spansMost(indexes, total) {
		return false
	}
	between := gaps(indexes)
	slices.Sort(between)
	outliers := len(between) / 8
	return 2*between[len(between)-1-outliers] <= 3*between[outliers]
}
