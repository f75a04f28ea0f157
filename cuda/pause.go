package cuda

import (
	"context"
	"math/rand/v2"
	"runtime"
	"time"
)

const (
	// spinTime is long enough for a model's decoding step, which should not end late.
	spinTime = 20 * time.Millisecond
	// Later, a nap is a small share of the time spent so far.
	napShare, longestNap = 256, time.Millisecond
)

func (*driver) Pause(_ context.Context, _ Event, waited time.Duration) error {
	if waited < spinTime {
		// Yielding wakes another thread, which is too slow to do at every query.
		if rand.N(32) == 0 {
			runtime.Gosched()
		}
	} else {
		nap(min(waited/napShare, longestNap))
	}
	return nil
}
