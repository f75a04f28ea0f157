package timeline

import (
	"slices"

	"github.com/gpumem/gpumem/report/internal/naming"
	"github.com/gpumem/gpumem/snapshot"
)

// A round is the allocations from one repeat of a pattern to the next. This file judges whether a round is a
// whole step of the program, or only a part of one, such as a layer of the model.

// Origin is what a site shows about where its buffers come from.
type Origin struct {
	// Place is naming.Unknown if the site says nothing that several buffers could share.
	Place naming.ID
	naming.Purpose
}

// Origins is indexed by snapshot.SiteID.
type Origins []Origin

// kind identifies buffers that are alike. They have the same site or, if the site has no place, the same size.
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

// likeness is how much a round looks like a whole step.
type likeness int

const (
	noStep likeness = iota
	likelyStep
	sureStep
)

// pile is a number of live temporaries that no single layer reaches. A training step does reach it, since it
// keeps the temporaries of all layers at once.
const pile = 64

// judge decides whether a round is a whole step or only a layer. The last buffer in round is the first of the
// next round.
//
// Sizes alone seldom decide, since a layer that keeps its activations grows just as a step that leaks does. The
// difference is that a step runs the whole model: it goes through several layers, or through both the forward
// and the backward pass, or makes buffers outside the model.
func (o Origins) judge(round []Buffer) likeness {
	round, end := round[:len(round)-1], round[len(round)-1].Born
	var has [naming.Optimizer + 1]bool
	lines := map[string]bool{} // the ModelLine of each buffer that has a place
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
	case !forward && (training || has[naming.Weights]): // the round lies within a backward pass, an optimizer's step or loading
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

// turnover returns the bytes of the buffers that are freed before the moment end, and the bytes of the others.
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

// mostTemporaries returns the most temporaries that are live at once. A temporary is a buffer that is freed
// before end.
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

// repeatsLayers reports whether a round seems to go through several similar layers. It does if most of its
// buffers are of kinds that appear in three or more separate runs.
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
