package snapshot

// Tally counts device memory, in bytes, and the calls that moved it.
type Tally struct {
	// Reserved is physical memory held from the driver. Its peak is exact.
	Reserved, PeakReserved int64
	// Live is the sum of the sizes asked for by buffers not yet freed. So that a
	// cache hit touches no shared counter, PeakLive adds up the peaks of each
	// pool on each stream: it is exact for one of each, and else an upper bound.
	Live, PeakLive int64
	// Pending has been freed, but another stream may still use it.
	Pending int64
	// Held has been freed, but a graph uses it.
	Held int64
	// Scratch is the rest of the memory of graphs: their working memory, and what
	// rounds their outputs up to whole pages.
	Scratch int64
	// Cached is reserved memory that is none of these.
	Cached int64
	// Saved is the pinned host memory that holds the contents of sleeping and read-only pools.
	Saved int64
	// Spilled is the host memory under buffers that the device had no room for. Live, Pending and Held count such
	// a buffer in full, but Reserved counts only its part on the device.
	Spilled int64
	// Allocs and Frees count buffers.
	Allocs, Frees int64
}

// PoolStats is one pool's share of the counters. The default pool's includes
// the idle memory that no pool has.
type PoolStats struct {
	Pool
	Tally
}

// Stats is an allocator's counters. Unlike a Snapshot it lists no blocks.
type Stats struct {
	Tally
	// Limit is the most that the allocator may reserve, or 0 for no limit.
	Limit int64
	// GraphPeakReserved is the most that all graph pools have used at once, counting
	// those that sleep.
	GraphPeakReserved int64
	// Misses counts allocations that found no cached block, and OutOfMemory
	// those that failed for lack of memory.
	Misses, OutOfMemory int64
	// Stitches counts the mappings made over scattered pages outside graphs, and
	// KeptMappings is how many of them are still there for reuse.
	Stitches     int64
	KeptMappings int
	// Streams is the number of streams, ours or adopted, and LeasedStreams of
	// those that have a holder.
	Streams, LeasedStreams int
	// PinnedReserved and PinnedLive are Reserved and Live for pinned host memory. PinnedReserved includes Saved,
	// and PinnedLive does not.
	PinnedReserved, PinnedLive int64
	// SpillReserved is the host memory that is held for spilling, in use or idle. Its peak is exact. SpillLimit
	// bounds SpillReserved, and Spills counts the buffers that have spilled.
	SpillReserved, PeakSpillReserved, SpillLimit, Spills int64
	// Pools are in order of ID.
	Pools []PoolStats
}
