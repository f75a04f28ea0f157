package alloc_test

import (
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

// Other code may begin to capture an adopted stream just after the allocator has
// seen it running. The event that the allocator then records belongs to the capture,
// and asking about it would break that.
func TestCaptureBegunJustBeforeAnEventIsRecorded(t *testing.T) {
	for name, wantMemory := range map[string]func(fixture){
		"trim": func(f fixture) { f.trim(0) },
		"miss": func(f fixture) { f.churn(f.Lease(), 64*MiB) },
	} {
		t.Run(name, func(t *testing.T) {
			f := openSim(t, sim.Config{Lazy: true}, alloc.Config{})
			raw, destroy := f.foreignStream()
			defer destroy()
			s := f.adopt(raw)
			f.churn(s, 64*MiB)

			began := false
			f.sim.SetHook(func(method string) {
				if method == "EventRecord" && !began {
					began = true
					if err := f.sim.StreamBeginCapture(raw, cuda.CaptureRelaxed); err != nil {
						t.Error(err)
					}
				}
			})
			wantMemory(f)
			f.sim.SetHook(nil)

			equal(t, "the capture began", began, true)
			f.inContext(func(d cuda.Driver) error {
				graph, err := d.StreamEndCapture(raw)
				if err != nil {
					return err
				}
				return d.GraphDestroy(graph)
			})
			f.Must(s.Release())
		})
	}
}
