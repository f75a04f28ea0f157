package report

import (
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/blame"
	"github.com/gpumem/gpumem/snapshot"
)

func (d *device) shortage(f *snapshot.Failure) blame.Shortage {
	failure := *f
	// The failure's counters do not separate stranded from idle memory. The snapshot's blocks do, so use them if
	// they still show the moment of the failure.
	if memory := d.whole.All(); !d.fromPyTorch() && d.whole.AtFailure() {
		if f.Bound == snapshot.PoolLimit {
			memory = memory.Pool(f.Pool)
		}
		failure.Usage = memory.Usage()
	}
	// PyTorch releases all that it can before it fails, so whatever is still free must be stranded.
	if u := &failure.Usage; d.fromPyTorch() {
		u.Stranded, u.Idle = u.Stranded+u.Idle, 0
	}
	return blame.Of(failure)
}

func (d *device) explainFailure(v *verdict, f *snapshot.Failure) {
	s := d.shortage(f)
	v.Cause, v.Request, v.Limit = s.Cause, f.Size, s.Ceiling
	v.Headline = fmt.Sprintf("Out of memory: a request for %s failed, because %s.", Size(f.Size), s.Because(Size))

	d.addAsker(v, f.Site)
	v.say("Limit", "%s", d.limitOf(s))
	if s.RunPeak > s.Usage.Live+s.Size {
		v.say("Whole run", "needs %s live at its peak, which comes later", Size(s.RunPeak))
	}
	if s.Cause == blame.Fragmentation && s.Ceiling > 0 && s.Spare() > 0 {
		v.say("Room", "live data and the request are %s under the limit", Size(s.Spare()))
	}
	moment, inHistory := d.failureMoment()
	when := d.ago(f.Request)
	if inHistory {
		when = d.when(moment)
	}
	if f.Count > 1 {
		when += fmt.Sprintf("; it is the latest of %s failures", count(f.Count))
	}
	v.say("When", "%s, in pool %s on stream %v", when, d.poolTitle(f.Pool), f.Stream)
	if d.whole.AtFailure() {
		d.addCulprits(v)
	}
	if inHistory || d.whole.AtFailure() {
		d.describeLive(v, "Largest then", moment)
	} else {
		v.say("Since then", "memory has changed, and with no history the rest of this report is of the snapshot's moment")
		d.describeLive(v, "Largest now", moment)
		v.lessLive = "" // that advice is for the snapshot's moment, not the failure's
	}

	v.AccountTitle = fmt.Sprintf("At the failure, %s was reserved from the driver", Size(s.Usage.Reserved))
	if f.Bound == snapshot.PoolLimit {
		v.AccountTitle += " for the pool"
	}
	v.Account = append(amounts(s.Usage), amount{outside, s.Others}, amount{unused, s.Unused})
	d.adviseOnCause(v, s)
	d.adviseOnLimit(v, s)
}

// addCulprits names the blocks that are to blame, if the cause is fragmentation, pending frees or graphs.
func (d *device) addCulprits(v *verdict) {
	reasons := map[blame.Cause][]snapshot.Reason{
		blame.Fragmentation: {snapshot.Neighbor, snapshot.Survivor},
		blame.PendingFrees:  {snapshot.PendingWork},
		blame.Graphs:        {snapshot.HeldByGraph, snapshot.GraphScratch},
	}[v.Cause]
	culprits := slices.DeleteFunc(d.obstacles(), func(o snapshot.Obstacle) bool { return !slices.Contains(reasons, o.Reason) })
	for _, o := range culprits[:min(len(culprits), mostNamed)] {
		site := d.siteOf(o)
		v.add("To blame", site, "%s%s, %s: %s", about(site.Estimated), Size(o.Kept()), reason(o), d.siteName(site))
	}
}

// failureMoment returns the moment of the last failure in the history. If there is none, it returns the
// snapshot's moment.
func (d *device) failureMoment() (moment int, inHistory bool) {
	for i, e := range slices.Backward(d.part.History) {
		if e.Action == snapshot.OutOfMemory {
			return i + 1, true
		}
	}
	return d.timeline.Last(), false
}

func (d *device) limitOf(s blame.Shortage) string {
	switch headroom := d.whole.Device.Total - s.Ceiling; {
	case s.Bound == snapshot.PoolLimit:
		return fmt.Sprintf("%s, the limit of pool %s", Size(s.Ceiling), d.poolTitle(s.Pool))
	case s.Bound == snapshot.AllocatorLimit:
		return Size(s.Ceiling) + ", the allocator's limit"
	case s.Bound == snapshot.DeviceSize && headroom > 0:
		return fmt.Sprintf("%s, the device's memory less %s of headroom", Size(s.Ceiling), Size(headroom))
	case s.Bound == snapshot.DeviceSize:
		return Size(s.Ceiling) + ", the device's memory"
	case s.Ceiling > 0:
		return fmt.Sprintf("%s, which is what was reserved and the %s that the device had free", Size(s.Ceiling), Size(s.DeviceFree))
	case s.DeviceFree >= 0:
		return fmt.Sprintf("the program's own, such as a memory fraction, since the device had %s free. Its size is not recorded", Size(s.DeviceFree))
	}
	return "not recorded"
}
