package report

import (
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/blame"
	"github.com/gpumem/gpumem/report/internal/naming"
	"github.com/gpumem/gpumem/report/internal/timeline"
	"github.com/gpumem/gpumem/snapshot"
)

// verdict is what a report says first: why a request failed, or else what made the peak.
type verdict struct {
	// Cause is empty unless a request failed.
	Cause    blame.Cause
	Headline string
	Facts    []fact
	// Account says where the memory is, or was at the failure.
	AccountTitle string
	Account      []amount
	// Request and Limit are those of the failure. Limit is 0 if it is unknown.
	Request, Limit int64
	Advice         []string
	// lessLive is advice on how this program could keep less memory live. It is empty unless the stacks show what
	// the memory is for.
	lessLive string
}

// fact is one line of a verdict. Its Site, if any, has the stack behind the text.
type fact struct {
	Topic, Text string
	Site        snapshot.Site
}

func (v *verdict) add(topic string, site snapshot.Site, format string, args ...any) {
	v.Facts = append(v.Facts, fact{topic, fmt.Sprintf(format, args...), site})
}

func (v *verdict) say(topic, format string, args ...any) {
	v.add(topic, snapshot.Site{}, format, args...)
}

func (v *verdict) advise(format string, args ...any) {
	v.Advice = append(v.Advice, fmt.Sprintf(format, args...))
}

// askedBy is the topic of the fact that names who made a request.
const askedBy = "Asked by"

// mostNamed bounds the sites that a verdict names for one topic.
const mostNamed = 3

func (d *device) verdict() verdict {
	var v verdict
	if f := d.part.LatestFailure(); f != nil {
		d.explainFailure(&v, f)
	} else {
		d.explainPeak(&v)
	}
	d.addSpilled(&v)
	if d.old != nil {
		v.say("Changed", "%s live and %s reserved, since %s", signed(d.usage.Live-d.old.usage.Live), signed(d.usage.Reserved-d.old.usage.Reserved), d.oldSource())
	}
	for _, g := range d.growing()[:min(len(d.trend.Growing), mostNamed)] {
		v.add("Growing", g.site, "%s: %s", g.rise, g.name)
	}
	if len(d.trend.Growing) > 0 {
		how := d.inPyTorch("find what still refers to those tensors, such as a list of outputs or a sum of losses, and keep item() or detach().cpu() instead", "free those buffers in each step")
		at := len(v.Advice)
		if g := d.trend.Growing[0]; g.To-g.From > slices.Max(d.timeline.Live)/blame.Barely {
			at = 0
		}
		v.Advice = slices.Insert(v.Advice, at, "Memory keeps growing. Unless that is meant, "+how+".")
	}
	if rate := d.whole.StackRate; rate > 1 {
		v.say("Sampled", "one allocation in %s recorded its stack, so sizes marked ~ are estimates", count(rate))
	}
	if unnamed := d.unnamed(); unnamed > d.usage.Live/5 && d.whole.Source == "" {
		how := "start a PyTorch program with gpumem run --report, or in Go set Config.Stacks to alloc.SampledStacks"
		if d.fromPyTorch() {
			how = "call torch.cuda.memory._record_memory_history() when the program starts"
		}
		v.advise("%s of live buffers has no stack or label. To see whose it is, %s.", Size(unnamed), how)
	}
	v.Account = slices.DeleteFunc(v.Account, func(a amount) bool { return a.Bytes <= 0 && a.word != live })
	return v
}

// unnamed returns the live bytes that have no stack or label, and are not known to come from a backward pass.
func (d *device) unnamed() (bytes int64) {
	for b := range d.timeline.At(d.timeline.Last()) {
		if b.Site == 0 && (untold(b) || d.origins[0].Role != naming.Gradients) {
			bytes += b.Size
		}
	}
	return bytes
}

