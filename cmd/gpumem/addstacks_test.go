package main

import (
	"slices"
	"testing"

	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/torch"
)

// All events are in one millisecond, and the second piece of the stitched buffer has the address of earlier buffers.
func TestRequestsThatLookAlikeGetTheirOwnStacks(t *testing.T) {
	const first, second, stitched = 1 << 30, 2 << 30, 3 << 30
	event := func(action snapshot.Action, addr uint64, site snapshot.SiteID) snapshot.Event {
		return snapshot.Event{Action: action, Addr: addr, Size: 512, Site: site, Time: 1000}
	}
	whole := []snapshot.Event{
		event(snapshot.Alloc, first, 1), event(snapshot.Free, first, 0), event(snapshot.Alloc, first, 2), event(snapshot.Free, first, 0),
		event(snapshot.Alloc, stitched, 3), event(snapshot.Piece, second, 0), event(snapshot.Piece, first, 0), event(snapshot.OutOfMemory, 0, 4),
	}
	for forgotten, want := range map[int][]snapshot.Event{0: whole, 2: whole[1:], 4: whole[3:]} {
		recorded, own := &snapshot.Snapshot{}, &snapshot.Snapshot{History: slices.Clone(whole)}
		_, steps := torch.View(&snapshot.Snapshot{History: whole[forgotten:]})
		for _, step := range steps {
			if step.Name == "oom" {
				step.Addr = 0 // as the reader leaves it
			}
			if step.Name == "oom" || step.Name == "alloc" {
				recorded.History = append(recorded.History, step.Event)
			}
		}
		for i := range own.History {
			own.History[i].Site = 9
		}
		if addEventSites(own, recorded); !slices.Equal(own.History, want) {
			t.Errorf("with %d events forgotten:\n got %v\nwant %v", forgotten, own.History, want)
		}
	}
}

func TestASpilledBufferKeepsItsLabel(t *testing.T) {
	block := []snapshot.Block{{Addr: 1 << 30, Size: 512, Requested: 512, Site: 1, State: snapshot.Live}}
	own := &snapshot.Snapshot{Sites: []snapshot.Site{{}, {Label: "train.py:7"}}, Segments: []snapshot.Segment{{Kind: snapshot.Spilled, Blocks: block}}}
	addStacks(own, &snapshot.Snapshot{Sites: []snapshot.Site{{}, {Label: "another"}}})
	if got := own.Site(block[0].Site).Label; got != "train.py:7" {
		t.Errorf("its label is %q", got)
	}
}
