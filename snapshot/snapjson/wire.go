package snapjson

import (
	"fmt"
	"strconv"
	"time"

	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// These types are the file format. They stand apart from package snapshot so
// that a change there cannot change the format unnoticed.

type wireSnapshot struct {
	Time         time.Time `json:"time,omitzero"`
	Source       string    `json:"source,omitzero"`
	Device       device    `json:"device"`
	Pools        []pool    `json:"pools,omitempty"`
	Segments     []segment `json:"segments,omitempty"`
	HostSegments []segment `json:"host_segments,omitempty"`
	Graphs       []graph   `json:"graphs,omitempty"`
	Frames       []frame   `json:"frames,omitempty"`
	Sites        []site    `json:"sites,omitempty"`
	History      []event   `json:"history,omitempty"`
	Steps        []int     `json:"steps,omitempty"`
	StackRate    int       `json:"stack_rate,omitzero"`
	Failure      *failure  `json:"failure,omitzero"`
	Peak         peak      `json:"peak,omitzero"`
}

type request struct {
	Time   time.Time `json:"time,omitzero"`
	Size   int64     `json:"size,omitzero"`
	Pool   pools.ID  `json:"pool,omitzero"`
	Stream stream    `json:"stream,omitzero"`
	Site   site      `json:"site,omitzero"`
}

type failure struct {
	request
	Bound      snapshot.Bound `json:"bound"`
	Limit      int64          `json:"limit,omitzero"`
	Usage      usage          `json:"usage"`
	DeviceFree int64          `json:"device_free"`
	Outside    int64          `json:"outside"`
	Count      int64          `json:"count"`
	RunPeak    int64          `json:"run_peak,omitzero"`
	Budget     int64          `json:"budget,omitzero"`
}

type usage struct {
	Reserved int64 `json:"reserved,omitzero"`
	Live     int64 `json:"live,omitzero"`
	Padding  int64 `json:"padding,omitzero"`
	Pending  int64 `json:"pending,omitzero"`
	Held     int64 `json:"held,omitzero"`
	Scratch  int64 `json:"scratch,omitzero"`
	Stranded int64 `json:"stranded,omitzero"`
	Idle     int64 `json:"idle,omitzero"`
	Asleep   int64 `json:"asleep,omitzero"`
	Spilled  int64 `json:"spilled,omitzero"`
}

type peak struct {
	request
	Reserved int64 `json:"reserved"`
	Live     int64 `json:"live"`
	Host     int64 `json:"host,omitzero"`
}

type device struct {
	Index     int       `json:"index"`
	Name      string    `json:"name,omitzero"`
	Total     int64     `json:"total,omitzero"`
	Free      int64     `json:"free,omitzero"`
	Limit     int64     `json:"limit,omitzero"`
	Processes []process `json:"processes,omitzero"`
}

type process struct {
	PID   int    `json:"pid"`
	Name  string `json:"name,omitzero"`
	Bytes int64  `json:"bytes"`
}

type pool struct {
	ID       pools.ID          `json:"id"`
	Name     string            `json:"name,omitzero"`
	Kind     snapshot.PoolKind `json:"kind"`
	Handles  int               `json:"handles,omitzero"`
	Captures int               `json:"captures,omitzero"`
	Graphs   int               `json:"graphs,omitzero"`
	Limit    int64             `json:"limit,omitzero"`
	Asleep   bool              `json:"asleep,omitzero"`
	Torch    *snapshot.Pair    `json:"torch_id,omitzero"`
}

type segment struct {
	Addr       address              `json:"addr"`
	Size       int64                `json:"size"`
	Reserved   int64                `json:"reserved"`
	Pool       pools.ID             `json:"pool"`
	Stream     stream               `json:"stream"`
	Graph      snapshot.GraphID     `json:"graph,omitzero"`
	Kind       snapshot.SegmentKind `json:"kind"`
	Small      bool                 `json:"small,omitzero"`
	PageBase   address              `json:"page_base,omitzero"`
	PageSize   int64                `json:"page_size,omitzero"`
	PageBounds []address            `json:"page_bounds,omitempty"`
	Blocks     []block              `json:"blocks"`
}

type block struct {
	Addr      address         `json:"addr"`
	Size      int64           `json:"size"`
	Requested int64           `json:"requested,omitzero"`
	Stitched  address         `json:"stitched,omitzero"`
	Site      snapshot.SiteID `json:"site,omitzero"`
	State     snapshot.State  `json:"state"`
}

type graph struct {
	ID        snapshot.GraphID `json:"id"`
	Pool      pools.ID         `json:"pool"`
	Name      string           `json:"name,omitzero"`
	Began     time.Time        `json:"began,omitzero"`
	Origin    frame            `json:"origin,omitzero"`
	Capturing bool             `json:"capturing,omitzero"`
	Overdue   bool             `json:"overdue,omitzero"`
	Window    address          `json:"window,omitzero"`
	Shared    int64            `json:"shared,omitzero"`
	Private   int64            `json:"private,omitzero"`
	Holds     int              `json:"holds,omitzero"`
	Launches  int64            `json:"launches,omitzero"`
}

type frame struct {
	Function string `json:"function"`
	File     string `json:"file"`
	Line     int    `json:"line"`
}

type site struct {
	Label string `json:"label,omitzero"`
	// Frames index wireSnapshot.Frames, since most stacks share most frames.
	Frames    []uint32 `json:"frames,omitempty"`
	Sampled   bool     `json:"sampled,omitzero"`
	Estimated bool     `json:"estimated,omitzero"`
}

type event struct {
	Time   int64           `json:"time_us"`
	Action snapshot.Action `json:"action"`
	Addr   address         `json:"addr,omitzero"`
	Size   int64           `json:"size,omitzero"`
	Stream stream          `json:"stream,omitzero"`
	Pool   pools.ID        `json:"pool,omitzero"`
	Site   snapshot.SiteID `json:"site,omitzero"`
}

// address is written as a string, since JavaScript rounds numbers past 2^53.
type address uint64

func (a address) MarshalText() ([]byte, error) {
	return strconv.AppendUint([]byte("0x"), uint64(a), 16), nil
}

func (a *address) UnmarshalText(text []byte) error {
	n, err := strconv.ParseUint(string(text), 0, 64)
	if err != nil {
		return fmt.Errorf("%.40q is not an address or a stream", text)
	}
	*a = address(n)
	return nil
}

// stream is written as a string too, since PyTorch's are addresses.
type stream snapshot.StreamID

func (s stream) MarshalText() ([]byte, error) { return []byte(snapshot.StreamID(s).String()), nil }

func (s *stream) UnmarshalText(text []byte) error {
	if string(text) == snapshot.NoStream.String() {
		*s = stream(snapshot.NoStream)
		return nil
	}
	return (*address)(s).UnmarshalText(text)
}
