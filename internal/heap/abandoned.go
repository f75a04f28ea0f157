package heap

import (
	"context"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// A fleeting stream that has been destroyed can leave memory behind that only a wait for the
// whole device sets free. A server with a stream for each request would slowly fill the device.

// abandoned is the memory that such streams have left.
type abandoned struct {
	sizes arena.Waitlist[int64] // the bytes of each stream, until the whole device's work has finished
	bytes int64
	last  timeline.Fence
}

// noteAbandoned counts the memory of a fleeting stream's retired caches that waits for the whole
// device, or may come to.
func (st *State) noteAbandoned(caches []*Cache) {
	var bytes int64
	for _, c := range caches {
		c.Exclusive(func() {
			if c.Counts().Live > 0 || slices.ContainsFunc(c.Holes(nil, c.Grain), func(h arena.Hole) bool { return c.After(h).NeedsWholeDevice() }) {
				bytes += c.Size()
			}
		})
	}
	if a := &st.abandoned; bytes > 0 {
		a.bytes, a.last = a.bytes+bytes, st.heap.Device.Whole().Now()
		a.sizes.Add(bytes, timeline.Fences{a.last})
	}
}

// reclaimAbandoned waits on the host, which breaks no capture, once many streams have left some
// memory or a few have left much. It drops the heap's lock meanwhile.
func (st *State) reclaimAbandoned() error {
	const many, few, parts = 64, 4, 256
	a := &st.abandoned
	for _, bytes := range a.sizes.TakeReady(1, timeline.Fence.Passed) {
		a.bytes -= bytes
	}
	if count := a.sizes.Len(); count < many && (count < few || a.bytes < st.heap.Device.Total/parts) {
		return nil
	}
	return st.Await(context.Background(), a.last)
}
