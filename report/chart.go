package report

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/blame"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/report/internal/naming"
	"github.com/gpumem/gpumem/report/internal/timeline"
	"github.com/gpumem/gpumem/snapshot"
)

// chart is all the data that the page's script needs to draw a timeline, and any moment of it. Every name,
// group, order and mark is decided here in Go. The script only adds up the buffers that are live in each column
// of pixels.
type chart struct {
	// Last is the moment of the snapshot, and Start is the moment that is selected when the page opens.
	Last, Start int
	// Columns is the bulk data. For each moment it has live, reserved and time. For each buffer it has born, life,
	// size, the address in two halves, and site, pool, stream and sizeClass. The last four are indexes into the
	// lists below and the lists of the groupings.
	Columns        columns
	Sites          []chartSite
	Pools, Streams []string
	Groupings      []grouping
	// Grouping is the index of the grouping that is shown when the page opens.
	Grouping int
	Calls    []callNode
	Marks    []mark
	// Top is the height of the whole chart, and Limit is 0 if there is none.
	Top, Limit   int64
	LimitName    string
	ShowReserved bool
}

type chartSite struct {
	Name string
	// Stack indexes the page's stacks. Call is the index in chart.Calls of the site's innermost call.
	Stack, Call int
	Estimated   bool `json:",omitempty"`
}

// callNode is a box of the flame graph. In chart.Calls the root is first, and parents come before their
// children.
type callNode struct {
	Parent int
	Name   string
}

// mark is a moment that stands out, or for a capture the moments up to End.
type mark struct {
	Kind, Text  string
	Moment, End int
	// Size, Site and Stack are those of a failed request.
	Site  string `json:",omitempty"`
	Size  int64  `json:",omitempty"`
	Stack int    `json:",omitempty"`
}

func (d *device) chart(stacks *stackTable) (*chart, error) {
	t, history := d.timeline, d.part.History
	c := &chart{Last: t.Last(), Start: timeline.Peak(t.Live), Marks: []mark{}, ShowReserved: !d.narrowed()}
	c.Columns.add("live", len(t.Live), func(m int) int64 { return t.Live[m] })
	c.Columns.add("reserved", len(t.Live), func(m int) int64 { return t.Reserved[m] })
	c.Columns.add("time", len(t.Live), func(m int) int64 {
		if m == 0 {
			return 0
		}
		return history[m-1].Time - history[0].Time
	})
	d.addMarks(c, stacks)
	d.addBuffers(c, stacks)
	d.scale(c)
	return c, c.Columns.pack()
}

func (d *device) addBuffers(c *chart, stacks *stackTable) {
	buffers := d.timeline.Buffers
	add := func(name string, value func(timeline.Buffer) int64) {
		c.Columns.add(name, len(buffers), func(i int) int64 { return value(buffers[i]) })
	}
	add("born", func(b timeline.Buffer) int64 { return int64(b.Born) })
	add("life", func(b timeline.Buffer) int64 { return int64(b.Died - b.Born) })
	add("size", func(b timeline.Buffer) int64 { return b.Size })
	add("addrHigh", func(b timeline.Buffer) int64 { return int64(b.Addr >> 32) }) // JavaScript rounds past 2^53
	add("addrLow", func(b timeline.Buffer) int64 { return int64(uint32(b.Addr)) })

	sites := addKey(c, "site", buffers, func(b timeline.Buffer) snapshot.SiteID { return b.Site })
	inPools := addKey(c, "pool", buffers, func(b timeline.Buffer) pools.ID { return b.Pool })
	sizes := addKey(c, "sizeClass", buffers, func(b timeline.Buffer) int64 { return b.Size })
	for _, id := range addKey(c, "stream", buffers, func(b timeline.Buffer) snapshot.StreamID { return b.Stream }).values {
		c.Streams = append(c.Streams, id.String())
	}
	for _, id := range inPools.values {
		c.Pools = append(c.Pools, d.poolTitle(id))
	}
	var calls numbering[callNode]
	calls.of(callNode{-1, "all"})
	for _, id := range sites.values {
		site := d.whole.Site(id)
		c.Sites = append(c.Sites, chartSite{d.places.Name(d.placeOf[id]), stacks.Add(site), d.callOf(id, &calls), site.Estimated})
	}
	c.Calls = calls.values

	c.Groupings = []grouping{
		sites.grouping("site", func(id snapshot.SiteID) string { return d.places.Name(d.placeOf[id]) }),
		sites.grouping("label", func(id snapshot.SiteID) string { return cmp.Or(naming.Shortened(d.whole.Site(id).Label), "no label") }),
		inPools.grouping("pool", func(id pools.ID) string { return "pool " + d.poolTitle(id) }),
		sizes.grouping("size", sizeGroup),
	}
	if !d.sitesTell {
		c.Grouping = len(c.Groupings) - 1
	}
}

