package elastic_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
)

func TestAUnitHasMemoryWhileAnyOfItsBytesIsBacked(t *testing.T) {
	const rows, rowSize = 200, 100_000
	r, random := simRig(t, alloc.Config{}), rand.New(rand.NewPCG(1, 2))
	backed := make([]bool, rows)
	for range 2000 {
		start, back := random.Int64N(rows), random.IntN(3) == 0
		count := random.Int64N(min(rows-start, 40) + 1)
		if back {
			r.Must(r.e.Back(r.s, start*rowSize, count*rowSize))
		} else {
			r.Must(r.e.GiveBack(start*rowSize, count*rowSize))
		}
		copy(backed[start:], slices.Repeat([]bool{back}, int(count)))
		units := map[int64]bool{}
		for row := range int64(rows) {
			if backed[row] {
				units[row*rowSize/unit], units[((row+1)*rowSize-1)/unit] = true, true
			}
		}
		if got, want := r.e.Backed(), int64(len(units))*unit; got != want {
			t.Fatalf("%d bytes have memory, want %d", got, want)
		}
	}
	r.CheckBooks()
}

// PyTorch's programs wait for streams, and may never wait for the whole device.
func TestASlidingWindowWithUndeclaredUsesDoesNotGrow(t *testing.T) {
	const window = 100
	r := simRig(t, alloc.Config{})
	s := r.Lease(alloc.UndeclaredUses())
	e := r.elastic(s.AllocElastic(gib))
	r.Must(e.Back(s, 0, window*unit))
	for first := range int64(300) {
		r.Must(e.GiveBack(first*unit, unit))
		r.Must(e.Back(s, (first+window)*unit, unit))
		r.Fill(s, r.view(e, first+window, 1), 1)
	}
	testalloc.Equal(t, "the most units that were reserved", r.Stats().PeakReserved/unit, window)
}
