// Package snapshot says where every byte of an allocator is, as plain data.
// A snapshot refers to nothing in the allocator, so no query over it can change
// a use count or keep memory alive.
package snapshot

import (
	"time"

	"github.com/gpumem/gpumem/pools"
)

// Snapshot is an allocator at one instant.
type Snapshot struct {
	Time time.Time
	// Source says in words which run and which moment this is, or is empty.
	Source string
	Device Device
	// Pools are in order of ID. A closed pool stays while it holds memory.
	Pools []Pool
	// Segments are in order of address, and hold all device memory and what has spilled from it.
	Segments []Segment
	// HostSegments hold the pinned host memory.
	HostSegments []Segment
	// Graphs are the live graphs and the open captures.
	Graphs []Graph
	// Sites is indexed by SiteID. It is empty, or starts with the zero Site.
	Sites []Site
	// History is the latest events, oldest first, with no gap up to Time.
	History []Event
	// Steps marks where the program's steps end. Each entry is the number of events in History before the end of
	// one step, in rising order. It is empty unless the steps were marked, as in a trace.
	Steps []int
	// StackRate is N if only one allocation in N has recorded its stack, now or
	// earlier, and else 0. See [Snapshot.Estimated].
	StackRate int
	// Failure is the latest request that ran out of memory, or nil.
	Failure *Failure
	// Peak is zero if it is unknown, as in a PyTorch file.
	Peak Peak
}

// Device describes the GPU.
type Device struct {
	Index int
	Name  string
	// Total and Free are the driver's figures in bytes, or 0 if unknown.
	Total, Free int64
	// Limit is the most that the allocator may reserve, or 0 for no limit.
	Limit int64
	// Processes is nil if it is unknown who else uses the device.
	Processes []Process
}

// Process is one user of a device's memory.
type Process struct {
	PID   int
	Name  string
	Bytes int64
}

// PoolKind says how a pool's memory is used.
type PoolKind uint8

// The kinds of pool.
const (
	EagerPool PoolKind = iota
	GraphPool
)

// Pool describes a pool. Its bytes are in the segments that carry its ID.
type Pool struct {
	ID   pools.ID
	Name string
	Kind PoolKind
	// Handles, Captures and Graphs add up to the pool's use count.
	Handles, Captures, Graphs int
	// Limit is the most that the pool may reserve, or 0 for no limit.
	Limit  int64
	Asleep bool
	// Torch is set only in a pool read from a PyTorch file, to its id there.
	// Such a pool's use count is unknown.
	Torch *Pair
}

// StreamID names a stream within an allocator. IDs are never reused.
type StreamID uint64

// NoStream marks memory that belongs to no stream.
const NoStream = ^StreamID(0)

// GraphID names a graph, or the capture that makes it. IDs start at 1.
type GraphID uint64

// SegmentKind says what stands behind a segment's addresses.
type SegmentKind uint8

// The kinds of segment.
const (
	// Mapped segments are runs of the device's home range.
	Mapped SegmentKind = iota
	// Plain segments are one driver allocation each, released only whole.
	Plain
	// Window segments are runs of a graph's own addresses.
	Window
	// Spare segments are physical pages with no address. Addr is 0.
	Spare
	// Pinned segments are host memory.
	Pinned
	// Elastic segments are the runs of an elastic buffer that have pages. PageBase is the
	// buffer's address, and each 2 MiB is a block.
	Elastic
	// Managed segments are like plain ones, but move between the device and the host.
	Managed
	// Spilled segments are like mapped ones, but their pages are in the host's memory, so their Reserved is 0.
	Spilled
)

// Segment is a run of addresses with one pool and one stream.
type Segment struct {
	Addr uint64
	Size int64
	// Reserved is the physical bytes counted here. It is less than Size if the
	// pool is asleep or another window counts pages that this one shares, so
	// that a sum over segments counts each page once.
	Reserved int64
	Pool     pools.ID
	Stream   StreamID
	// Graph is the owner of a Window segment.
	Graph GraphID
	Kind  SegmentKind
	// Small marks a segment that is kept for small blocks.
	Small bool
	// The pages of a Mapped or Window segment have PageSize bytes and are laid
	// out from PageBase. A PageSize of 0 means 16 MiB, or 2 MiB in a Window.
	PageBase uint64
	PageSize int64
	// PageBounds, if set, replaces that grid, for pages that differ in size. It has
	// the addresses at which pages start and end, in order, from Addr or below to
	// the segment's end or beyond.
	PageBounds []uint64
	// Blocks tile the segment in order.
	Blocks []Block
}

