package report

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/gpumem/gpumem/report/internal/naming"
	"github.com/gpumem/gpumem/snapshot"
)

// adviseOnLiveData says how much less would have fitted, if that is known.
func adviseOnLiveData(v *verdict, s shortage, how string) {
	short := s.Size + s.Usage.Reserved - s.Usage.Idle + s.outside - s.limit
	switch {
	case v.Cause == liveData && s.limit > 0 && short > 0:
		v.advise("Keep at least %s less live, or ask for less: %s.", Size(short), how)
	case v.Cause == liveData:
		v.advise("Keep less live, or ask for less: %s.", how)
	case v.Cause == hugeRequest:
		v.advise("Check how the size was computed, or split the work into smaller requests.")
	}
}

func (d *device) advise(v *verdict, s shortage) {
	adviseOnLiveData(v, s, "use a smaller batch, free buffers sooner, or put an idle pool to sleep")
	switch v.Cause {
	case strandedMemory:
		v.advise("Give long-lived buffers a pool of their own, or allocate them first, so that they share no pages with short-lived ones.")
		setAside := d.whole.All().Where(func(seg *snapshot.Segment) bool { return seg.Kind == snapshot.Spare && seg.Pool != s.Pool })
		if bytes := setAside.Reserved(); bytes > 0 {
			v.advise("Other pools have reserved %s ahead, which serves only them: check the calls of Reserve.", Size(bytes))
		}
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
