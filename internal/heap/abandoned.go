package heap

import (
	"context"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// A fleeting stream that has been destroyed can leave memory behind that only a wait for the
// whole device sets free. A server with a stream for each request would slowly fill the device.

// mostAbandoned is how many such streams may gather before a miss waits for the device.
const mostAbandoned = 64

// needsWholeDevice reports whether a retired cache has such memory, or may come to.
func (c *Cache) needsWholeDevice() (needs bool) {
	c.Exclusive(func() {
		needs = c.Live > 0 || slices.ContainsFunc(c.Holes(nil, c.Grain), func(h arena.Hole) bool { return c.After(h).NeedsWholeDevice() })
	})
	return needs
}

// reclaimAbandoned waits on the host, which breaks no capture, if too many have gathered. It
// drops the heap's lock meanwhile.
func (st *State) reclaimAbandoned() (err error) {
	if st.abandoned = slices.DeleteFunc(st.abandoned, timeline.Fence.Passed); len(st.abandoned) < mostAbandoned {
		return nil
	}
	latest := st.abandoned[len(st.abandoned)-1]
	st.Unlocked(func() { err = latest.Wait(context.Background()) })
	if err == nil {
		err = st.heap.Err()
	}
	return err
}
