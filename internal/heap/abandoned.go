package heap

import (
	"cmp"
	"context"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// A fleeting stream that has been destroyed can leave memory behind that only a wait for the
// whole device sets free. A server with a stream for each request would slowly fill the device.

// abandoned is the memory that one such stream has left.
type abandoned struct {
	bytes int64
	after timeline.Fence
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
	if bytes > 0 {
		st.abandoned = append(st.abandoned, abandoned{bytes, st.heap.Device.Whole().Now()})
	}
}

// reclaimAbandoned waits on the host, which breaks no capture, once many streams have left some
// memory or a few have left much. It drops the heap's lock meanwhile.
func (st *State) reclaimAbandoned() error {
	const many, few, parts = 64, 4, 256
	st.abandoned = slices.DeleteFunc(st.abandoned, func(a abandoned) bool { return a.after.Passed() })
	var bytes int64
	for _, a := range st.abandoned {
		bytes += a.bytes
	}
	count := len(st.abandoned)
	if count < many && (count < few || bytes < st.heap.Device.Total/parts) {
		return nil
	}
	err := st.pause(Demand{Context: context.Background()}, timeline.Fences{st.abandoned[count-1].after}, 0)
	return cmp.Or(err, st.heap.Err())
}
