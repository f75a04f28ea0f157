package report

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/snapshot"
)

// cause is what was most to blame for a failure.
type cause string

const (
	hugeRequest    cause = "request"
	liveData       cause = "live"
	strandedMemory cause = "stranded"
	pendingFrees   cause = "pending"
	graphs         cause = "graphs"
	otherUsers     cause = "outside"
)

// shortage is the arithmetic of a failure.
type shortage struct {
	snapshot.Failure
	// limit is the bound in bytes, or 0 if unknown. outside is what others had of it,
	// and unused what nobody had.
	limit, outside, unused int64
}

func (d *device) shortage(f *snapshot.Failure) shortage {
	s := shortage{Failure: *f, limit: f.Limit}
	// The allocator's counters do not tell stranded from idle, but its blocks do.
	if memory := d.whole.All(); !d.fromPyTorch() && d.whole.AtFailure() {
		if f.Bound == snapshot.PoolLimit {
			memory = memory.Pool(f.Pool)
		}
		s.Usage = memory.Usage()
	}
	if f.Bound == snapshot.DeviceSize {
		s.outside = max(0, f.Outside)
	} else {
		s.limit = f.Room()
	}
	s.unused = max(0, s.limit-s.outside-s.Usage.Reserved)
	// The allocator keeps idle memory when even that would not make a request fit. If
	// it would have, then the request could not use it, so it was stranded. PyTorch always
	// gives back what it can before it fails.
	if u := &s.Usage; s.Size <= s.unused+u.Idle || d.fromPyTorch() {
		u.Stranded, u.Idle = u.Stranded+u.Idle, 0
	}
	return s
}

// barely is a share of memory so small that winning it back only puts a failure off.
const barely = 20

// spare returns what the limit leaves beside the live data and the request. It is
// negative if those alone do not fit.
func (s shortage) spare() int64 {
	return s.limit - s.outside - s.Usage.Live - s.Usage.Padding - s.Size
}

// blame returns the cause, and its bytes.
func (s shortage) blame() (cause, int64) {
	u := s.Usage
	if s.limit > 0 && s.Size > s.limit {
		return hugeRequest, s.limit
	}
	type suspect struct {
		cause cause
		bytes int64
	}
	missing := s.Size - s.unused - u.Idle
	suspects := []suspect{{graphs, u.Held + u.Scratch}, {pendingFrees, u.Pending}, {strandedMemory, u.Stranded}}
	if s.outside > (u.Reserved+s.outside)/barely { // less is the CUDA context, which every program has
		suspects = append(suspects, suspect{otherUsers, s.outside})
	}
	var all int64
	for _, each := range suspects {
		all += each.bytes
	}
	if all < max(missing, 1) {
		return liveData, u.Live
	}
	worst := slices.MaxFunc(suspects, func(a, b suspect) int { return cmp.Compare(a.bytes, b.bytes) })
	return worst.cause, worst.bytes
}

func (d *device) explainFailure(v *verdict, f *snapshot.Failure) {
	s := d.shortage(f)
	blamed, bytes := s.blame()
	v.Cause, v.Request, v.Limit = blamed, f.Size, s.limit
	v.Headline = fmt.Sprintf("Out of memory: a request for %s failed, because %s.", Size(f.Size), fmt.Sprintf(map[cause]string{
		hugeRequest:    "it is larger than the whole limit of %s",
		liveData:       "%s of live data left no room for it",
		strandedMemory: "of fragmentation: %s was free, but stranded between live buffers",
		pendingFrees:   "%s was pending: freed, but still waiting for other streams",
		graphs:         "graphs kept %s",
		otherUsers:     "%s was in use outside the allocator",
	}[blamed], Size(bytes)))

	d.addAsker(v, f.Site)
	v.say("Limit", "%s", d.limitOf(s))
	if s.RunPeak > s.Usage.Live+s.Size {
		v.say("Whole run", "needs %s live at its peak, which comes later", Size(s.RunPeak))
	}
	if blamed == strandedMemory && s.limit > 0 && s.spare() > 0 {
		v.say("Room", "live data and the request are %s under the limit", Size(s.spare()))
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
		v.lessLive = "" // it is not of the failure's moment
	}

	v.AccountTitle = fmt.Sprintf("At the failure, %s was reserved from the driver", Size(s.Usage.Reserved))
	if f.Bound == snapshot.PoolLimit {
		v.AccountTitle += " for the pool"
	}
	v.Account = append(amounts(s.Usage), amount{outside, s.outside}, amount{unused, s.unused})
	d.adviseOnCause(v, s)
	d.adviseOnLimit(v, s)
}

// addCulprits names the blocks behind a cause that lies inside the allocator.
func (d *device) addCulprits(v *verdict) {
	reasons := map[cause][]snapshot.Reason{
		strandedMemory: {snapshot.Neighbor, snapshot.Survivor},
		pendingFrees:   {snapshot.PendingWork},
		graphs:         {snapshot.HeldByGraph, snapshot.GraphScratch},
	}[v.Cause]
	culprits := slices.DeleteFunc(d.obstacles(), func(o snapshot.Obstacle) bool { return !slices.Contains(reasons, o.Reason) })
	for _, o := range culprits[:min(len(culprits), mostNamed)] {
		site := d.siteOf(o)
		v.add("To blame", site, "%s%s, %s: %s", about(site.Estimated), Size(o.Kept()), reason(o), d.siteName(site))
	}
}

// failureMoment returns the moment of the last failure or, failing that, of the snapshot.
func (d *device) failureMoment() (moment int, inHistory bool) {
	for i, e := range slices.Backward(d.part.History) {
		if e.Action == snapshot.OutOfMemory {
			return i + 1, true
		}
	}
	return d.timeline.Last(), false
}

func (d *device) limitOf(s shortage) string {
	switch headroom := d.whole.Device.Total - s.limit; {
	case s.Bound == snapshot.PoolLimit:
		return fmt.Sprintf("%s, the limit of pool %s", Size(s.limit), d.poolTitle(s.Pool))
	case s.Bound == snapshot.AllocatorLimit:
		return Size(s.limit) + ", the allocator's limit"
	case s.Bound == snapshot.DeviceSize && headroom > 0:
		return fmt.Sprintf("%s, the device's memory less %s of headroom", Size(s.limit), Size(headroom))
	case s.Bound == snapshot.DeviceSize:
		return Size(s.limit) + ", the device's memory"
	case s.limit > 0:
		return fmt.Sprintf("%s, which is what was reserved and the %s that the device had free", Size(s.limit), Size(s.DeviceFree))
	case s.DeviceFree >= 0:
		return fmt.Sprintf("the program's own, such as a memory fraction, since the device had %s free. Its size is not recorded", Size(s.DeviceFree))
	}
	return "not recorded"
}
