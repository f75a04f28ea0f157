package naming

import (
	"regexp"
	"strings"

	"github.com/gpumem/gpumem/snapshot"
)

// Role says which part of a model's work made an allocation, as far as its stack shows.
type Role uint8

// The roles.
const (
	// Other is for a stack that shows none of the roles below, such as one that loads a batch.
	Other Role = iota
	// Weights are made when a model is built, loaded, moved, or gathered from its shards.
	Weights
	// Activations are made by a forward pass or a loss.
	Activations
	// Recomputed activations are made by a forward pass that a backward pass runs again.
	Recomputed
	// Gradients are made by a backward pass.
	Gradients
	// Optimizer is whatever an optimizer makes.
	Optimizer
)

// roleRules give a frame its role. Each pattern is matched against "/path/file function", and the first match
// wins.
var roleRules = []struct {
	role  Role
	frame *regexp.Regexp
}{
	{Gradients, regexp.MustCompile(`[ .](?i:backward)$|/torch/utils/checkpoint\.py (unpack_hook|recompute_fn)$|/torch/nn/parallel/distributed\.py _ddp_init_helper$`)},
	{Activations, regexp.MustCompile(`[ ._][fF]orward$|/torch/nn/functional\.py |/module\.py _call_impl$|\.py (\w+_)?(loss|cross_entropy)(_fn)?$`)},
	{Optimizer, regexp.MustCompile(`/torch/(distributed/)?optim/|(?i:(adam|sgd|optim)[^/]*[ ._]step)$`)},
	{Weights, regexp.MustCompile(`/torch/nn/(modules/\w+\.py (__init__|_apply)|parameter\.py \w+)$|/torch/serialization\.py |/safetensors/|` +
		`(?i:load_?(state_dict|weight|model|checkpoint)\w*)$| from_pretrained$|/fsdp/\S+ \w*(all_gather|shard)\w*$`)},
}

var forwardMethod = regexp.MustCompile(`(^|\.)[fF]orward$`)

func roleOf(f snapshot.Frame, kind Kind) Role {
	if kind == Backward {
		return Gradients
	}
	if kind >= Torch {
		spelled := "/" + strings.ReplaceAll(f.File, `\`, "/") + " " + f.Function
		for _, rule := range roleRules {
			if rule.frame.MatchString(spelled) {
				return rule.role
			}
		}
	}
	return Other
}

// Purpose is what a stack shows about where in a model's work an allocation was made.
type Purpose struct {
	Role Role
	// ModelLine is the current line of the outermost forward method, or empty. A model that loops over its layers
	// calls them all from one such line.
	ModelLine string
	// PyTorch means that the stack has a frame of PyTorch's Python, or of its backward pass.
	PyTorch bool
}

// Purpose works out a site's purpose from its stack. The innermost frame that has a role decides the role,
// since an optimizer may call a closure that runs the model.
func (t *Table) Purpose(site snapshot.Site) (p Purpose) {
	for _, f := range site.Frames {
		c := t.call(f)
		switch {
		case p.Role == Other:
			p.Role = c.role
		case p.Role == Activations && c.role == Gradients:
			p.Role = Recomputed
		}
		// Skip nn.Sequential, in container.py. It calls every layer from one line, so that line tells no part of the
		// model from another.
		if c.role == Activations && forwardMethod.MatchString(f.Function) && !strings.HasSuffix(f.File, "container.py") {
			p.ModelLine = c.text
		}
		p.PyTorch = p.PyTorch || c.kind == Torch || c.kind == Backward
	}
	return p
}
