package heap

import (
	"context"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// A fleeting stream that has been destroyed can leave memory behind that only a wait for the
// whole device sets free. A server with a stream for each request would slowly fill the device.

// abandoned is what such streams have left since the whole device last caught up with them.
type abandoned struct {
	streams, bytes int64
	last           timeline.Fence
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
	if st.abandoned.last.Passed() {
		st.abandoned = abandoned{}
	}
	if a := st.abandoned; bytes > 0 {
		st.abandoned = abandoned{a.streams + 1, a.bytes + bytes, st.heap.Device.Whole().Now()}
	}
}

// reclaimAbandoned waits on the host, which breaks no capture, once many streams have left some
// memory or a few have left much. It drops the heap's lock meanwhile.
func (st *State) reclaimAbandoned() error {
	const many, few, parts = 64, 4, 256
	a := st.abandoned
	if a.last.Passed() || a.streams < many && (a.streams < few || a.bytes < st.heap.Device.Total/parts) {
		return nil
	}
	return st.Await(context.Background(), a.last)
}
