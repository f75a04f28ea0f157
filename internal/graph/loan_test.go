package graph_test

import (
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
)

// A loan forgets freed buffers as it goes, and must not lose a live one when it does.
func TestLongLoanFreesAllThatIsLeft(t *testing.T) {
	f := testalloc.OpenParts(t, sim.Config{}, alloc.Config{})
	pool, err := capture.NewPool(f.Allocator, "graphs")
	f.Must(err)
	s := f.Lease()
	f.Must(pool.Lend(s, func(*capture.Lent) error {
		for i := range 1000 {
			if b := f.Alloc(s, 1024); i%10 != 0 {
				f.Free(b)
			}
		}
		testalloc.Equal(t, "live in the loan", f.Stats().Live, 100*1024)
		return nil
	}))
	testalloc.Equal(t, "live after it", f.Stats().Live, 0)
	f.Must(pool.Close())
}
