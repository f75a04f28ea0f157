package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/report/internal/naming"
	"github.com/gpumem/gpumem/snapshot"
)

// stateTables returns the tables that describe the snapshot's moment, except those of the live buffers.
func (d *device) stateTables(rows int) []table {
	tables := []table{d.poolTable(), d.obstacleTable(rows)}
	if len(d.part.Graphs) > 0 {
		tables = append(tables, d.graphTable(rows))
	}
	return append(tables, d.outsideTable(rows))
}

// poolTable has a column for each kind of memory that any pool has.
func (d *device) poolTable() table {
	host := d.part.Host().Usage()
	figures := func(u snapshot.Usage) []amount {
		return slices.Concat([]amount{{reserved, u.Reserved}}, amounts(u), []amount{{asleep, u.Asleep}, {spilled, u.Spilled}})
	}
	columns := []string{"Pool", "Kind"}
	var words []word
	for _, a := range figures(d.usage.Plus(host)) {
		if a.Bytes > 0 || a.word == reserved || a.word == live {
			columns, words = append(columns, ">"+strings.ToUpper(a.Name[:1])+a.Name[1:]), append(words, a.word)
		}
	}
	t := newTable("pools", "Pools", append(columns, "Use count")...)
	t.Words = words
	add := func(name, kind string, u snapshot.Usage, uses string) {
		cells := []string{name, kind}
		for _, a := range figures(u) {
			if slices.Contains(words, a.word) {
				cells = append(cells, Size(a.Bytes))
			}
		}
		t.add(append(cells, uses)...)
	}
	listed := d.part.Pools
	if len(listed) > pageRows {
		listed = first(&t, d.poolsBySize(), pageRows, "pool", d.reservedBy)
	}
	for _, pool := range listed {
		add(poolTitle(pool), poolKind(pool), d.byPool[pool.ID], useCount(pool))
	}
	if len(d.part.Pools) != 1 {
		add("total", "", d.usage, "")
	}
	if len(d.part.HostSegments) > 0 {
		add("host", "pinned", host, "")
	}
	if limit := d.whole.Device.Limit; limit > 0 {
		t.note("The allocator may reserve up to %s.", Size(limit))
	}
	return t
}

func (d *device) reservedBy(p snapshot.Pool) int64 { return d.byPool[p.ID].Reserved }

// poolsBySize returns the pools, largest first.
func (d *device) poolsBySize() []snapshot.Pool {
	return slices.SortedStableFunc(slices.Values(d.part.Pools), func(a, b snapshot.Pool) int { return cmp.Compare(d.reservedBy(b), d.reservedBy(a)) })
}

func poolKind(pool snapshot.Pool) string {
	kind := pool.Kind.String()
	if pool.ID == pools.Default {
		kind = "default"
	} else if pool.Torch != nil {
		kind = "private"
	}
	if pool.Asleep {
		kind += ", asleep"
	}
	if pool.Limit > 0 {
		kind += ", limit " + Size(pool.Limit)
	}
	return kind
}

func useCount(pool snapshot.Pool) string {
	switch {
	case pool.ID == pools.Default:
		return "always open"
	case pool.Torch != nil:
		return "unknown"
	case pool.Closed():
		return "0 (closed)"
	}
	return fmt.Sprintf("%d (%s, %s, %s)", pool.UseCount(), plural(pool.Handles, "handle"), plural(pool.Captures, "capture"), plural(pool.Graphs, "graph"))
}

// liveTables has the live buffers by site and, where sites say little, by size.
func (d *device) liveTables(rows int) []table {
	fill := func(t table, noun string, all []share) table {
		for _, s := range first(&t, all, rows, noun, func(s share) int64 { return s.bytes }) {
			t.addSite(s.site, s.size(), about(s.estimated)+count(s.buffers), s.name)
		}
		if len(all) == 0 {
			t.note("No buffer is live.")
		}
		return t
	}
	now := d.timeline.Last()
	tables := []table{fill(newTable("sites", "Live memory by site", ">Live", ">Buffers", "Site"), "site", d.bySite(now))}
	if !d.sitesTell && d.usage.Live > 0 {
		tables = append(tables, fill(newTable("sizes", "Live memory by size", ">Live", ">Buffers", "Size"), "size", d.bySize(now)))
	}
	return tables
}

func origin(g snapshot.Graph) snapshot.Site {
	site := snapshot.Site{Label: g.Name}
	if g.Origin != (snapshot.Frame{}) {
		site.Frames = []snapshot.Frame{g.Origin}
	}
	return site
}

func (d *device) graphTable(rows int) table {
	t := newTable("graphs", "Graphs", ">Graph", "Pool", "State", ">Shared", ">Private", ">Buffers", ">Launches", "Began at")
	// Open captures come first, so that a stuck one is never cut off.
	rank := func(g snapshot.Graph) int64 {
		if g.Capturing {
			return 1 << 62
		}
		return g.Shared + g.Private
	}
	graphs := slices.Clone(d.part.Graphs)
	slices.SortStableFunc(graphs, func(a, b snapshot.Graph) int { return cmp.Compare(rank(b), rank(a)) })
	graphs = first(&t, graphs, rows, "graph", func(g snapshot.Graph) int64 { return g.Private })
	if len(t.Notes) > 0 {
		t.Notes[0] += " That is their private pages."
	}
	for _, g := range graphs {
		state := "ready"
		if g.Capturing {
			state = "capturing for " + d.whole.Time.Sub(g.Began).Round(time.Millisecond).String()
		}
		if g.Overdue {
			state += ", overdue"
		}
		t.addSite(origin(g), fmt.Sprint(g.ID), d.poolTitle(g.Pool), state, Size(g.Shared), Size(g.Private), count(g.Holds), count(g.Launches), d.siteName(origin(g)))
	}
	t.note("Shared pages are scratch that all graphs of a pool use, and private ones have a graph's outputs. Buffers counts those that it keeps from reuse.")
	return t
}

// processes returns the users of the device, largest first.
func (d *device) processes() []snapshot.Process {
	return slices.SortedStableFunc(slices.Values(d.whole.Device.Processes), func(a, b snapshot.Process) int { return cmp.Compare(b.Bytes, a.Bytes) })
}

func (d *device) outsideTable(rows int) table {
	t := newTable("outside", "Outside the allocator", ">Using", ">PID", "Process")
	t.Words = []word{outside}
	device := d.whole.Device
	for _, p := range first(&t, d.processes(), rows, "process", func(p snapshot.Process) int64 { return p.Bytes }) {
		t.add(Size(p.Bytes), fmt.Sprint(p.PID), naming.Shortened(p.Name))
	}
	if bytes := max(0, device.Total-device.Free-d.whole.All().Reserved()); device.Total > 0 {
		t.note("%s of the device's %s is in use outside the allocator, and %s is unused.", Size(bytes), Size(device.Total), Size(device.Free))
	} else {
		t.note("How much is in use outside the allocator is unknown.")
	}
	if len(device.Processes) > 0 {
		t.note("A process's figure is all that it uses, with any allocator in it.")
	} else if device.Processes == nil {
		t.note("Which processes use the device is unknown: the snapshot was taken without NVML.")
	}
	return t
}
