package report

import (
	"cmp"
	"slices"

	"github.com/gpumem/gpumem/internal/blame"
	"github.com/gpumem/gpumem/snapshot"
)

const lessFragmentation = "Run on gpumem, or set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. To see what gpumem reserves, run gpumem replay on this file."

// leastWaste is the smallest waste that deserves advice when no request has failed.
const leastWaste = 256 << 20

// fragmentsSegments reports whether the snapshot is of PyTorch's default mode, in which a
// buffer must fit in one segment.
func (d *device) fragmentsSegments() bool {
	return d.fromPyTorch() && !slices.ContainsFunc(d.whole.Segments, func(seg snapshot.Segment) bool { return seg.Kind != snapshot.Plain })
}

// inPyTorch returns the wording theirs for a PyTorch program, and ours for any other.
func (d *device) inPyTorch(theirs, ours string) string {
	if d.runsPyTorch {
		return theirs
	}
	return ours
}

func (d *device) adviseOnCause(v *verdict, s blame.Shortage) {
	lessLive := cmp.Or(v.lessLive,
		d.inPyTorch("use a smaller batch, activation checkpointing or a narrower type", "use a smaller batch, free buffers sooner, or put an idle pool to sleep"))
	if over := s.RunPeak + s.Others - s.Ceiling; s.RunPeak > 0 && over > 0 && v.Cause != blame.HugeRequest && s.Bound != snapshot.PoolLimit {
		v.advise("The whole run needs %s, so keep at least %s less live at its peak: %s.", Size(s.RunPeak), Size(over), lessLive)
		return // no other advice would make the run fit
	}
	switch v.Cause {
	case blame.HugeRequest, blame.Budget:
		v.advise("%s", v.Cause.Remedy())
	case blame.LiveData:
		if s.Ceiling > 0 && s.Spare() < 0 {
			v.advise("Keep at least %s less live for this request, and more if later ones need it: %s.", Size(-s.Spare()), lessLive)
		} else {
			v.advise("Keep less live, or ask for less: %s.", lessLive)
		}
	case blame.Fragmentation:
		d.adviseOnFragmentation(v, s)
	case blame.PendingFrees:
		v.advise("%s", d.inPyTorch("Synchronize the streams that were passed to record_stream more often.",
			"Let the streams that use these buffers catch up: bound how far the host runs ahead, or call Sync on them, and try again."))
	case blame.Graphs:
		v.advise("%s", d.inPyTorch("Delete the graphs that are no longer replayed, and let the others share one pool.",
			"Close the graphs that are no longer launched, and capture the others into one pool, where they share their scratch."))
	case blame.OtherUsers:
		v.advise("Stop or limit the other users of the device%s.", d.largestProcesses())
	}
	if v.Cause != blame.LiveData && s.Ceiling > 0 && 0 <= s.Spare() && s.Spare() < s.Ceiling/blame.Barely {
		v.advise("That leaves only %s for later requests. If they need more, keep less live: %s.", Size(s.Spare()), lessLive)
	}
}

func (d *device) adviseOnFragmentation(v *verdict, s blame.Shortage) {
	if d.fragmentsSegments() {
		v.advise("gpumem would most likely have served this request, since it stitches free pieces into one buffer. %s", lessFragmentation)
		return
	}
	v.advise("%s", blame.Fragmentation.Remedy())
	setAside := d.whole.All().Where(func(seg *snapshot.Segment) bool { return seg.Kind == snapshot.Spare && seg.Pool != s.Pool })
	if bytes := setAside.Reserved(); bytes > 0 {
		v.advise("Other pools have reserved %s ahead, which serves only them: check the calls of Reserve.", Size(bytes))
	}
}

func (d *device) adviseOnLimit(v *verdict, s blame.Shortage) {
	setting := map[snapshot.Bound]string{snapshot.AllocatorLimit: "allocator's", snapshot.PoolLimit: "pool's"}[s.Bound]
	needed := max(s.Ceiling, s.Usage.Reserved-s.Usage.Idle+s.Size)
	switch {
	case setting != "" && s.RunPeak > needed && s.DeviceFree >= s.RunPeak-s.Usage.Reserved:
		v.advise("Raise the %s limit to over %s, which the whole run needs. The device had %s free.", setting, Size(s.RunPeak), Size(s.DeviceFree))
	case setting != "" && s.RunPeak <= needed && s.DeviceFree >= s.Size:
		v.advise("Raise the %s limit: this request needed %s in all, and the device had %s free.", setting, Size(needed), Size(s.DeviceFree))
	case !d.fromPyTorch():
	case s.Ceiling > 0:
		v.advise("PyTorch does not record the device's size. If it is well above %s, other processes had the rest: see nvidia-smi.", Size(s.Ceiling))
	case s.DeviceFree >= 0:
		v.advise("Raise the share that was given to torch.cuda.set_per_process_memory_fraction.")
	}
}

func (d *device) largestProcesses() string {
	if len(d.whole.Device.Processes) == 0 {
		return ". To see who they are, run nvidia-smi"
	}
	return ". Its largest, this one included, are " + blame.Processes(d.whole.Device.Processes, Size)
}
