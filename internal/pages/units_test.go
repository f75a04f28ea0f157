package pages_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/internal/pages"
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

			var without, whole flags
			for unit, in := range model {
				slot := unit / pages.UnitsPerPage
				_, count := model.runsIn(pages.SlotRun(slot))
				without[unit], whole[unit] = in && !models[1-i][unit], count == pages.UnitsPerPage
				if set.Has(unit) != in || set.HasSlot(slot) != whole[unit] {
					t.Fatalf("unit %d: Has is %t and HasSlot %t in %x", unit, set.Has(unit), set.HasSlot(slot), set)
				}
			}
			wantUnits(t, "Without", set.Without(sets[1-i], slices.Clone(sets[1-i])), &without)
			slots := slices.Clone(set)
			slots.KeepWholeSlots()
			wantUnits(t, "KeepWholeSlots", slots, &whole)

			n := 1 + random.IntN(30)
			fits, _ := model.runsIn(pages.Run{End: modelUnits})
			fits = slices.DeleteFunc(fits, func(r pages.Run) bool { return r.Len() < n })
			slices.SortStableFunc(fits, func(a, b pages.Run) int { return a.Len() - b.Len() })
			if got, ok := set.BestFit(n); ok != (len(fits) > 0) || ok && got != fits[0] {
				t.Fatalf("the best fit for %d is %v, among %v", n, got, fits)
			}
		}
	}
}
