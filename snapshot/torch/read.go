// Package torch reads and writes PyTorch's pickled memory snapshots.
package torch

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"

	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/internal/limit"
	"github.com/gpumem/gpumem/snapshot/internal/pickle"
)

// Read returns a valid snapshot for each device that has segments or events, in
// order of index; there is at least one. Nothing in the pickle is run.
func Read(r io.Reader) ([]*snapshot.Snapshot, error) {
	doc, err := pickle.Decode(r)
	if err != nil {
		return nil, err
	}
	file := reader{siteTable: newSiteTable(&walker{doc: doc}), devices: map[int64]*device{}}
	segments, traces := doc.Root, pickle.Value(0)
	if doc.Root.Kind() != pickle.List {
		const what = "the pickled value"
		segments = file.field(doc.Root, what, "segments")
		traces = file.field(doc.Root, what, "device_traces")
	}
	for _, dict := range recordList[snapshot.Segment](file.walker, segments, `"segments"`) {
		d := file.device(file.intOr(file.field(dict, "a segment", "device"), "a segment's device", 0))
		d.Segments = append(d.Segments, file.segment(dict, d))
		if file.err != nil {
			break
		}
	}
	for index, trace := range file.list(traces, `"device_traces"`) {
		if events := recordList[snapshot.Event](file.walker, trace, "a device's trace"); len(events) > 0 {
			file.history(events, file.device(int64(index)))
		}
	}
	if len(file.devices) == 0 {
		file.device(0)
	}
	return file.finish()
}

type reader struct {
	*siteTable
	devices map[int64]*device
}

// device is a snapshot in the making.
type device struct {
	snapshot.Snapshot
	poolIDs map[snapshot.Pair]pools.ID
	// freeAtFailure is the device_free of the last oom event, if it has one.
	freeAtFailure pickle.Value
}

func (r *reader) device(index int64) *device {
	d := r.devices[index]
	if d == nil {
		d = &device{poolIDs: map[snapshot.Pair]pools.ID{}}
		d.Device.Index = int(index)
		r.fail(d.Validate())
		r.devices[index] = d
	}
	return d
}

// firstNumberedPool is where the IDs start for pairs that are not (0, ID).
const firstNumberedPool = 1 << 32

// pool returns the ID for a pair, and lists the pool when it is new.
func (r *reader) pool(d *device, pair snapshot.Pair) pools.ID {
	id, ok := d.poolIDs[pair]
	if !ok && r.admit(entryBytes) {
		pool := snapshot.Pool{ID: pools.ID(pair[1]), Torch: new(pair)}
		if pair[0] != 0 || pair[1] >= firstNumberedPool {
			pool.ID = pools.ID(firstNumberedPool + len(d.Pools))
		}
		if pool.ID != pools.Default {
			pool.Kind = snapshot.GraphPool
		}
		id, d.poolIDs[pair], d.Pools = pool.ID, pool.ID, append(d.Pools, pool)
	}
	return id
}

func (r *reader) pair(v pickle.Value) snapshot.Pair {
	const what = "a pool id"
	parts := r.items(v, pickle.List, what)
	if len(parts) != 2 || r.int(parts[0], what) < 0 || r.int(parts[1], what) < 0 {
		r.fail(fmt.Errorf("%w: a pool id is not a pair of whole numbers", limit.ErrWrongKind))
		return snapshot.Pair{}
	}
	return snapshot.Pair{uint64(parts[0].Int()), uint64(parts[1].Int())}
}

func (r *reader) finish() ([]*snapshot.Snapshot, error) {
	if r.err != nil {
		return nil, r.err
	}
	var snaps []*snapshot.Snapshot
	byAddr := func(a, b snapshot.Segment) int { return cmp.Compare(a.Addr, b.Addr) }
	for _, index := range slices.Sorted(maps.Keys(r.devices)) {
		snap := &r.devices[index].Snapshot
		snap.Sites = r.sites
		slices.SortFunc(snap.Segments, byAddr)
		slices.SortFunc(snap.Pools, func(a, b snapshot.Pool) int { return cmp.Compare(a.ID, b.ID) })
		if n := len(snap.History); n > 0 {
			if last := time.UnixMicro(snap.History[n-1].Time).UTC(); last.Unix() > 0 && last.Year() <= 9999 {
				snap.Time = last
			}
		}
		if err := r.devices[index].finish(); err != nil {
			return nil, fmt.Errorf("device %d: %w", index, err)
		}
		snaps = append(snaps, snap)
	}
	return snaps, nil
}

