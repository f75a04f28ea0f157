package report

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gpumem/gpumem/report/internal/naming"
	"github.com/gpumem/gpumem/report/internal/timeline"
)

// A use is something that a model needs memory for, such as weights, with advice on how to need less.
type use struct{ name, advice string }

const fewerActivations = "use a smaller batch or shorter sequences with gradient accumulation, activation checkpointing, or autocast; for inference, torch.inference_mode()"

var (
	weights              = use{"weights", "load them in a narrower type, quantize them, or shard them with FSDP"}
	gradients            = use{"gradients", "call zero_grad(set_to_none=True) before the forward pass, freeze the weights that need no training, or shard them with FSDP"}
	optimizerState       = use{"optimizer state", "use an 8-bit or factored optimizer, train fewer weights, or shard it with ZeroRedundancyOptimizer or FSDP"}
	activations          = use{"activations", fewerActivations}
	backwardTemporaries  = use{"temporaries of the backward pass", fewerActivations}
	optimizerTemporaries = use{"temporaries of the optimizer", "give the optimizer fused=True or foreach=False"}
	unknownUse           = use{name: "of no known use"}
)

var useOfRole = [...]use{
	naming.Other: unknownUse, naming.Weights: weights, naming.Activations: activations, naming.Recomputed: activations,
	naming.Gradients: gradients, naming.Optimizer: optimizerState,
}

// uses returns the bytes of each use at a moment, and the uses whose bytes are partly a guess.
func (d *device) uses(moment int) (bytes map[use]int64, guessed map[use]bool) {
	bytes, gradientsOfSize := d.toldUses(moment)
	guessed, older := map[use]bool{}, map[int64]int{}
	// If the stacks show the weights being made, recording began before the model was built. Buffers without a
	// stack are then not weights, so do not guess.
	if bytes[weights] > 0 {
		clear(gradientsOfSize)
	}
	// Buffers from before the history have no stacks, so guess their use from their sizes. Each gradient has a
	// weight of the same size, and any further buffers of that size are probably the optimizer's state for that
	// weight.
	for b := range d.timeline.At(moment) {
		if !untold(b) {
			continue
		}
		u := unknownUse
		if older[b.Size]++; older[b.Size] <= gradientsOfSize[b.Size] {
			u = weights
		} else if older[b.Size] <= (1+mostStates)*gradientsOfSize[b.Size] {
			u = optimizerState
		}
		bytes[u], guessed[u] = bytes[u]+b.Size, u != unknownUse
	}
	return bytes, guessed
}

// untold reports whether a buffer is older than the history and has no stack.
func untold(b timeline.Buffer) bool { return b.Born == 0 && b.Site == 0 }

// toldUses adds up, by use, the buffers that are live at a moment and are not untold. It also counts, by size,
// the gradients that the latest backward pass leaves live.
func (d *device) toldUses(moment int) (bytes map[use]int64, gradientsOfSize map[int64]int) {
	bytes, gradientsOfSize = map[use]int64{}, map[int64]int{}
	maybeWeight := map[int64]bool{} // by size
	for _, b := range d.timeline.Buffers {
		if role := d.origins[b.Site].Role; untold(b) || role == naming.Weights || role == naming.Other {
			maybeWeight[b.Size] = true
		}
	}
	// The loop goes backwards in time. backwardEnd is the last allocation of the backward pass that the loop is
	// in, and latestEnd is that of the latest backward pass. optimizerEnd is the first allocation after the
	// optimizer step that the loop is in. A buffer that dies before the end of its pass or step is a temporary.
	backwardEnd, latestEnd, optimizerEnd := 0, 0, d.timeline.Last()+1
	for _, b := range slices.Backward(d.timeline.Buffers) {
		role := d.origins[b.Site].Role
		u := useOfRole[role]
		switch role {
		case naming.Gradients:
			backwardEnd, latestEnd = max(backwardEnd, b.Born), max(latestEnd, b.Born)
		case naming.Activations, naming.Optimizer:
			backwardEnd = 0
		}
		switch {
		case untold(b):
			continue
		case u == optimizerState && b.Died < optimizerEnd:
			u = optimizerTemporaries
		case u == gradients && b.Died < backwardEnd:
			u = backwardTemporaries
		case u == gradients && b.Site == 0 && !maybeWeight[b.Size]: // no weight has this size; it may be a cuBLAS workspace
			u = unknownUse
		case u == gradients && backwardEnd == latestEnd:
			gradientsOfSize[b.Size]++
		}
		if role != naming.Optimizer {
			optimizerEnd = b.Born
		}
		if b.Born <= moment && moment < b.Died {
			bytes[u] += b.Size
		}
	}
	return bytes, gradientsOfSize
}

// mostStates is the most buffers that an optimizer keeps for one weight: Adam has two, and AMSGrad three.
const mostStates = 3

// addUses adds to the verdict what a PyTorch program's memory was used for at a moment, as far as the stacks
// show. It returns advice on how to shrink the largest use, or "" if that use is unknown.
func (d *device) addUses(v *verdict, moment int) (advice string) {
	if !d.runsPyTorch {
		return ""
	}
	bytes, guessed := d.uses(moment)
	if bytes[unknownUse] == d.timeline.Live[moment] {
		return ""
	}
	ranked := slices.SortedFunc(maps.Keys(bytes), func(a, b use) int {
		return cmp.Or(cmp.Compare(bytes[b], bytes[a]), strings.Compare(a.name, b.name))
	})
	for _, u := range ranked {
		if bytes[u] > d.timeline.Live[moment]/200 {
			v.say("Used for", "%s%s (%s of live) %s", about(guessed[u]), Size(bytes[u]), percent(bytes[u], d.timeline.Live[moment]), u.name)
		}
	}
	if guessed[weights] {
		v.say("Used for", "(~ counts buffers from before the history, which have the sizes of gradients)")
	}
	if largest := ranked[0]; largest != unknownUse {
		return fmt.Sprintf("the largest share is %s, so %s", largest.name, largest.advice)
	}
	return ""
}
