package torch

import (
	"fmt"
	"io"

	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/internal/pickle"
)

// PyTorch's names for the states of a block and for actions.
const (
	stateInactive  = "inactive"
	stateAllocated = "active_allocated"
	statePending   = "active_pending_free"

	actionAlloc         = "alloc"
	actionFreeRequested = "free_requested"
	actionFreeCompleted = "free_completed"
	actionSegmentAlloc  = "segment_alloc"
	actionSegmentFree   = "segment_free"
	actionSegmentMap    = "segment_map"
	actionOutOfMemory   = "oom"
)

// stateNames maps scratch to inactive, which is how PyTorch shows the scratch of its own graphs.
var stateNames = [...]string{
	snapshot.Idle:    stateInactive,
	snapshot.Live:    stateAllocated,
	snapshot.Pending: statePending,
	snapshot.Held:    statePending,
	snapshot.Scratch: stateInactive,
}

// Write writes the device memory of the snapshots as a pickle that PyTorch's
// tools open. Its segments add up to the reserved bytes of every pool.
func Write(w io.Writer, snaps ...*snapshot.Snapshot) error {
	out := pickle.NewEncoder(w)
	frames := map[snapshot.Frame]*pickle.Ref{}
	var devices []*deviceWriter // by index
	var segments []func()
	for _, snap := range snaps {
		index := snap.Device.Index
		if err := snap.Validate(); err != nil {
			return fmt.Errorf("device %d: %w", index, err)
		}
		devices = append(devices, make([]*deviceWriter, max(0, index+1-len(devices)))...)
		if devices[index] != nil {
			return fmt.Errorf("a pickle cannot hold two snapshots of device %d", index)
		}
		d := &deviceWriter{out, snap, physical(snap), frames, make([]pickle.Ref, len(snap.Sites)+1)}
		devices[index] = d
		for i := range d.segments {
			segments = append(segments, func() { d.segment(&d.segments[i]) })
		}
	}
	out.Dict(func() {
		out.Key("segments").List(len(segments), func(i int) { segments[i]() })
		out.Key("device_traces").List(len(devices), func(i int) {
			var steps []Step
			if d := devices[i]; d != nil {
				steps = withDeviceFree(viewerHistory(withFailure(d.snap), d.segments), d.snap)
			}
			out.List(len(steps), func(n int) { devices[i].event(steps[n]) })
		})
		out.Key("allocator_settings").Dict(func() {})
		out.Key("external_annotations").List(0, nil)
	})
	return out.Close()
}

// withFailure returns the history. If there is no history, it returns one event for the failure, provided that
// the snapshot still shows the memory as it was at the failure.
func withFailure(snap *snapshot.Snapshot) []snapshot.Event {
	if len(snap.History) > 0 || !snap.AtFailure() {
		return snap.History
	}
	f := snap.Failure
	return []snapshot.Event{{Action: snapshot.OutOfMemory, Time: max(0, f.Time.UnixMicro()), Size: f.Size, Stream: f.Stream, Pool: f.Pool}}
}

// withDeviceFree adds the device's free bytes to each out-of-memory step. A reader needs that figure to tell a
// full device from the program's own limit. A snapshot records it only for the latest failure, so every step
// gets the same figure.
func withDeviceFree(steps []Step, snap *snapshot.Snapshot) []Step {
	free := snap.Device.Free
	if f := snap.Failure; f != nil && f.DeviceFree >= 0 {
		free = f.DeviceFree
	}
	for i := range steps {
		if steps[i].Name == actionOutOfMemory {
			steps[i].Addr = uint64(free)
		}
	}
	return steps
}

// firstUnused returns an aligned address above all that a snapshot mentions.
func firstUnused(snap *snapshot.Snapshot) uint64 {
	var end uint64
	for _, seg := range snap.Segments {
		end = max(end, seg.Addr+uint64(seg.Size))
	}
	for _, e := range snap.History {
		switch e.Action {
		case snapshot.Alloc, snapshot.Piece, snapshot.Free, snapshot.Reserve, snapshot.Release:
			end = max(end, spanOf(e).end)
		}
	}
	return (end/smallPage + 1) * smallPage
}

