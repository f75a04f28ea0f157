package heap

import (
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// describePages tells each segment where its pages start and end, from which a report
// works out what is stranded.
func (st *State) describePages(all []snapshot.Segment, windows map[snapshot.GraphID]windowShare) {
	var bounds []uint64 // one slice for all segments, to save an allocation for each
	for i := range all {
		seg, within := &all[i], st.home.Range
		switch {
		case seg.Reserved == 0:
			continue
		case seg.Kind == snapshot.Window:
			within = windows[seg.Graph].Range
		case seg.Kind != snapshot.Mapped:
			continue
		}
		first, span := len(bounds), segments.Span{Addr: cuda.DevicePtr(seg.Addr), Size: seg.Size}
		var page segments.Span
		for b := range within.Under(span) {
			page = within.Span(b.Run())
			bounds = append(bounds, uint64(page.Addr))
		}
		if page.End() >= span.End() {
			bounds = append(bounds, uint64(page.End()))
			seg.PageBounds = slices.Clip(bounds[first:])
		}
	}
}
