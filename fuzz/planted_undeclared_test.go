package fuzz

// undeclaredBugs harm only streams with undeclared uses. Most treat such a stream as an ordinary
// one at a single place, so that each way out of its cache is put to the test apart.
var undeclaredBugs = []plantedBug{
	// Memory leaves once the work of its own stream has finished.
	{"undeclared-sweep", "internal/donors/sweep.go", "c.After(hole).Passed() {", "c.After(hole).Passed() || !all && c.Line.Undeclared && c.Line.Now().Finished() {"},
	{"undeclared-other-pool", "internal/donors/neighbours.go", "!past.Precedes(c.Line.ForMemory())", "donor.Line != c.Line && !past.Precedes(c.Line.ForMemory())"},
	{"undeclared-borrow-donor", "internal/donors/borrow.go", "err = past.Order(", "if donor.Line.Undeclared {\npast = donor.Line.Now()\n}\nerr = past.Order("},
	{"undeclared-exchange", "internal/place/exchange.go", "_ = past.Insist()", "past = streams.Fence{}"},
	{"undeclared-eviction", "internal/arena/stitched.go", "return freed && ", "if past.Line.IsWhole() {\npast = al.Owner.Arena.Line.Now()\n}\nreturn freed && "},
	{"undeclared-trim", "internal/limits/limits.go", "st.Promised = min(st.Promised, keep)", `st.Promised = min(st.Promised, keep)
		for _, p := range st.Pools {
			p.EachCache(func(c *heap.Cache) {
				if !c.InGraph() && c.Line.Undeclared && c.Line.Now().Finished() {
					c.SetLine(c.Line) // which clears the stamps
				}
			})
		}`},
	{"undeclared-sleep", "internal/sleep/sleep.go", "c.AllWork(&fences)", "fences.Add(c.Line.Now()); c.OtherWork(&fences)"},
	{"undeclared-give-back", "internal/elastic/elastic.go", "c.AllWork(&work)", "work.Add(c.Line.Now()); c.OtherWork(&work)"},
	{"undeclared-foreign-graph", "internal/graph/foreign.go", "f.capture.origin.Line.Undeclared", "false"},
	{"undeclared-lane-donor", "internal/streams/lane.go", "f.Line.Undeclared || ", ""},
	{"undeclared-close", "internal/heap/stream.go", "whole.Line != nil", "whole.Line != nil && false"},

	// Only the taker's stream follows the old work, and a hidden first writer does not.
	{"undeclared-neighbour-taker", "internal/donors/neighbours.go", "past.Precedes(c.Line.ForMemory())", "past.Precedes(c.Line)"},
	{"undeclared-borrow-taker", "internal/donors/borrow.go", "past.Order(c.Line.ForMemory())", "past.Order(c.Line)"},
	{"undeclared-drain", "internal/arena/pending.go", "f.Precedes(a.stamps) || join && f.Join(a.stamps)", "f.Precedes(a.Line) || join && f.Join(a.Line)"},
	{"undeclared-hasten", "internal/arena/pending.go", "n.fences.Order(a.stamps)", "n.fences.Order(a.Line)"},
	{"undeclared-lane-taker", "internal/streams/lane.go", " || later.Undeclared", ""},

	// Poison is written under a hidden user.
	{"undeclared-poison-new", "internal/heap/poison.go", "if c.Line.Undeclared {", "if false {"},
	{"undeclared-poison-freed", "internal/heap/poison.go", " || c.Line.Undeclared", ""},

	// A wait for the device covers what is freed after it, or while it is in progress.
	{"undeclared-wait-covers-later-frees", "internal/streams/whole.go", "epoch := d.whole.Epoch.Inc() - 1", "epoch := d.whole.Epoch.Load()"},
	{"undeclared-sync-covers-later-frees", "internal/streams/whole.go", "other.whole.Epoch.Inc() - 1", "other.whole.Epoch.Load()"},
	{"undeclared-wait-covers-frees-meanwhile", "internal/streams/whole.go", "d.noteWaited(m.context, epoch)", "d.noteWaited(m.context, max(epoch, d.whole.Epoch.Inc()-1))"},

	// A context event breaks a capture.
	{"undeclared-event-in-our-capture", "internal/streams/gate.go", "other.whole.captures > 0 || ", ""},
	{"undeclared-event-in-a-seen-capture", "internal/streams/gate.go", " || other.anyStreamCapturing()", ""},
	{"undeclared-event-with-room-to-spare", "internal/donors/sweep.go", "busy := l.poller.Busy(latest)", "_ = latest.Insist()\nbusy := l.poller.Busy(latest)"},
}
