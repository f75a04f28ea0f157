package torch

import (
	"slices"

	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/internal/pickle"
)

// history decodes a device's events from last to first, undoing the changes to
// its segments as it goes. An event that names no pool then gets the pool of the
// segment that held its address at the time, not of one that came later.
func (r *reader) history(events []pickle.Value, d *device) {
	segments := newSpans()
	for _, seg := range d.Segments {
		segments.put(span{start: seg.Addr, end: seg.Addr + uint64(seg.Size), pool: seg.Pool})
	}
	for _, dict := range slices.Backward(events) {
		e, pool, wanted := r.event(dict)
		if r.err != nil {
			return
		}
		if !wanted {
			continue
		}
		if given(pool) {
			e.Pool = r.pool(d, r.pair(pool))
		} else if seg, held := segments.around(e.Addr); held && e.Action != snapshot.Release {
			e.Pool = seg.pool
		}
		switch e.Action {
		case snapshot.Reserve:
			segments.cut(spanOf(e), func(_, _ span) {})
		case snapshot.Release:
			segments.put(spanOf(e))
		case snapshot.OutOfMemory:
			if d.freeAtFailure.Kind() == pickle.Missing {
				d.freeAtFailure = r.field(dict, "an event", "device_free")
			}
		}
		if d.History == nil {
			d.History = make([]snapshot.Event, 0, len(events))
		}
		d.History = append(d.History, e)
	}
	slices.Reverse(d.History)
}

// event decodes all of an event but its pool, unless History has no use for it.
func (r *reader) event(dict pickle.Value) (e snapshot.Event, pool pickle.Value, wanted bool) {
	var action, addr, size, stream, at, frames, metadata pickle.Value
	for key, v := range r.fields(dict, "an event") {
		switch string(key) {
		case "action":
			action = v
		case "addr":
			addr = v
		case "size":
			size = v
		case "stream":
			stream = v
		case "time_us":
			at = v
		case "frames":
			frames = v
		case "user_metadata":
			metadata = v
		case "pool_id":
			pool = v
		}
	}
	switch string(r.text(action, "an event's action")) {
	case actionAlloc:
		e.Action, e.Site = snapshot.Alloc, r.site(frames, metadata)
	case actionFreeRequested, "free":
		e.Action = snapshot.Free
	case actionSegmentAlloc, actionSegmentMap:
		e.Action = snapshot.Reserve
	case actionSegmentFree, "segment_unmap":
		e.Action = snapshot.Release
	case actionOutOfMemory:
		e.Action, e.Site = snapshot.OutOfMemory, r.site(frames, metadata)
	default:
		return e, pool, false
	}
	if e.Action != snapshot.OutOfMemory {
		e.Addr = uint64(r.int(addr, "an event's addr"))
	}
	e.Size, e.Time = r.int(size, "an event's size"), r.intOr(at, "an event's time_us", 0)
	e.Stream = snapshot.StreamID(r.intOr(stream, "an event's stream", 0))
	return e, pool, true
}
