// Package naming gives call sites short names that tell them apart.
package naming

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/gpumem/gpumem/snapshot"
)

// Kind says whose code a frame is in.
type Kind uint8

// The kinds of frame, from the least to the most informative about who wanted a buffer.
const (
	// Plumbing is an allocator, dispatcher, interpreter or runtime.
	Plumbing Kind = iota
	// Native is any other compiled code that is not Go.
	Native
	// Torch is PyTorch's own Python.
	Torch
	// Backward is an operator that PyTorch's autograd runs. It has a thread of its
	// own, so its stack has no frame of the user's.
	Backward
	// Library is an installed Python package or a Go module.
	Library
	// User is the program's own Go or Python.
	User
)

var (
	plumbing = regexp.MustCompile(`^(_*Py|_+(libc|clone|start)|start_thread|clone3?$|pthread_|std::|c10::|gpumem|torch::(unwind|CapturedTraceback|cuda::)|` +
		`at::(detail|_ops|TensorIterator|empty|native::empty|meta)|torch::autograd::(Engine|Node|python|VariableType|THP))|^$`)
	backward = regexp.MustCompile(`^torch::autograd::(?:generated::)?(\w*Backward\w*|AccumulateGrad|CopySlices|PyNode|CppNode)::apply$`)
	// The engine's own work, between two operators.
	engineWork = map[string]string{
		"torch::autograd::InputBuffer::add":           "backward: adding gradients",
		"torch::autograd::InputMetadata::reduce_grad": "backward: reducing a gradient",
	}
)

// Describe returns whose code a frame is in, and its function without a C++
// signature's return type, template arguments and parameters.
func Describe(f snapshot.Frame) (kind Kind, function string) {
	file := "/" + strings.ReplaceAll(f.File, `\`, "/")
	switch {
	case strings.HasPrefix(f.Function, "runtime."), strings.HasPrefix(file, "/<frozen"):
		return Plumbing, f.Function
	case strings.HasSuffix(file, ".go") && strings.Contains(file, "@v"): // a module's folder has its version
		return Library, f.Function
	case strings.HasSuffix(file, ".go"):
		return User, f.Function
	case !strings.HasSuffix(file, ".py") && !strings.HasPrefix(file, "/<"):
		return describeNative(f.Function)
	case strings.HasPrefix(file, "/torch/") || strings.Contains(file, "-packages/torch/") || strings.Contains(file, "torch/torch/"):
		return Torch, f.Function
	case strings.Contains(file, "-packages/") || strings.Contains(file, "/lib/python3"):
		return Library, f.Function
	}
	return User, f.Function
}

func describeNative(function string) (Kind, string) {
	if strings.Contains(function, "::") {
		function = withoutSignature(function)
	}
	switch {
	case backward.MatchString(function) || engineWork[function] != "":
		return Backward, function
	case plumbing.MatchString(function):
		return Plumbing, function
	}
	return Native, function
}

func withoutSignature(function string) string {
	function = strings.NewReplacer("(anonymous namespace)::", "", "operator()", "operator").Replace(function)
	var name strings.Builder
	depth := 0
	for _, r := range function {
		switch {
		case r == '(' && depth == 0:
			return name.String()
		case r == '<' || r == '(':
			depth++
		case r == '>' || r == ')':
			depth--
		case depth != 0:
		case r == ' ': // what came before was the return type
			name.Reset()
		default:
			name.WriteRune(r)
		}
	}
	return name.String()
}

// call is a frame as a name shows it.
type call struct {
	text string
	kind Kind
	role Role
}

func newCall(f snapshot.Frame) call {
	kind, function := Describe(f)
	switch parts := backward.FindStringSubmatch(function); {
	case parts != nil:
		return call{text: "backward: " + parts[1], kind: kind}
	case kind == Backward:
		return call{text: engineWork[function], kind: kind}
	}
	// A Go function starts with its package's whole path.
	path, _, _ := strings.Cut(function, "[")
	function = Shortened(function[strings.LastIndex(path, "/")+1:])
	if f.File == "" || f.File == "??" {
		return call{text: function, kind: kind}
	}
	parts := strings.Split(strings.ReplaceAll(f.File, `\`, "/"), "/")
	return call{text: fmt.Sprintf("%s (%s:%d)", function, Shortened(parts[len(parts)-1]), f.Line), kind: kind}
}

// telling picks a stack's telling calls: those that say something about who wanted a buffer. It also returns
// the index of the call that says most.
func telling(calls []call) (kept []call, lead int) {
	best := Plumbing
	for _, c := range calls {
		best = max(best, c.kind)
	}
	kept = slices.DeleteFunc(calls, func(c call) bool { return c.kind < min(best, Backward) })
	return kept, slices.IndexFunc(kept, func(c call) bool { return c.kind == best })
}

// Shortened keeps one long name from swamping a table.
func Shortened(text string) string {
	const mostRunes = 120
	runes := 0
	for at := range text {
		if runes++; runes > mostRunes {
			return text[:at] + "…"
		}
	}
	return text
}
