package alloc_test

import (
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

func TestSnapshotAfterCloseCouldNotWait(t *testing.T) {
	d := sim.New(sim.Config{})
	a, err := alloc.Open(alloc.Config{Driver: d})
	wantError(t, "open", err, nil)
	s, err := a.Stream(t.Context())
	wantError(t, "lease", err, nil)
	b, err := s.Alloc(MiB)
	wantError(t, "allocate", err, nil)
	wantError(t, "free", b.Free(), nil)
	d.Fail(sim.Failure{Method: "EventQuery", Persist: true})
	d.Fail(sim.Failure{Method: "StreamSynchronize", Persist: true})
	wantError(t, "close", a.Close(), cuda.ErrUnknown)
	snap := a.Snapshot()
	wantError(t, "validate the snapshot", snap.Validate(), nil)
	equal(t, "bytes that stay reserved", snap.All().Reserved(), a.Stats().Reserved)
}
