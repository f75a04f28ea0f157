package report

import (
	"cmp"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/report/internal/naming"
	"github.com/gpumem/gpumem/report/internal/timeline"
	"github.com/gpumem/gpumem/snapshot"
)

// device is one snapshot, analysed once for the text, the JSON and the page. Its strings have been made
// printable, and where stacks were sampled, the missing ones have been estimated.
type device struct {
	selected
	file     string
	byPool   map[pools.ID]snapshot.Usage
	usage    snapshot.Usage
	timeline *timeline.Timeline
	trend    timeline.Trend
	// places names the sites. The old device shares the table, so a site has the same name in both.
	places  *naming.Table
	placeOf map[snapshot.SiteID]naming.ID
	// sitesTell is set if grouping buffers by site says more than grouping them by size and pool.
	sitesTell bool
	origins   timeline.Origins
	// runsPyTorch is set for a snapshot that PyTorch wrote, and for a gpumem snapshot that has PyTorch's stacks.
	runsPyTorch bool
	old         *device // the snapshot to compare with, or nil
}

func newDevice(o Options, now selected, before *selected) *device {
	d := measure(now, o.File, naming.NewTable())
	if before != nil {
		d.old = measure(*before, o.OldFile, d.places)
	}
	d.sitesTell = d.judgeSites()
	d.readOrigins()
	d.trend = d.timeline.Trend(d.part.Steps, d.origins)
	return d
}

// readOrigins works out each site's place and purpose, and whether the program runs PyTorch.
func (d *device) readOrigins() {
	d.origins = make(timeline.Origins, len(d.whole.Sites)+1)
	buffers := map[naming.ID]int{}
	for _, b := range d.timeline.Buffers {
		buffers[d.placeOf[b.Site]]++
	}
	for id, place := range d.placeOf {
		// A label that only one buffer has, such as its line in a trace, is no use for grouping, so it gets no place.
		if site := d.whole.Site(id); len(site.Frames) > 0 || buffers[place] > 1 {
			d.origins[id] = timeline.Origin{Place: place, Purpose: d.places.Purpose(site)}
			d.runsPyTorch = d.runsPyTorch || d.origins[id].PyTorch
		}
	}
	d.runsPyTorch = d.runsPyTorch || d.fromPyTorch()
	// PyTorch runs the backward pass on its own thread, which has no Python stack. So if the forward pass was
	// recorded with stacks, allocations without a stack must come from the backward pass.
	if slices.ContainsFunc(d.whole.History, func(e snapshot.Event) bool {
		origin := d.origins[e.Site]
		return e.Action == snapshot.Alloc && origin.PyTorch && origin.Role == naming.Activations
	}) {
		d.origins[0].Role = naming.Gradients
	}
}

func measure(s selected, file string, places *naming.Table) *device {
	d := &device{
		selected: s, file: snapshot.Printable(file), byPool: s.memory.UsageByPool(), timeline: timeline.Of(s.part),
		places: places, placeOf: map[snapshot.SiteID]naming.ID{},
	}
	for _, u := range d.byPool {
		d.usage = d.usage.Plus(u)
	}
	// Adding a site can change the names of others, so add every site in use before asking for any name.
	used := make([]bool, len(s.whole.Sites)+1)
	for _, b := range d.timeline.Buffers {
		used[b.Site] = true
	}
	for b := range s.whole.All().Buffers() {
		used[b.Site] = true
	}
	for _, e := range s.part.History {
		used[e.Site] = used[e.Site] || e.Action == snapshot.OutOfMemory
	}
	for id, isUsed := range used {
		if isUsed {
			d.placeOf[snapshot.SiteID(id)] = places.Add(s.whole.Site(snapshot.SiteID(id)))
		}
	}
	places.Add(s.part.Peak.Site)
	if f := s.part.LatestFailure(); f != nil {
		places.Add(f.Site)
	}
	for _, g := range s.whole.Graphs {
		places.Add(origin(g))
	}
	return d
}

func (d *device) siteName(site snapshot.Site) string { return d.places.Name(d.places.Add(site)) }

