package timeline

import (
	"slices"

	"github.com/gpumem/gpumem/report/internal/naming"
	"github.com/gpumem/gpumem/snapshot"
)

// Origin is what a site tells of its buffers.
type Origin struct {
	// Place is naming.Unknown if the site says nothing that several buffers could share.
	Place naming.ID
	naming.Purpose
}

// Origins is indexed by snapshot.SiteID.
type Origins []Origin

// kind is what makes buffers alike: their site or, if that tells nothing, their size.
type kind struct {
	site snapshot.SiteID
	size int64
}

func (o Origins) kindOf(b Buffer) kind {
	if o[b.Site].Place == naming.Unknown {
		return kind{size: b.Size}
	}
	return kind{site: b.Site}
}

// likeness is how far a round of allocations looks like a whole step.
type likeness int

const (
	noStep likeness = iota
	likelyStep
	sureStep
)

// pile is more temporaries than one layer has at once. A training step has those of all layers.
const pile = 64

// judge tells a step from a layer. The round's last buffer is the first of the next round.
//
// A layer that keeps its activations grows just as a step that leaks does, so sizes alone
// seldom tell. What tells is that a step runs the whole model: it goes through several
// layers, or through both passes, or makes buffers outside the model.
func (o Origins) judge(round []Buffer) likeness {
	round, end := round[:len(round)-1], round[len(round)-1].Born
	var has [naming.Optimizer + 1]bool
	lines := map[string]bool{} // of the model, for the buffers that have a place
	for _, b := range round {
		origin := o[b.Site]
		if has[origin.Role] = true; origin.Place != naming.Unknown {
			lines[origin.ModelLine] = true
		}
	}
	forward, training := has[naming.Activations], has[naming.Gradients] || has[naming.Optimizer]
	givenBack, kept := turnover(round, end)
	switch {
	case len(lines) == 1 && !lines[""]: // one line of the model makes the whole round
		return noStep
	case !forward && (training || has[naming.Weights]): // it is within a backward pass, an optimizer's step or loading
		return noStep
	case forward && training, len(lines) == 0 && mostTemporaries(round, end) >= pile:
		return sureStep
	case len(lines) == 0:
		return noStep
	case o.repeatsLayers(round):
		return sureStep
	case has[naming.Other] && givenBack > kept:
		return likelyStep
	}
	return noStep
}

// turnover adds up the buffers that are freed before the moment end, and the others.
func turnover(round []Buffer, end int) (givenBack, kept float64) {
	for _, b := range round {
		if b.Died < end {
			givenBack += float64(b.Size)
		} else {
			kept += float64(b.Size)
		}
	}
	return givenBack, kept
}

// mostTemporaries returns how many of the buffers that are freed before end are live at once.
func mostTemporaries(round []Buffer, end int) (most int) {
	var births, deaths []int
	for _, b := range round {
		if b.Died < end {
			births, deaths = append(births, b.Born), append(deaths, b.Died)
		}
	}
	slices.Sort(deaths)
	for i, born := range births {
		dead, _ := slices.BinarySearch(deaths, born)
		most = max(most, i+1-dead)
	}
	return most
}

// repeatsLayers reports whether most of a round's buffers are of kinds to which it
// returns three times or more.
func (o Origins) repeatsLayers(round []Buffer) bool {
	returns, repeated := map[kind]int{}, 0
	for i, b := range round {
		if i == 0 || o.kindOf(b) != o.kindOf(round[i-1]) {
			returns[o.kindOf(b)]++
		}
	}
	for _, b := range round {
		if returns[o.kindOf(b)] >= 3 {
			repeated++
		}
	}
	return 2*repeated > len(round)
}