// State says whether a block can be reused, and if not, why.
type State uint8

// The states of a block.
const (
	// Idle blocks are cached for reuse.
	Idle State = iota
	// Live blocks belong to a buffer that has not been freed.
	Live
	// Pending blocks were freed, but another stream may still use them.
	Pending
	// Held blocks were freed, but a graph uses them.
	Held
	// Scratch blocks are a graph's working memory.
	Scratch
)

// SiteID indexes Snapshot.Sites. 0 means that nothing is known.
type SiteID uint32

// Block is a part of a segment. A buffer is one block or, if stitched, several.
type Block struct {
	Addr uint64
	Size int64
	// Requested is the part of Size that the caller asked for.
	Requested int64
	// Stitched is the address of the buffer that this block is a piece of, or 0.
	Stitched uint64
	Site     SiteID
	State    State
}

// Site says where a buffer came from.
type Site struct {
	Label string
	// Frames are innermost first.
	Frames []Frame
	// Sampled means that chance picked the allocation to record its stack, so the
	// buffer stands for others that have none.
	Sampled bool
	// Estimated means that the stack is a guess, made by [Snapshot.Estimated].
	Estimated bool
}

// Frame is one call in a stack.
type Frame struct {
	Function string
	File     string
	Line     int
}

// Graph describes a live graph or an open capture.
type Graph struct {
	ID   GraphID
	Pool pools.ID
	Name string
	// Began is when the capture began, and Origin the call that began it.
	Began  time.Time
	Origin Frame
	// Capturing is set until the capture ends, and Overdue once it is past its
	// deadline.
	Capturing, Overdue bool
	// Window is the first address of the graph's window.
	Window uint64
	// Shared and Private are the bytes of the pool's pages that the graph maps.
	Shared, Private int64
	// Holds is the number of buffers that the graph keeps alive.
	Holds    int
	Launches int64
}

// Action is the kind of an Event.
type Action uint8

// The actions, with the fields of Event that each sets besides Time.
const (
	// Alloc sets Addr, Size (as requested), Stream, Pool and Site. For a
	// stitched buffer Addr is the stitched address, and Piece events follow.
	Alloc Action = iota
	// Piece sets Addr and Size: a part of the stitched buffer just allocated. A buffer that has spilled has pieces
	// too, and Stream is NoStream for the pieces that are on the host.
	Piece
	// Free sets Addr, Size, Stream and Pool as the buffer's Alloc did.
	Free
	// Use sets Addr and Stream: the buffer's first use on another stream.
	Use
	// Reserve sets Size, and Addr if known: memory taken from the driver.
	Reserve
	// Release sets Size, and Addr if known: memory given back to the driver.
	Release
	// OutOfMemory sets Size, Stream, Pool and Site.
	OutOfMemory
	// BeginCapture sets Pool and Stream, and Addr to the GraphID.
	BeginCapture
	// EndCapture sets the same as BeginCapture. A failed capture's is followed
	// by DestroyGraph.
	EndCapture
	// Launch sets the same as BeginCapture.
	Launch
	// DestroyGraph sets Pool, and Addr to the GraphID.
	DestroyGraph
	// ClosePool sets Pool: its last handle was closed.
	ClosePool
	// Trim sets Size to the bytes that the caller asked to keep.
	Trim
	// Sync sets Stream: the host waited for all of its work.
	Sync
	// Wait sets Stream to the stream that waits, and Addr to the StreamID of the
	// other: Stream's later work follows an event of that stream, on the device.
	// Waits inside a capture, and for another allocator's events, are left out.
	Wait
	// Done sets Addr to the buffer's address, as its Alloc did, and Stream to the
	// stream that used it: work queued there from now on does not touch the buffer.
	Done
	// Sleep sets Pool: its buffers have no pages until the next Wake.
	Sleep
	// Wake sets Pool.
	Wake
	// BeginLend sets Pool and Stream: until EndLend, the stream's buffers in that pool
	// lie on the scratch of its graphs.
	BeginLend
	// EndLend sets the same as BeginLend. Of the buffers on the scratch, only transient outputs are still live.
	EndLend
	// Lasting sets Addr, Pool and Stream: the buffer that lent work has just allocated
	// is not on the scratch.
	Lasting
)

// Event is one step in an allocator's history.
type Event struct {
	// Time is in microseconds since the Unix epoch.
	Time   int64
	Addr   uint64
	Size   int64
	Stream StreamID
	Pool   pools.ID
	Site   SiteID
	Action Action
	// Tag is the number that a caller of the C interface gave with the event. Files do not keep it.
	Tag uint64
}