// physical returns the parts of the segments that have pages of their own, since PyTorch's format has no other
// kind of segment. Spare pages are given unused addresses.
func physical(snap *snapshot.Snapshot) []snapshot.Segment {
	var runs []snapshot.Segment
	spareAddr := firstUnused(snap)
	for _, seg := range snap.Segments {
		first := len(runs)
		for b := range seg.Backed() {
			if seg.Kind == snapshot.Spare {
				b.Addr = spareAddr
				spareAddr += uint64(b.Size)
			}
			if n := len(runs); n == first || runs[n-1].Addr+uint64(runs[n-1].Size) != b.Addr {
				runs = append(runs, snapshot.Segment{Addr: b.Addr, Pool: seg.Pool, Stream: seg.Stream, Kind: seg.Kind, Small: seg.Small})
			}
			run := &runs[len(runs)-1]
			run.Size += b.Size
			run.Blocks = append(run.Blocks, b)
		}
	}
	return runs
}

type deviceWriter struct {
	*pickle.Encoder
	snap     *snapshot.Snapshot
	segments []snapshot.Segment
	frames   map[snapshot.Frame]*pickle.Ref
	stacks   []pickle.Ref // by SiteID
}

func (d *deviceWriter) segment(seg *snapshot.Segment) {
	var allocated, active, requested int64
	for _, b := range seg.Blocks {
		if b.State == snapshot.Live {
			allocated += b.Size
		}
		if stateNames[b.State] != stateInactive {
			active += b.Size
			requested += b.Requested
		}
	}
	segmentType := "large"
	if seg.Small {
		segmentType = "small"
	}
	d.Dict(func() {
		d.Key("device").Int(int64(d.snap.Device.Index))
		d.Key("address").Int(int64(seg.Addr))
		d.Key("total_size").Int(seg.Size)
		d.Key("allocated_size").Int(allocated)
		d.Key("active_size").Int(active)
		d.Key("requested_size").Int(requested)
		d.Key("stream").Int(int64(seg.Stream))
		d.Key("segment_type").String(segmentType)
		d.Key("is_expandable").Bool(seg.Kind != snapshot.Plain && seg.Kind != snapshot.Managed)
		d.pool("segment_pool_id", seg.Pool)
		d.site(0)
		d.Key("blocks").List(len(seg.Blocks), func(i int) { d.block(seg.Blocks[i]) })
	})
}

func (d *deviceWriter) block(b snapshot.Block) {
	d.Dict(func() {
		d.Key("address").Int(int64(b.Addr))
		d.Key("size").Int(b.Size)
		d.Key("requested_size").Int(b.Requested)
		d.Key("state").String(stateNames[b.State])
		d.site(b.Site)
	})
}

func (d *deviceWriter) event(s Step) {
	d.Dict(func() {
		d.Key("action").String(s.Name)
		if s.Name == actionOutOfMemory {
			d.Key("device_free").Int(int64(s.Addr))
		} else {
			d.Key("addr").Int(int64(s.Addr))
		}
		d.Key("size").Int(s.Size)
		d.Key("stream").Int(int64(s.Stream))
		d.Key("time_us").Int(s.Time)
		d.pool("pool_id", s.Pool)
		if s.Name == actionOutOfMemory && len(d.snap.History) == 0 {
			d.stack(d.snap.Failure.Site, new(pickle.Ref))
		} else {
			d.site(s.Site)
		}
	})
}

func (d *deviceWriter) pool(key string, id pools.ID) {
	pool, _ := d.snap.FindPool(id)
	pair := pool.Pair()
	d.Key(key).Pair(int64(pair[0]), int64(pair[1]))
}

func (d *deviceWriter) site(id snapshot.SiteID) { d.stack(d.snap.Site(id), &d.stacks[id]) }

func (d *deviceWriter) stack(site snapshot.Site, shared *pickle.Ref) {
	if site.Label != "" {
		d.Key("user_metadata").String(site.Label)
	}
	d.Key("frames").Shared(shared, func() {
		d.List(len(site.Frames), func(i int) { d.frame(site.Frames[i]) })
	})
}

func (d *deviceWriter) frame(f snapshot.Frame) {
	if d.frames[f] == nil {
		d.frames[f] = new(pickle.Ref)
	}
	d.Shared(d.frames[f], func() {
		d.Dict(func() {
			d.Key("name").String(f.Function)
			d.Key("filename").String(f.File)
			d.Key("line").Int(int64(f.Line))
		})
	})
}