// finish checks the snapshot, and adds what its history tells of a failure.
func (d *device) finish() error {
	if err := d.Validate(); err != nil {
		return err
	}
	d.Failure = d.LatestFailure()
	if d.Failure == nil {
		return nil
	}
	if d.freeAtFailure.Kind() == pickle.Int {
		d.Failure.DeviceFree = d.freeAtFailure.Int()
	}
	return d.Validate()
}

// The pages of PyTorch's expandable segments.
const (
	smallPage = 2 << 20
	largePage = 20 << 20
)

func (r *reader) segment(dict pickle.Value, d *device) snapshot.Segment {
	seg := snapshot.Segment{Kind: snapshot.Plain}
	var address, size, blocks pickle.Value
	var pair snapshot.Pair
	for key, v := range r.fields(dict, "a segment") {
		switch string(key) {
		case "address":
			address = v
		case "total_size":
			size = v
		case "blocks":
			blocks = v
		case "stream":
			seg.Stream = snapshot.StreamID(r.intOr(v, "a segment's stream", 0))
		case "segment_pool_id":
			pair = r.pair(v)
		case "segment_type":
			seg.Small = string(r.text(v, "a segment's type")) == "small"
		case "is_expandable":
			if r.is(v, pickle.Bool, "a segment's is_expandable") && v.Int() == 1 {
				seg.Kind = snapshot.Mapped
			}
		}
	}
	seg.Addr, seg.Size = uint64(r.int(address, "a segment's address")), r.int(size, "a segment's total_size")
	seg.Reserved, seg.Pool = seg.Size, r.pool(d, pair)
	if seg.Kind == snapshot.Mapped {
		seg.PageBase, seg.PageSize = seg.Addr, largePage
		if seg.Small {
			seg.PageSize = smallPage
		}
	}
	list, next := recordList[snapshot.Block](r.walker, blocks, "a segment's list of blocks"), seg.Addr
	seg.Blocks = make([]snapshot.Block, len(list))
	for i, block := range list {
		seg.Blocks[i] = r.block(block, next)
		next += uint64(seg.Blocks[i].Size)
	}
	return seg
}

// block decodes a block, which lies at addr unless it says otherwise.
func (r *reader) block(dict pickle.Value, addr uint64) snapshot.Block {
	var address, size, requested, state, frames, metadata pickle.Value
	for key, v := range r.fields(dict, "a block") {
		switch string(key) {
		case "address":
			address = v
		case "size":
			size = v
		case "requested_size":
			requested = v
		case "state":
			state = v
		case "frames":
			frames = v
		case "user_metadata":
			metadata = v
		case "history": // where PyTorch 2.0 and older keep the stack
			if past := r.list(v, "a block's history"); len(past) > 0 {
				frames = r.field(past[0], "a block's history", "frames")
				requested = r.field(past[0], "a block's history", "real_size")
			}
		}
	}
	b := snapshot.Block{Addr: uint64(r.intOr(address, "a block's address", int64(addr))), Size: r.int(size, "a block's size")}
	switch name := r.text(state, "a block's state"); string(name) {
	case stateInactive:
		return b
	case stateAllocated:
		b.State = snapshot.Live
	case statePending, "active_awaiting_free":
		b.State = snapshot.Pending
	default:
		if r.err == nil {
			r.err = fmt.Errorf("a block has the unknown state %.40q", name)
		}
	}
	b.Requested, b.Site = r.intOr(requested, "a block's requested_size", b.Size), r.site(frames, metadata)
	return b
}
