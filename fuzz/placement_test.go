package fuzz

import (
	"slices"
	"testing"
	"time"

	"github.com/gpumem/gpumem/snapshot"
)

// A footing is what shows of the allocator's choices after a step.
type footing struct {
	snapshot.Tally
	misses, stitches int64
	steps            int
}

// TestPlacementRepeats runs each script on two devices that return different
// addresses. Neither those nor the order of a map may sway the allocator, or the
// ranks of one job would drift apart.
func TestPlacementRepeats(t *testing.T) {
	const quick = 30
	for range 8 { // its sleep fails halfway through waiting for several streams
		placementRepeats(t, 1798871631001469)
	}
	for n, start := uint64(0), time.Now(); *duration == 0 && n < quick || time.Since(start) < *duration; n++ {
		placementRepeats(t, *firstSeed+n)
	}
}

func placementRepeats(t *testing.T, seed uint64) {
	s := decode(generate(seed))
	// Which call a fault hits, and when the pinned cache's goroutine looks, may vary.
	s.steps = slices.DeleteFunc(s.steps, func(st step) bool { return st.op.name == "fail" })
	// The usual addresses will not do. Their upper half is 64 KiB, so beside a size of 64 KiB in a
	// kernel's parameters it reads as an address, and a graph then keeps the buffer that is there.
	s.options = s.options&^noPinnedCache | shuffled
	one := run(t, s, false)
	s.options ^= shuffled | reshuffled
	other := run(t, s, false)
	for i := range min(len(one.footings), len(other.footings)) {
		if one.footings[i] != other.footings[i] {
			one.ran.steps = one.ran.steps[:one.footings[i].steps]
			t.Fatalf("seed %d ends in\n%+v, or with other addresses in\n%+v:\n%v", seed, one.footings[i], other.footings[i], one.ran)
		}
	}
}
