package heap

import (
	"context"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// A fleeting stream is one that its owner may destroy without telling us. No event can be
// recorded on it afterwards, so the memory that it leaves behind can be reused only after a
// wait for the whole device. A server with a stream for each request would slowly fill the
// device, so this file counts that memory and waits when there is enough.

// abandoned counts the retired fleeting streams, and the bytes that they have left, since the
// last wait for the whole device that covered them.
type abandoned struct {
	streams, bytes int64
	last           timeline.Fence
}

// noteAbandoned counts the retired caches of a fleeting stream that need a wait for the whole
// device, or that may need one when their live buffers are freed.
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

// reclaimAbandoned waits for the whole device once many streams have left some memory, or a few have
// left much. It waits on the host, since that breaks no capture, and drops the heap's lock meanwhile.
func (st *State) reclaimAbandoned() error {
	const many, few, parts = 64, 4, 256
	a := st.abandoned
	if a.last.Passed() || a.streams < many && (a.streams < few || a.bytes < st.heap.Device.Total/parts) {
		return nil
	}
	return st.Await(context.Background(), a.last)
}
