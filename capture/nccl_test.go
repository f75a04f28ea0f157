package capture_test

import (
	"cmp"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
)

const allReduce = "_Z40ncclDevKernel_AllReduce_Sum_bf16_RING_LL24ncclDevKernelArgsStorageILm4096EE"

func TestNCCLKernelsNeedPagesThatNeverChange(t *testing.T) {
	plain, ordered, sleepable := alloc.PlainSegments(), capture.CallerOrdered(), alloc.Sleepable()
	type options = []alloc.PoolOption
	for name, test := range map[string]struct {
		variable, kernel string
		graphs, input    options
		blamed           string // the pool that the error names, if there is one
	}{
		"unset":                   {blamed: "graphs"},
		"another kernel":          {kernel: "gemm"},
		"off":                     {variable: "0", input: options{sleepable}},
		"on":                      {variable: "1"},
		"on, and a sleepy input":  {variable: "1", input: options{sleepable}, blamed: "input"},
		"plain":                   {graphs: options{plain}},
		"plain, and sleepy input": {graphs: options{plain}, input: options{sleepable}, blamed: "input"},
		"ordered":                 {graphs: options{ordered}},
		"ordered and sleepy":      {graphs: options{ordered, sleepable}, blamed: "graphs"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("NCCL_GRAPH_REGISTER", test.variable)
			each(t, onSim, func(r *rig) {
				pool, err := capture.NewPool(r.Allocator, "graphs", test.graphs...)
				r.Must(err)
				defer r.close(pool)
				input, err := r.eagerPool("input", test.input...).Alloc(r.s, MiB)
				r.Must(err)
				f, err := capture.Announce(r.s, pool)
				r.Must(err)
				remember(r, &r.closers, f.Close)
				err = f.End(r.rawCapture(r.s, func() {
					r.On(r.s, input)
					r.do(r.s, func(raw cuda.Stream) error { return r.Device.Sim.EnqueueNamed(raw, cmp.Or(test.kernel, allReduce)) })
				}).graph)
				if test.blamed == "" {
					r.Must(err)
					return
				}
				r.wantError("End", err, alloc.ErrUnsupported)
				if err != nil && (!strings.Contains(err.Error(), "NCCL_GRAPH_REGISTER=0") || !strings.Contains(err.Error(), `"`+test.blamed+`"`)) {
					r.tb.Errorf("the error does not say what to set, or name pool %q: %v", test.blamed, err)
				}
			})
		})
	}
}

func TestNCCLKernelInAnEarlyPieceFailsTheCapture(t *testing.T) {
	t.Setenv("NCCL_GRAPH_REGISTER", "")
	each(t, onSim, func(r *rig) {
		r.wantError("Run", errorOf(r.try(r.s, r.pool, func(c *capture.Scope) error {
			r.do(r.s, func(raw cuda.Stream) error { return r.Device.Sim.EnqueueNamed(raw, "ncclDevKernel_Generic") })
			return c.Eager(nil)
		})), alloc.ErrUnsupported)
	})
}

func TestNCCLKernelsRefuseElasticBuffers(t *testing.T) {
	for variable, want := range map[string]error{"1": alloc.ErrUnsupported, "0": nil} {
		t.Setenv("NCCL_GRAPH_REGISTER", variable)
		each(t, onSim, func(r *rig) {
			cache, err := r.s.AllocElastic(8 * MiB)
			r.Must(err)
			r.Must(cache.Grow(r.s, 2*MiB))
			f, err := capture.Announce(r.s, r.pool)
			r.Must(err)
			remember(r, &r.closers, f.Close)
			r.wantError("End", f.End(r.rawCapture(r.s, func() {
				r.On(r.s, cache.Buffer())
				r.do(r.s, func(raw cuda.Stream) error { return r.Device.Sim.EnqueueNamed(raw, allReduce) })
			}).graph), want)
			r.Must(cache.Free())
		})
	}
}
