package fuzz

// undeclaredBugs harm only streams with undeclared uses. Most treat such a stream as an ordinary
// one at a single place, so that each way out of its cache is put to the test apart.
var undeclaredBugs = []plantedBug{
	// Memory leaves once the work of its own stream has finished.
	{"undeclared-sweep", "internal/heap/sweep.go", "c.After(hole).Passed() {", "c.After(hole).Passed() || !all && c.Line().Undeclared && c.Line().Now().Finished() {"},
	{"undeclared-other-pool", "internal/heap/neighbours.go", "!past.Precedes(c.Line().ForMemory())", "donor.Line() != c.Line() && !past.Precedes(c.Line().ForMemory())"},
	{"undeclared-borrow-donor", "internal/heap/borrow.go", "err = past.Order(", "if donor.Line().Undeclared {\npast = donor.Line().Now()\n}\nerr = past.Order("},
	{"undeclared-exchange", "internal/mem/place/exchange.go", "_ = past.Insist()", "past = timeline.Fence{}"},
	{"undeclared-eviction", "internal/mem/arena/stitched.go", "return freed && ", "if past.Line.IsWhole() {\npast = al.Owner.Arena.Line().Now()\n}\nreturn freed && "},
	{"undeclared-trim", "internal/heap/limits.go", "st.promised = min(st.promised, keep)", `st.promised = min(st.promised, keep)
		for _, p := range st.pools {
			p.EachCache(func(c *Cache) {
				if !c.InGraph() && c.Line().Undeclared && c.Line().Now().Finished() {
					c.SetLine(c.Line()) // which clears the stamps
				}
			})
		}`},
	{"undeclared-sleep", "internal/heap/keepers.go", "c.AllWork(&fences)", "fences.Add(c.Line().Now()); c.OtherWork(&fences, nil)"},
	{"undeclared-event-to-back-again", "internal/elastic/elastic.go", "if fence.NeedsWholeDevice() {", "if false {"},
	{"undeclared-give-back", "internal/elastic/elastic.go", "c.AllWork(&work)", "work.Add(c.Line().Now()); c.OtherWork(&work, nil)"},
	{"undeclared-foreign-graph", "internal/graph/foreign.go", "f.capture.origin.Line.Undeclared", "false"},
	{"undeclared-lane-donor", "internal/stream/timeline/lane.go", "f.Line.Undeclared || ", ""},
	{"undeclared-close", "internal/heap/stream.go", "whole.Line != nil", "whole.Line != nil && false"},

	// Only the taker's stream follows the old work, and a hidden first writer does not.
	{"undeclared-neighbour-taker", "internal/heap/neighbours.go", "past.Precedes(c.Line().ForMemory())", "past.Precedes(c.Line())"},
	{"undeclared-borrow-taker", "internal/heap/borrow.go", "past.Order(c.Line().ForMemory())", "past.Order(c.Line())"},
	{"undeclared-drain", "internal/mem/arena/pending.go", "!f.Precedes(a.stamps) && (!join || !f.Join(a.stamps))", "!f.Precedes(a.line) && (!join || !f.Join(a.line))"},
	{"undeclared-hasten", "internal/mem/arena/pending.go", "n.fences.Order(a.stamps)", "n.fences.Order(a.line)"},
	{"undeclared-lane-taker", "internal/stream/timeline/lane.go", " || later.Undeclared", ""},

	// Poison is written under a hidden user.
	{"undeclared-poison-new", "internal/heap/poison.go", "if c.Line().Undeclared {", "if false {"},
	{"undeclared-poison-freed", "internal/heap/poison.go", " || c.Line().Undeclared", ""},

	// A wait for the device covers what is freed after it, or while it is in progress.
	{"undeclared-wait-covers-later-frees", "internal/stream/timeline/whole.go", "epoch := d.whole.epoch.Inc() - 1", "epoch := d.whole.epoch.Load()"},
	{"undeclared-sync-covers-later-frees", "internal/stream/timeline/whole.go", "other.whole.epoch.Inc() - 1", "other.whole.epoch.Load()"},
	{"undeclared-wait-covers-frees-meanwhile", "internal/stream/timeline/whole.go", "d.noteWaited(m.context, epoch)", "d.noteWaited(m.context, max(epoch, d.whole.epoch.Inc()-1))"},

	// A context event breaks a capture.
	{"undeclared-event-in-our-capture", "internal/stream/timeline/gate.go", "other.whole.captures > 0 || ", ""},
	{"undeclared-event-in-a-seen-capture", "internal/stream/timeline/gate.go", " || other.anyStreamCapturing()", ""},
	{"undeclared-event-with-room-to-spare", "internal/heap/sweep.go", "busy := st.poller.Busy(latest)", "_ = latest.Insist()\nbusy := st.poller.Busy(latest)"},
}
