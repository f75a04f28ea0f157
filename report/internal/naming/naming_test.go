package naming

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/snapshot"
)

// site takes frames as "function@file", innermost first. All are on line 1.
func site(frames ...string) (s snapshot.Site) {
	for _, frame := range frames {
		function, file, _ := strings.Cut(frame, "@")
		s.Frames = append(s.Frames, snapshot.Frame{Function: function, File: file, Line: 1})
	}
	return s
}

func TestSiteIsNamedByItsMostTellingFrame(t *testing.T) {
	allocator := []string{"torch::unwind::unwind()@??", "c10::cuda::CUDACachingAllocator::malloc(unsigned long)@a.cpp", "at::detail::empty_cuda(c10::ArrayRef<long>)@??"}
	const engine, module = "torch::autograd::Engine::thread_main(std::shared_ptr<torch::autograd::GraphTask> const&)@??", "_call_impl@/v/site-packages/torch/nn/module.py"
	for want, frames := range map[string][]string{
		"step (train.py:1)":                          {module, "_PyEval_EvalFrameDefault@??", "step@/home/a/torch/train.py", "<module>@main.py"},
		"step (train.py:1), in forward (gpt.py:1)":   {module, "forward@/v/site-packages/models/gpt.py", `step@C:\work\train.py`},
		"main.run (run.go:1), in lib.New (lib.go:1)": {"example.com/lib.New@example.com/lib@v1.2.0/lib.go", "main.run@app/run.go"},
		"_call_impl (module.py:1)":                   {module},
		"backward: MulBackward0": {
			"at::native::mul(at::Tensor const&)@??",
			"torch::autograd::generated::MulBackward0::apply(std::vector<at::Tensor, std::allocator<at::Tensor> >&&)@??", engine,
		},
		"backward: adding gradients":          {"torch::autograd::InputBuffer::add(unsigned long, at::Tensor&&)@??", engine},
		"engine::Cache::grow":                 {"std::pair<int, int> engine::(anonymous namespace)::Cache<float, std::function<void (int)> >::grow(int) const@??", "__clone@??"},
		"model.(*Layer).Forward (layer.go:1)": {"example.com/app/model.(*Layer).Forward@/src/model/layer.go", "runtime.goexit@/go/asm_amd64.s"},
	} {
		table := NewTable()
		if !strings.HasSuffix(want, ".go:1)") {
			frames = slices.Concat(allocator, frames)
		}
		if got := table.Name(table.Add(site(frames...))); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestCallersOfOneHelperAreToldApart(t *testing.T) {
	table := NewTable()
	var ids []ID
	for _, callers := range [][]string{{"keys@a.go", "main@a.go"}, {"values@a.go", "load@a.go", "main@a.go"}, {"values@a.go", "save@a.go", "main@a.go"}} {
		ids = append(ids, table.Add(site(slices.Concat([]string{"helper@a.go", "tensor@a.go"}, callers)...)))
	}
	for i, want := range []string{"keys (a.go:1)", "values (a.go:1), from load (a.go:1)", "values (a.go:1), from save (a.go:1)"} {
		if got := table.Name(ids[i]); got != "helper (a.go:1), from "+want {
			t.Errorf("got %s, want the caller %s", got, want)
		}
	}
}

func TestEveryPlaceHasAShortNameOfItsOwn(t *testing.T) {
	table, names := NewTable(), map[string]bool{}
	for path := range 256 { // every way through eight levels of two callers
		frames := []string{"helper@a.go"}
		for level := range 8 {
			frames = append(frames, fmt.Sprintf("f%d_%d@a.go", level, path>>level&1))
		}
		table.Add(site(frames...))
	}
	for id := range ID(256) {
		if name := table.Name(id + 1); len(name) < 100 {
			names[name] = true
		}
	}
	if len(names) != 256 {
		t.Errorf("256 places have %d short names", len(names))
	}
}

func TestPurpose(t *testing.T) {
	const torch = "/lib/site-packages/torch/"
	for stack, want := range map[string]Role{
		torch + "nn/modules/module.py convert|" + torch + "nn/modules/module.py _apply|train.py main": Weights,
		torch + "distributed/fsdp/_fsdp_collectives.py foreach_all_gather|model.py forward":           Weights,
		"model.go main.loadWeights":                                                     Weights,
		"model.go model.(*Layer).Forward":                                               Activations,
		"loss.py cross_entropy_loss|train.py forward_backward_step":                     Activations,
		"model.py forward|train.py closure|" + torch + "optim/optimizer.py wrapper":     Activations,
		"model.py forward|" + torch + "utils/checkpoint.py recompute_fn":                Recomputed,
		"?? torch::autograd::generated::MmBackward0::apply(std::vector<at::Tensor>&&)":  Gradients,
		"kernels.py backward":                                                           Gradients,
		"mine.py step|" + torch + "optim/optimizer.py wrapper|train.py train_with_loss": Optimizer,
		"adam.go optim.(*Adam).Step":                                                    Optimizer,
		"data.py collate|/optimizer_study/train.py train_step":                          Other,
	} {
		var site snapshot.Site
		for frame := range strings.SplitSeq(stack, "|") {
			file, function, _ := strings.Cut(frame, " ")
			site.Frames = append(site.Frames, snapshot.Frame{File: file, Function: function})
		}
		if got := NewTable().Purpose(site).Role; got != want {
			t.Errorf("%s has the role %d, want %d", stack, got, want)
		}
	}
}
