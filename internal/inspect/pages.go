package inspect

import (
	"slices"

	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/snapshot"
)

// describePages tells each segment where its pages start and end, from which a report
// works out what is stranded.
func (v View) describePages(segments []snapshot.Segment, windows map[snapshot.GraphID]windowShare) {
	boundsOf := map[*pages.Range][]uint64{}
	for i := range segments {
		seg, within := &segments[i], v.Home.Range
		switch {
		case seg.Reserved == 0:
			continue
		case seg.Kind == snapshot.Window:
			within = windows[seg.Graph].Range
		case seg.Kind != snapshot.Mapped:
			continue
		}
		if boundsOf[within] == nil {
			boundsOf[within] = pageBounds(within)
		}
		bounds := boundsOf[within]
		afterFirst, _ := slices.BinarySearch(bounds, seg.Addr+1)
		last, _ := slices.BinarySearch(bounds, seg.Addr+uint64(seg.Size))
		if afterFirst > 0 && last < len(bounds) {
			seg.PageBounds = bounds[afterFirst-1 : last+1 : last+1]
		}
	}
}

// pageBounds returns the addresses at which a range's pages start or end, in order.
func pageBounds(r *pages.Range) (bounds []uint64) {
	for _, b := range r.Bindings(r.Backed) {
		span := r.Span(b.Run())
		bounds = append(bounds, uint64(span.Addr), uint64(span.Addr.Add(span.Size)))
	}
	slices.Sort(bounds) // the driver may have put a later extent at a lower address
	return slices.Compact(bounds)
}
