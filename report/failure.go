package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/gpumem/gpumem/report/internal/naming"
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

// torchRounding is the most that PyTorch adds to a request when it asks the driver.
const torchRounding = 20 << 20

func (d *device) shortage(f *snapshot.Failure) shortage {
	s := shortage{Failure: *f, limit: f.Limit}
	// The allocator's counters do not tell stranded from idle, but its blocks do.
	if memory := d.whole.All(); !d.fromPyTorch() && d.whole.AtFailure() {
		if f.Bound == snapshot.PoolLimit {
			memory = memory.Pool(f.Pool)
		}
		s.Usage = memory.Usage()
	}
	switch {
	case f.Bound == snapshot.DeviceSize:
		s.outside = max(0, f.Outside)
	case f.Bound == snapshot.UnknownBound && f.DeviceFree >= 0 && f.DeviceFree-torchRounding < f.Size:
		s.limit = f.Usage.Reserved + f.DeviceFree
	}
	s.unused = max(0, s.limit-s.outside-s.Usage.Reserved)
	// The allocator keeps idle memory when even that would not make a request fit. If
	// it would have, then the request could not use it, so it was stranded.
	if u := &s.Usage; s.Size <= s.unused+u.Idle {
		u.Stranded, u.Idle = u.Stranded+u.Idle, 0
	}
	return s
}

// barely is the share of memory below which what is not live is not to blame: winning
// it back would only put the failure off.
const barely = 20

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
	suspects := []suspect{{graphs, u.Held + u.Scratch}, {pendingFrees, u.Pending}, {otherUsers, s.outside}, {strandedMemory, u.Stranded}}
	var all int64
	for _, each := range suspects {
		all += each.bytes
	}
	if all < missing || all <= (u.Reserved+s.outside)/barely {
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
		strandedMemory: "%s of free memory was stranded",
		pendingFrees:   "%s was pending: freed, but still waiting for other streams",
		graphs:         "graphs kept %s",
		otherUsers:     "%s was in use outside the allocator",
	}[blamed], Size(bytes)))

	d.addAsker(v, f.Site)
	v.say("Limit", "%s", d.limitOf(s))
	moment, inHistory := d.failureMoment()
	when := d.ago(f.Request)
	if inHistory {
		when = d.when(moment)
	}
	if f.Count > 1 {
		when += fmt.Sprintf("; it is the latest of %s failures", count(f.Count))
	}
	v.say("When", "%s, in pool %s on stream %v", when, d.poolTitle(f.Pool), f.Stream)
	if inHistory || d.whole.AtFailure() {
		d.addLargest(v, "Largest then", moment)
	} else {
		v.say("Since then", "memory has changed, and with no history the rest of this report is of the snapshot's moment")
		d.addLargest(v, "Largest now", moment)
	}

	v.AccountTitle = fmt.Sprintf("At the failure, %s was reserved", Size(s.Usage.Reserved))
	if f.Bound == snapshot.PoolLimit {
		v.AccountTitle += " by the pool"
	}
	v.Account = append(amounts(s.Usage), amount{outside, s.outside}, amount{unused, s.unused})
	if d.fromPyTorch() {
		advisePyTorch(v, s)
	} else {
		d.advise(v, s)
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
		return fmt.Sprintf("not recorded. The device had %s free, so the limit was the program's own", Size(s.DeviceFree))
	}
	return "not recorded"
}

// adviseOnLiveData says how much less would have fitted, if that is known.
func adviseOnLiveData(v *verdict, s shortage, how string) {
	short := s.Size + s.Usage.Reserved - s.Usage.Idle + s.outside - s.limit
	if s.limit > 0 && short > 0 && v.Cause == liveData {
		v.advise("Keep at least %s less live, or ask for less: %s.", Size(short), how)
	} else if v.Cause == liveData {
		v.advise("Keep less live, or ask for less: %s.", how)
	} else if v.Cause == hugeRequest {
		v.advise("Check how the size was computed, or split the work into smaller requests.")
	}
}

func (d *device) advise(v *verdict, s shortage) {
	adviseOnLiveData(v, s, "use a smaller batch, free buffers sooner, or put an idle pool to sleep")
	switch v.Cause {
	case strandedMemory:
		v.advise("Give long-lived buffers a pool of their own, or allocate them first, so that they share no pages with short-lived ones.")
		v.advise("Memory that a pool has reserved ahead serves only that pool: check the calls of Reserve.")
	case pendingFrees:
		v.advise("Let the streams that use these buffers catch up: bound how far the host runs ahead, or call Sync on them, and try again.")
	case graphs:
		v.advise("Close the graphs that are no longer launched, and capture the others into one pool, where they share their scratch.")
	case otherUsers:
		v.advise("Stop or limit the other users of the device%s.", d.largestProcesses())
	}
	if setting := map[snapshot.Bound]string{snapshot.AllocatorLimit: "allocator's", snapshot.PoolLimit: "pool's"}[s.Bound]; setting != "" && s.DeviceFree >= s.Size {
		v.advise("Raise the %s limit: this request needed %s in all, and the device had %s free.", setting, Size(max(s.limit, s.Usage.Reserved-s.Usage.Idle+s.Size)), Size(s.DeviceFree))
	}
}

func (d *device) largestProcesses() string {
	var names []string
	for _, p := range d.processes()[:min(len(d.whole.Device.Processes), mostNamed)] {
		names = append(names, fmt.Sprintf("%s (process %d) with %s", cmp.Or(naming.Shortened(p.Name), "a program"), p.PID, Size(p.Bytes)))
	}
	if names == nil {
		return ". To see who they are, run nvidia-smi or set Config.Monitor"
	}
	return ". Its largest, this one included, are " + strings.Join(names, ", ")
}

func advisePyTorch(v *verdict, s shortage) {
	adviseOnLiveData(v, s, "use a smaller batch, activation checkpointing or a narrower type")
	switch v.Cause {
	case strandedMemory:
		v.advise("Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. To see whether gpumem would fit this run, use gpumem replay --limit on the file.")
	case pendingFrees:
		v.advise("Synchronize the streams that were passed to record_stream more often.")
	case graphs:
		v.advise("Delete the graphs that are no longer replayed, and let the others share one pool.")
	}
	if s.limit > 0 {
		v.advise("PyTorch does not record the device's size. If it is well above %s, other processes had the rest: see nvidia-smi.", Size(s.limit))
	} else if s.DeviceFree >= 0 {
		v.advise("Raise the share that was given to torch.cuda.set_per_process_memory_fraction.")
	}
}
