package snapjson

import (
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/snapshot"
)

func encodeSnapshot(s *snapshot.Snapshot) wireSnapshot {
	d := s.Device
	w := wireSnapshot{
		Time:         s.Time,
		Source:       s.Source,
		Steps:        s.Steps,
		StackRate:    s.StackRate,
		Device:       device{d.Index, d.Name, d.Total, d.Free, d.Limit, convert(d.Processes, func(p snapshot.Process) process { return process(p) })},
		Pools:        convert(s.Pools, func(p snapshot.Pool) pool { return pool(p) }),
		Segments:     convert(s.Segments, encodeSegment),
		HostSegments: convert(s.HostSegments, encodeSegment),
		Graphs: convert(s.Graphs, func(g snapshot.Graph) graph {
			return graph{g.ID, g.Pool, g.Name, g.Began, frame(g.Origin), g.Capturing, g.Overdue, address(g.Window), g.Shared, g.Private, g.Holds, g.Launches}
		}),
		History: convert(s.History, func(e snapshot.Event) event {
			return event{e.Time, e.Action, address(e.Addr), e.Size, stream(e.Stream), e.Pool, e.Site}
		}),
	}
	indexOf := map[snapshot.Frame]uint32{}
	frameIndex := func(f snapshot.Frame) uint32 {
		if _, listed := indexOf[f]; !listed {
			indexOf[f] = uint32(len(w.Frames))
			w.Frames = append(w.Frames, frame(f))
		}
		return indexOf[f]
	}
	encodeSite := func(s snapshot.Site) site {
		return site{s.Label, convert(s.Frames, frameIndex), s.Sampled, s.Estimated}
	}
	encodeRequest := func(r snapshot.Request) request {
		return request{r.Time, r.Size, r.Pool, stream(r.Stream), encodeSite(r.Site)}
	}
	w.Sites = convert(s.Sites, encodeSite)
	w.Peak = peak{encodeRequest(s.Peak.Request), s.Peak.Reserved, s.Peak.Live, s.Peak.Host}
	if f := s.Failure; f != nil {
		w.Failure = &failure{encodeRequest(f.Request), f.Bound, f.Limit, usage(f.Usage), f.DeviceFree, f.Outside, f.Count, f.RunPeak, f.Budget}
	}
	return w
}

func encodeSegment(s snapshot.Segment) segment {
	blocks := convert(s.Blocks, func(b snapshot.Block) block {
		return block{address(b.Addr), b.Size, b.Requested, address(b.Stitched), b.Site, b.State}
	})
	bounds := convert(s.PageBounds, func(addr uint64) address { return address(addr) })
	return segment{address(s.Addr), s.Size, s.Reserved, s.Pool, stream(s.Stream), s.Graph, s.Kind, s.Small, address(s.PageBase), s.PageSize, bounds, blocks}
}

// allSites returns the listed sites, and after them those of the requests.
func (w *wireSnapshot) allSites() []site {
	all := append(slices.Clip(w.Sites), w.Peak.Site)
	if w.Failure != nil {
		all = append(all, w.Failure.Site)
	}
	return all
}

func (w *wireSnapshot) decode() (*snapshot.Snapshot, error) {
	for i, site := range w.allSites() {
		for _, index := range site.Frames {
			if int64(index) >= int64(len(w.Frames)) {
				return nil, fmt.Errorf("site %d: frame %d is not listed", i, index)
			}
		}
	}
	s := &snapshot.Snapshot{
		Source:       w.Source,
		Steps:        w.Steps,
		StackRate:    w.StackRate,
		Peak:         snapshot.Peak{Request: w.decodeRequest(w.Peak.request), Reserved: w.Peak.Reserved, Live: w.Peak.Live, Host: w.Peak.Host},
		Time:         w.Time,
		Device:       w.Device.decode(),
		Pools:        convert(w.Pools, func(p pool) snapshot.Pool { return snapshot.Pool(p) }),
		Segments:     convert(w.Segments, segment.decode),
		HostSegments: convert(w.HostSegments, segment.decode),
		Graphs:       convert(w.Graphs, graph.decode),
		Sites:        convert(w.Sites, w.decodeSite),
		History:      convert(w.History, event.decode),
	}
	if f := w.Failure; f != nil {
		s.Failure = &snapshot.Failure{
			Request: w.decodeRequest(f.request), Bound: f.Bound, Limit: f.Limit, Usage: snapshot.Usage(f.Usage),
			DeviceFree: f.DeviceFree, Outside: f.Outside, Count: f.Count, RunPeak: f.RunPeak, Budget: f.Budget,
		}
	}
	return s, nil
}

func (w *wireSnapshot) decodeSite(s site) snapshot.Site {
	frames := convert(s.Frames, func(index uint32) snapshot.Frame { return snapshot.Frame(w.Frames[index]) })
	return snapshot.Site{Label: s.Label, Frames: frames, Sampled: s.Sampled, Estimated: s.Estimated}
}

func (w *wireSnapshot) decodeRequest(r request) snapshot.Request {
	return snapshot.Request{Time: r.Time, Size: r.Size, Pool: r.Pool, Stream: snapshot.StreamID(r.Stream), Site: w.decodeSite(r.Site)}
}

func (d device) decode() snapshot.Device {
	return snapshot.Device{
		Index: d.Index, Name: d.Name, Total: d.Total, Free: d.Free, Limit: d.Limit,
		Processes: convert(d.Processes, func(p process) snapshot.Process { return snapshot.Process(p) }),
	}
}

func (s segment) decode() snapshot.Segment {
	return snapshot.Segment{
		Addr: uint64(s.Addr), Size: s.Size, Reserved: s.Reserved, Pool: s.Pool, Stream: snapshot.StreamID(s.Stream),
		Graph: s.Graph, Kind: s.Kind, Small: s.Small, PageBase: uint64(s.PageBase), PageSize: s.PageSize,
		PageBounds: convert(s.PageBounds, func(addr address) uint64 { return uint64(addr) }), Blocks: convert(s.Blocks, block.decode),
	}
}

func (b block) decode() snapshot.Block {
	return snapshot.Block{Addr: uint64(b.Addr), Size: b.Size, Requested: b.Requested, Stitched: uint64(b.Stitched), Site: b.Site, State: b.State}
}

func (g graph) decode() snapshot.Graph {
	return snapshot.Graph{
		ID: g.ID, Pool: g.Pool, Name: g.Name, Began: g.Began, Origin: snapshot.Frame(g.Origin),
		Capturing: g.Capturing, Overdue: g.Overdue, Window: uint64(g.Window),
		Shared: g.Shared, Private: g.Private, Holds: g.Holds, Launches: g.Launches,
	}
}

func (e event) decode() snapshot.Event {
	return snapshot.Event{Time: e.Time, Action: e.Action, Addr: uint64(e.Addr), Size: e.Size, Stream: snapshot.StreamID(e.Stream), Pool: e.Pool, Site: e.Site}
}