func (d *device) explainPeak(v *verdict) {
	t, peak := d.timeline, d.part.Peak
	most, mostReserved := timeline.Peak(t.Live), timeline.Peak(t.Reserved)
	switch {
	// The allocator's own record of its peak also covers the time before the history, so prefer it if it is
	// higher.
	case peak.Reserved > 0 && (t.Last() == 0 || peak.Reserved > t.Reserved[mostReserved]):
		v.Headline = fmt.Sprintf("Reserved memory peaked at %s, with at most %s live.", Size(peak.Reserved), Size(peak.Live))
		if peak.Size > 0 {
			v.say("Reached", "%s, by a request for %s from pool %s", d.ago(peak.Request), Size(peak.Size), d.poolTitle(peak.Pool))
			d.addAsker(v, peak.Site)
		}
		d.describeLive(v, "Largest now", t.Last())
	case t.Last() == 0:
		v.Headline = fmt.Sprintf("%s is live, in %s reserved. With no history, the peak is unknown.", Size(d.usage.Live), Size(d.usage.Reserved))
		d.describeLive(v, "Largest", 0)
	default:
		v.Headline = fmt.Sprintf("Live memory peaked at %s.", Size(t.Live[most]))
		v.say("When", "%s", d.when(most))
		if !d.narrowed() { // the history does not give reserved bytes by pool
			v.Headline = fmt.Sprintf("Live memory peaked at %s, with %s reserved.", Size(t.Live[most]), Size(t.Reserved[most]))
		}
		if i, found := slices.BinarySearchFunc(t.Buffers, most, func(b timeline.Buffer, m int) int { return b.Born - m }); found && most > 0 {
			site := d.whole.Site(t.Buffers[i].Site)
			v.add("Reached by", site, "a request for %s, %s", Size(t.Buffers[i].Size), d.siteName(site))
		}
		d.describeLive(v, "Largest then", most)
		if !d.narrowed() && t.Reserved[mostReserved] > t.Reserved[most] {
			v.say("Reserved", "peaked at another moment: %s %s", Size(t.Reserved[mostReserved]), d.when(mostReserved))
		}
		if waste := t.Reserved[mostReserved] - t.Live[most]; !d.narrowed() && d.fragmentsSegments() && waste > max(t.Live[most]/4, leastWaste) {
			v.advise("PyTorch reserved %s more than was ever live, which is fragmentation and cache. %s", Size(waste), lessFragmentation)
		}
	}
	v.AccountTitle = fmt.Sprintf("At the snapshot, %s is reserved from the driver", Size(d.usage.Reserved))
	v.Account = amounts(d.usage)
}

// ago says how long before the snapshot a request was made.
func (d *device) ago(r snapshot.Request) string {
	if r.Time.IsZero() || d.whole.Time.IsZero() {
		return "before the snapshot"
	}
	return duration(max(0, d.whole.Time.Sub(r.Time))) + " before the snapshot"
}

func (d *device) addAsker(v *verdict, site snapshot.Site) {
	if site.Label != "" || len(site.Frames) > 0 {
		v.add(askedBy, site, "%s", d.siteName(site))
	}
}

// describeLive says what the memory that was live at a moment was used for, and which sites or sizes held the
// most.
func (d *device) describeLive(v *verdict, topic string, moment int) {
	if v.lessLive = d.addUses(v, moment); v.lessLive != "" && v.Cause == "" {
		v.advise("To need less: %s.", v.lessLive)
	}
	largest := d.bySize
	if d.sitesTell {
		largest = d.bySite
	}
	all := largest(moment)
	for _, s := range all[:min(len(all), mostNamed)] {
		which := ", " + d.siteName(s.site)
		if !d.sitesTell && (s.buffers > 1 || s.site.Label == "") {
			which = " of " + Size(s.largest)
		}
		v.add(topic, s.site, "%s (%s of live) in %s%s", s.size(), percent(s.bytes, d.timeline.Live[moment]), plural(s.buffers, "buffer"), which)
	}
}

// addSpilled says how much has spilled to the host, and names the buffers that are still there.
func (d *device) addSpilled(v *verdict) {
	if peak := d.part.Peak.Host; peak > 0 {
		v.say("Spill", "took up to %s of the host's memory, since the device had no room. Steps that needed it were slow", Size(peak))
	}
	if d.usage.Spilled == 0 {
		return
	}
	holders := d.part.All().Where(func(seg *snapshot.Segment) bool { return seg.Kind == snapshot.Spilled }).Holders()
	for _, h := range holders[:min(len(holders), mostNamed)] {
		site := d.whole.Site(h.Site)
		v.add("On the host", site, "%s of %s, %s", Size(h.Requested), plural(h.Buffers, "buffer"), d.siteName(site))
	}
	v.advise("%s has spilled to the host, and slows each step that uses it. Once the device has room, allocate it again, or sleep and wake.", Size(d.usage.Spilled))
}
