package segments_test

import (
	"fmt"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// Which pool does a faulting address belong to?
func ExampleIndex() {
	snap := snapshot.Snapshot{Segments: []snapshot.Segment{
		{Addr: 0x7000_0000, Size: 2 << 20, Pool: 0, Stream: 1},
		{Addr: 0x7100_0000, Size: 16 << 20, Pool: 3, Stream: 2},
	}}
	index := segments.NewIndex[snapshot.StreamID]()
	for _, s := range snap.Segments {
		span := segments.Span{Addr: cuda.DevicePtr(s.Addr), Size: s.Size}
		index.Insert(&segments.Segment[snapshot.StreamID]{Span: span, Pool: s.Pool, Owner: s.Stream})
	}
	found := index.Find(0x7100_4000)
	fmt.Println("pool", found.Pool, "on stream", found.Owner)
	// Output: pool 3 on stream 2
}
