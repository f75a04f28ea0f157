package pages_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/internal/mem/pages"
)

const modelUnits = 320

// flags is a set of units, one bool each.
type flags [modelUnits]bool

func (f *flags) set(r pages.Run, to bool) {
	for unit := r.Start; unit < r.End; unit++ {
		f[unit] = to
	}
}

func (f *flags) runsIn(r pages.Run) (runs []pages.Run, count int) {
	for unit := r.Start; unit < r.End; unit++ {
		if !f[unit] {
			continue
		}
		if count++; len(runs) == 0 || runs[len(runs)-1].End != unit {
			runs = append(runs, pages.Run{Start: unit})
		}
		runs[len(runs)-1].End = unit + 1
	}
	return runs, count
}

func randomRun(random *rand.Rand) pages.Run {
	start := random.IntN(modelUnits) &^ (1<<random.IntN(7) - 1)
	return pages.Run{Start: start, End: min(modelUnits, start+random.IntN(1+1<<random.IntN(8)))}
}

func wantUnits(t *testing.T, what string, got pages.Units, want *flags) {
	t.Helper()
	runs, count := want.runsIn(pages.Run{End: modelUnits})
	if gotRuns := slices.Collect(got.Runs()); !slices.Equal(gotRuns, runs) || got.Len() != count {
		t.Fatalf("%s: got %d units in %v, want %d in %v", what, got.Len(), gotRuns, count, runs)
	}
}

func TestUnitsFollowAModel(t *testing.T) {
	for seed := range uint64(30) {
		random := rand.New(rand.NewPCG(seed, 0))
		var sets [2]pages.Units
		var models [2]flags
		for range 100 {
			i, r, add := random.IntN(2), randomRun(random), random.IntN(2) == 0
			if models[i].set(r, add); add {
				sets[i].Add(r)
			} else {
				sets[i].Remove(r)
			}
			set, model := sets[i], &models[i]
			wantUnits(t, "the set", set, model)

			r = randomRun(random)
			if runs, count := model.runsIn(r); !slices.Equal(slices.Collect(set.RunsIn(r)), runs) || set.Count(r) != count {
				t.Fatalf("within %v: got %d units in %v, want %v", r, set.Count(r), slices.Collect(set.RunsIn(r)), runs)
			}

			var without flags
			for unit, in := range model {
				without[unit] = in && !models[1-i][unit]
				start, end := unit, unit
				for start > 0 && model[start-1] {
					start--
				}
				for end < modelUnits && model[end] {
					end++
				}
				if set.Has(unit) != in || set.RunStart(unit) != start || set.RunEnd(unit) != end {
					t.Fatalf("unit %d: Has is %t, RunStart %d and RunEnd %d in %x", unit, set.Has(unit), set.RunStart(unit), set.RunEnd(unit), set)
				}
			}
			wantUnits(t, "Without", set.Without(sets[1-i], slices.Clone(sets[1-i])), &without)

			n := 1 + random.IntN(1<<random.IntN(8))
			long, _ := model.runsIn(pages.Run{End: modelUnits})
			long = slices.DeleteFunc(long, func(r pages.Run) bool { return r.Len() < n })
			if got := slices.Collect(set.LongRuns(n)); !slices.Equal(got, long) {
				t.Fatalf("the runs of %d or more are %v, want %v", n, got, long)
			}
		}
	}
}