// callOf adds a site's calls to the flame graph, and returns the innermost.
func (d *device) callOf(id snapshot.SiteID, calls *numbering[callNode]) (node int) {
	path := d.places.Outline(d.whole.Site(id))
	for _, call := range path {
		node = calls.of(callNode{node, call})
	}
	if label := d.whole.Site(id).Label; label != "" || len(path) == 0 {
		node = calls.of(callNode{node, cmp.Or(naming.Shortened(label), d.places.Name(naming.Unknown))})
	}
	return node
}

func (d *device) addMarks(c *chart, stacks *stackTable) {
	if c.Last == 0 {
		return
	}
	for i, moment := range d.trend.Steps {
		text := "end of step " + count(i+1)
		if len(d.part.Steps) == 0 { // the step was inferred from a buffer that each step makes, so its end is unknown
			text = "step " + count(i+1)
		}
		c.Marks = append(c.Marks, mark{Kind: "step", Text: text, Moment: moment, End: moment})
	}
	c.Marks = append(c.Marks, mark{Kind: "peak", Text: "peak " + Size(d.timeline.Live[c.Start]), Moment: c.Start, End: c.Start})
	open := map[uint64]int{} // from a graph to its mark
	for i, e := range d.part.History {
		switch moment := i + 1; e.Action {
		case snapshot.BeginCapture:
			open[e.Addr] = len(c.Marks)
			c.Marks = append(c.Marks, mark{Kind: "capture", Text: fmt.Sprintf("capture of graph %d into pool %s", e.Addr, d.poolTitle(e.Pool)), Moment: moment, End: c.Last})
		case snapshot.EndCapture:
			if at, known := open[e.Addr]; known {
				c.Marks[at].End = moment
			}
		case snapshot.OutOfMemory:
			site := d.whole.Site(e.Site)
			c.Start = moment
			c.Marks = append(c.Marks, mark{
				Kind: "failure", Text: "failed: " + Size(e.Size), Moment: moment, End: moment, Size: e.Size, Site: d.siteName(site), Stack: stacks.Add(site),
			})
		}
	}
	// PyTorch does not record captures. But it allocates from a private pool only during a capture, so mark those
	// allocations.
	for _, b := range d.timeline.Buffers {
		if pool, _ := d.whole.FindPool(b.Pool); pool.Torch == nil || pool.Kind != snapshot.GraphPool || b.Born == 0 {
			clear(open)
		} else if at, known := open[uint64(b.Pool)]; known {
			c.Marks[at].End = b.Born
		} else {
			open[uint64(b.Pool)] = len(c.Marks)
			c.Marks = append(c.Marks, mark{Kind: "capture", Text: "capture into pool " + poolTitle(pool), Moment: b.Born, End: b.Born})
		}
	}
}

// scale sets the chart's limit line and its height. The height includes the limit and a failed request, unless
// they would dwarf the rest.
func (d *device) scale(c *chart) {
	t, f := d.timeline, d.part.LatestFailure()
	var s blame.Shortage
	if f != nil && f.Bound != snapshot.PoolLimit {
		s = d.shortage(f)
	}
	switch device := d.whole.Device; {
	case d.narrowed() && len(d.part.Pools) > 0 && d.part.Pools[0].Limit > 0:
		c.Limit, c.LimitName = d.part.Pools[0].Limit, "the pool's limit"
	case s.Others > 0:
		c.Limit, c.LimitName = s.Ceiling-s.Others, "limit less outside"
	case s.Ceiling > 0:
		c.Limit, c.LimitName = s.Ceiling, "limit"
	case device.Limit > 0:
		c.Limit, c.LimitName = device.Limit, "limit"
	default:
		c.Limit, c.LimitName = device.Total, "device"
	}
	used := max(slices.Max(t.Live), 1)
	if c.ShowReserved {
		used = max(used, slices.Max(t.Reserved))
	}
	c.Top = used
	if c.Limit/3 <= used && (f != nil || c.Limit/3*2 <= used) {
		c.Top = max(used, c.Limit)
	}
	if moment, inHistory := d.failureMoment(); inHistory && f.Size/3 <= used {
		c.Top = max(c.Top, t.Live[moment]+f.Size)
	}
}
