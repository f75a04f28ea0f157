package alloc_test

import (
	"context"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
)

// In a pipelined server, some goroutine is always waiting for the stream.
func TestEventsAreReusedWhileSomeoneWaits(t *testing.T) {
	f := openSim(t, sim.Config{Lazy: true}, alloc.Config{})
	s := f.Lease()
	f.churn(s, KiB)
	first := f.record(s)
	resume := f.pauseIn("EventSynchronize", func() error { return first.Wait(context.Background()) })
	for range 500 {
		f.Must(f.record(s).Wait(context.Background()))
	}
	f.Must(resume())
	atMost(t, "events created", f.sim.Calls("EventCreate"), 4)
}
