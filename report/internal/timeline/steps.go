package timeline

import (
	"cmp"
	"slices"

	"github.com/gpumem/gpumem/snapshot"
)

// One kind of buffer in quorum must agree on the steps. Among many, a few do by chance.
const quorum = 5

// findSteps returns the indexes at which the buffers repeat themselves, or nil. No event
// marks a step, so it looks for kinds of buffer that come back at even intervals, and
// takes the number of returns that most kinds agree on.
func findSteps(made []Buffer) []int {
	type kind struct {
		site snapshot.SiteID
		size int64 // stands in for a site that is unknown
	}
	births := map[kind][]int{}
	for i, b := range made {
		k := kind{site: b.Site}
		if b.Site == 0 {
			k.size = b.Size
		}
		births[k] = append(births[k], i)
	}
	votes, example := map[int]int{}, map[int][]int{}
	voters := 0
	for _, indexes := range births {
		if len(indexes) > leastSteps {
			voters++
		}
		for _, starts := range [...][]int{bursts(indexes), indexes} {
			if n := len(starts); evenlySpaced(starts, len(made)) {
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

func gaps(indexes []int) (gaps []int) {
	for i := 1; i < len(indexes); i++ {
		gaps = append(gaps, indexes[i]-indexes[i-1])
	}
	return gaps
}

// bursts returns the first of each run of indexes, as when every layer of a model
// makes a buffer in each step.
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

// evenlySpaced reports whether the indexes cover most of total, with nearly all
// of their gaps close to the usual one.
func evenlySpaced(indexes []int, total int) bool {
	if len(indexes) <= leastSteps || 3*(indexes[len(indexes)-1]-indexes[0]) < 2*total {
		return false
	}
	between := gaps(indexes)
	slices.Sort(between)
	outliers := len(between) / 8
	return 2*between[len(between)-1-outliers] <= 3*between[outliers]
}
