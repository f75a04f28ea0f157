// Package heapprof writes a snapshot as a heap profile for go tool pprof.
package heapprof

import (
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/google/pprof/profile"

	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// The places of a sample's values.
const (
	inuseObjects = iota
	inuseSpace
	reservedSpace
	valueCount
)

// Write writes the device memory of the snapshots as one gzipped profile.
// inuse_space and inuse_objects count the live buffers, and reserved_space every
// physical byte. Samples have the tags device, pool and state, and pool_name and
// label where there is one. If stacks were sampled, the guessed ones have
// "[estimated]" as their outermost frame.
func Write(w io.Writer, snaps ...*snapshot.Snapshot) error {
	b := builder{locations: map[snapshot.Frame]*profile.Location{}}
	b.SampleType = []*profile.ValueType{
		inuseObjects:  {Type: "inuse_objects", Unit: "count"},
		inuseSpace:    {Type: "inuse_space", Unit: "bytes"},
		reservedSpace: {Type: "reserved_space", Unit: "bytes"},
	}
	b.DefaultSampleType = b.SampleType[inuseSpace].Type
	b.PeriodType, b.Period = &profile.ValueType{Type: "space", Unit: "bytes"}, 1
	// Frames are complete, so pprof need not look for a binary.
	b.Mapping = []*profile.Mapping{{ID: 1, File: "gpumem", HasFunctions: true, HasFilenames: true, HasLineNumbers: true}}
	for _, snap := range snaps {
		if err := snap.Validate(); err != nil {
			return fmt.Errorf("device %d: %w", snap.Device.Index, err)
		}
		if !snap.Time.IsZero() {
			b.TimeNanos = snap.Time.UnixNano()
		}
		if snap.StackRate > 1 {
			b.Comments = append(b.Comments, fmt.Sprintf("gpu%d: one stack in %d was sampled, so bytes under [estimated] are estimates", snap.Device.Index, snap.StackRate))
		}
		snap = snap.Estimated().Printable()
		byPool := snap.All().ByPool()
		for _, id := range slices.Sorted(maps.Keys(byPool)) {
			b.addPool(snap, id, byPool[id])
		}
	}
	return b.Write(w)
}

type builder struct {
	profile.Profile
	locations map[snapshot.Frame]*profile.Location
}

func (b *builder) addPool(snap *snapshot.Snapshot, id pools.ID, memory snapshot.Selection) {
	type source struct {
		site  snapshot.SiteID
		state snapshot.State
	}
	pool, _ := snap.FindPool(id)
	values := map[source][]int64{}
	valuesOf := func(s source) []int64 {
		if values[s] == nil {
			values[s] = b.addSample(snap.Device.Index, pool, snap.Site(s.site), s.state).Value
		}
		return values[s]
	}
	for _, h := range memory.Holders() {
		v := valuesOf(source{h.Site, snapshot.Live})
		v[inuseObjects], v[inuseSpace] = int64(h.Buffers), h.Bytes
	}
	for seg := range memory.Segments() {
		for block := range seg.Backed() {
			valuesOf(source{block.Site, block.State})[reservedSpace] += block.Size
		}
	}
}

func (b *builder) addSample(device int, pool snapshot.Pool, site snapshot.Site, state snapshot.State) *profile.Sample {
	// pprof's filters would take a bare number for a range, and a comma for "or".
	pair := pool.Pair()
	sample := &profile.Sample{
		Value: make([]int64, valueCount),
		Label: map[string][]string{"device": {fmt.Sprint("gpu", device)}, "pool": {fmt.Sprintf("%d/%d", pair[0], pair[1])}, "state": {state.String()}},
	}
	for tag, text := range map[string]string{"pool_name": pool.Name, "label": site.Label} {
		if text != "" {
			sample.Label[tag] = []string{text}
		}
	}
	frames := site.Frames
	if state != snapshot.Live {
		frames = append([]snapshot.Frame{{Function: "[" + state.String() + "]"}}, frames...)
	} else if len(frames) == 0 {
		frames = []snapshot.Frame{{Function: "[" + site.String() + "]"}}
	}
	if site.Estimated {
		frames = append(slices.Clip(frames), snapshot.Frame{Function: "[estimated]"})
	}
	for _, frame := range frames {
		sample.Location = append(sample.Location, b.location(frame))
	}
	b.Sample = append(b.Sample, sample)
	return sample
}

func (b *builder) location(frame snapshot.Frame) *profile.Location {
	if b.locations[frame] == nil {
		id := uint64(len(b.Location) + 1)
		// With no SystemName, pprof does not take a name such as <module> for C++.
		function := &profile.Function{ID: id, Name: frame.Function, Filename: frame.File}
		location := &profile.Location{ID: id, Mapping: b.Mapping[0], Line: []profile.Line{{Function: function, Line: int64(frame.Line)}}}
		b.Function, b.Location, b.locations[frame] = append(b.Function, function), append(b.Location, location), location
	}
	return b.locations[frame]
}
