package main

import (
	"slices"

	"github.com/gpumem/gpumem/report"
	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/snapfile"
	"github.com/gpumem/gpumem/snapshot/snapjson"
)

// addStacksCmd joins two snapshots of one Python process. gpumem's own has the limits, the
// failure, the graphs and stitched buffers as wholes, but only PyTorch's has Python's stacks.
type addStacksCmd struct {
	Stacks string `placeholder:"PICKLE" help:"PyTorch's snapshot, taken just after gpumem's."`
	Source string `help:"Which run and which moment this is."`
	HTML   bool   `help:"Write the report page instead of JSON."`
	File   string `arg:"" help:"gpumem's snapshot."`
	Out    string `arg:""`
}

func (c *addStacksCmd) Run(*console) error {
	snaps, err := snapfile.Open(c.File)
	var recorded []*snapshot.Snapshot
	if err == nil && c.Stacks != "" {
		recorded, err = snapfile.Open(c.Stacks)
	}
	if err != nil {
		return err
	}
	for _, own := range snaps {
		own.Source = c.Source
		dropStacks(own)
		if i := slices.IndexFunc(recorded, func(s *snapshot.Snapshot) bool { return s.Device.Index == own.Device.Index }); i >= 0 {
			addStacks(own, recorded[i])
		}
	}
	if c.HTML {
		return snapfile.Save(c.Out, report.Options{}.HTML, snaps...)
	}
	return snapfile.Save(c.Out, snapjson.Write, snaps...)
}

// dropStacks removes gpumem's own stacks, which show only the Go behind the C interface.
func dropStacks(own *snapshot.Snapshot) {
	own.Peak.Site.Frames = nil
	if own.Failure != nil {
		own.Failure.Site.Frames = nil
	}
	for i := range own.Sites {
		own.Sites[i].Frames = nil
	}
}

func addStacks(own, recorded *snapshot.Snapshot) {
	// PyTorch's sites keep their numbers. gpumem's own have only labels left, on pinned and spilled memory, which PyTorch does not see.
	sites := slices.Clone(recorded.Sites)
	spilled := slices.DeleteFunc(slices.Clone(own.Segments), func(seg snapshot.Segment) bool { return seg.Kind != snapshot.Spilled })
	for _, seg := range slices.Concat(own.HostSegments, spilled) {
		for i, b := range seg.Blocks {
			seg.Blocks[i].Site, sites = snapshot.SiteID(len(sites)), append(sites, own.Site(b.Site))
		}
	}
	own.Sites = sites
	addBlockSites(own, recorded)
	addEventSites(own, recorded)
	if f := recorded.LatestFailure(); f != nil && own.Failure != nil && f.Size == own.Failure.Size {
		own.Failure.Site = f.Site
	}
}

// addBlockSites matches blocks by their size too, since other threads may have run between the two snapshots.
func addBlockSites(own, recorded *snapshot.Snapshot) {
	type place struct {
		addr      uint64
		requested int64
	}
	sites := map[place]snapshot.SiteID{}
	for b := range recorded.All().Buffers() {
		sites[place{b.Addr, b.Requested}] = b.Site
	}
	for _, seg := range own.Segments {
		for i, b := range seg.Blocks {
			if seg.Kind != snapshot.Spilled {
				seg.Blocks[i].Site = sites[place{b.Addr, b.Requested}]
			}
		}
	}
}

// addEventSites gives each request its stack, and drops the start of the history if PyTorch has forgotten it.
func addEventSites(own, recorded *snapshot.Snapshot) {
	type request struct {
		action snapshot.Action
		time   int64
		addr   uint64
	}
	// Times are to the millisecond, so several requests may look alike. They are in the same order in both.
	sites := map[request][]snapshot.SiteID{}
	for _, e := range recorded.History {
		if key := (request{e.Action, e.Time, e.Addr}); e.Action == snapshot.Alloc || e.Action == snapshot.OutOfMemory {
			sites[key] = append(sites[key], e.Site)
		}
	}
	// Either history may have lost its start, so they are matched from the end.
	var pieces []uint64 // of the request at hand, which PyTorch sees in place of a stitched buffer
	for i, e := range slices.Backward(own.History) {
		own.History[i].Site = 0
		if e.Action == snapshot.Piece {
			pieces = append(pieces, e.Addr)
		}
		if e.Action != snapshot.Alloc && e.Action != snapshot.OutOfMemory {
			continue
		}
		later, found := own.History[i+1+len(pieces):], false
		if len(pieces) == 0 {
			pieces = append(pieces, e.Addr)
		}
		for _, addr := range pieces {
			key := request{e.Action, e.Time, addr}
			if last := len(sites[key]) - 1; last >= 0 {
				own.History[i].Site, sites[key], found = sites[key][last], sites[key][:last], true
			}
		}
		if pieces = pieces[:0]; !found && len(recorded.History) > 0 && e.Time <= recorded.History[0].Time {
			own.History = later
			return
		}
	}
}