func (d *device) fromPyTorch() bool {
	return slices.ContainsFunc(d.whole.Pools, func(p snapshot.Pool) bool { return p.Torch != nil })
}

// share is the total of the buffers that have one place, or one size.
type share struct {
	name    string
	site    snapshot.Site // that of the largest buffer
	bytes   int64
	buffers int
	// estimated is set if some of the buffers are counted here only because their stack was guessed.
	estimated bool
	largest   int64
}

func (s share) size() string { return about(s.estimated) + Size(s.bytes) }

// shares adds buffers up by a key, and returns the largest sum first.
func shares[K comparable](d *device, buffers iter.Seq[timeline.Buffer], keyOf func(timeline.Buffer) K, name func(K) string) []share {
	byKey := map[K]share{}
	for b := range buffers {
		key, site := keyOf(b), d.whole.Site(b.Site)
		s := byKey[key]
		if s.buffers == 0 {
			s.name = name(key)
		}
		if b.Size >= s.largest {
			s.site, s.largest = site, b.Size
		}
		s.bytes, s.buffers, s.estimated = s.bytes+b.Size, s.buffers+1, s.estimated || site.Estimated
		byKey[key] = s
	}
	return slices.SortedFunc(maps.Values(byKey), func(a, b share) int { return cmp.Or(cmp.Compare(b.bytes, a.bytes), cmp.Compare(a.name, b.name)) })
}

func (d *device) bySite(moment int) []share {
	return shares(d, d.timeline.At(moment), func(b timeline.Buffer) naming.ID { return d.placeOf[b.Site] }, d.places.Name)
}

func (d *device) bySize(moment int) []share {
	all := shares(d, d.timeline.At(moment), func(b timeline.Buffer) int64 { return b.Size }, sizeGroup)
	for i := range all {
		all[i].estimated = false
	}
	return all
}

func sizeGroup(size int64) string { return "buffers of " + Size(size) }

// judgeSites reports whether sites are worth grouping by. They are if any buffer has a stack. With labels
// alone, they are not if nearly every buffer has a different label, as in a replay, and those labels are many
// or leave most buffers out.
func (d *device) judgeSites() bool {
	labelled := 0
	for _, b := range d.timeline.Buffers {
		if len(d.whole.Site(b.Site).Frames) > 0 {
			return true
		}
		if b.Site != 0 {
			labelled++
		}
	}
	fewPlaces := len(d.placeOf) <= chartLayers && (d.whole.Source == "" || 2*labelled > len(d.timeline.Buffers))
	return labelled > 0 && (fewPlaces || labelled > 2*len(d.placeOf))
}

func poolTitle(pool snapshot.Pool) string {
	id := fmt.Sprint(uint64(pool.ID))
	if pool.Torch != nil {
		id = pool.Torch.String()
	}
	if pool.Name == "" || pool.Name == "pool "+id {
		return id
	}
	return id + " (" + naming.Shortened(pool.Name) + ")"
}

func (d *device) poolTitle(id pools.ID) string {
	pool, _ := d.whole.FindPool(id)
	return poolTitle(pool)
}

func (d *device) title() string {
	title := fmt.Sprintf("Device %d", d.whole.Device.Index)
	if name := d.whole.Device.Name; name != "" {
		title += ": " + naming.Shortened(name)
	}
	if d.narrowed() && len(d.part.Pools) > 0 {
		title += ", pool " + poolTitle(d.part.Pools[0])
	}
	return title
}

// source says which file and which moment the snapshot is.
func (d *device) source() string {
	parts := []string{d.file, d.whole.Source, clock(d.whole.Time)}
	return strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), "; ")
}

// when names a moment of a history that is not empty.
func (d *device) when(moment int) string {
	history := d.part.History
	if moment == 0 {
		return "before the history's first event"
	}
	elapsed := time.Duration(history[moment-1].Time-history[0].Time) * time.Microsecond
	when := fmt.Sprintf("at event %s of %s", count(moment), count(len(history)))
	if elapsed > 0 {
		when += " (" + duration(elapsed) + " in)"
	}
	return when
}
