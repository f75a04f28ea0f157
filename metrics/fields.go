package metrics

import (
	"slices"
	"strings"

	"github.com/gpumem/gpumem/snapshot"
)

// field is one metric.
type field[T any] struct {
	name, help string
	read       func(*T) int64
}

func (f field[T]) isCounter() bool { return strings.HasSuffix(f.name, "_total") }

// poolMetrics are the metrics of each series of pools.
var poolMetrics = slices.Concat(
	ofPoolStats(tallyFields, func(p *snapshot.PoolStats) *snapshot.Tally { return &p.Tally }),
	ofPoolStats(poolFields, func(p *snapshot.PoolStats) *snapshot.Pool { return &p.Pool }),
)

func ofPoolStats[T any](fields []field[T], part func(*snapshot.PoolStats) *T) (all []field[snapshot.PoolStats]) {
	for _, f := range fields {
		all = append(all, field[snapshot.PoolStats]{f.name, f.help, func(p *snapshot.PoolStats) int64 { return f.read(part(p)) }})
	}
	return all
}

// tallyFields exist both for the allocator and for each pool.
var tallyFields = []field[snapshot.Tally]{
	{"reserved_bytes", "Device memory held from the driver.", func(t *snapshot.Tally) int64 { return t.Reserved }},
	{"peak_reserved_bytes", "The most reserved since the peaks were reset.", func(t *snapshot.Tally) int64 { return t.PeakReserved }},
	{"live_bytes", "Memory in buffers that are not freed.", func(t *snapshot.Tally) int64 { return t.Live }},
	{"peak_live_bytes", "A bound on the most live since the peaks were reset.", func(t *snapshot.Tally) int64 { return t.PeakLive }},
	{"pending_bytes", "Freed memory that another stream may still use.", func(t *snapshot.Tally) int64 { return t.Pending }},
	{"held_bytes", "Freed memory that a graph uses.", func(t *snapshot.Tally) int64 { return t.Held }},
	{"scratch_bytes", "The working memory of graphs.", func(t *snapshot.Tally) int64 { return t.Scratch }},
	{"saved_bytes", "Pinned host memory that holds the contents of sleeping and read-only pools.", func(t *snapshot.Tally) int64 { return t.Saved }},
	{"cached_bytes", "Reserved memory that is idle.", func(t *snapshot.Tally) int64 { return t.Cached }},
	{"allocations_total", "Buffers allocated.", func(t *snapshot.Tally) int64 { return t.Allocs }},
	{"frees_total", "Buffers freed.", func(t *snapshot.Tally) int64 { return t.Frees }},
}

var allocatorFields = []field[snapshot.Stats]{
	{"limit_bytes", "The most that the allocator may reserve, or 0 for no limit.", func(s *snapshot.Stats) int64 { return s.Limit }},
	{"graph_peak_reserved_bytes", "The most that all graph pools have used at once since the peaks were reset.", func(s *snapshot.Stats) int64 { return s.GraphPeakReserved }},
	{"cache_misses_total", "Allocations that found no cached block.", func(s *snapshot.Stats) int64 { return s.Misses }},
	{"out_of_memory_total", "Allocations that failed for lack of memory.", func(s *snapshot.Stats) int64 { return s.OutOfMemory }},
	{"stitches_total", "Mappings made over scattered pages.", func(s *snapshot.Stats) int64 { return s.Stitches }},
	{"kept_mappings", "Stitched mappings kept for reuse.", func(s *snapshot.Stats) int64 { return int64(s.KeptMappings) }},
	{"streams", "Streams, made or adopted.", func(s *snapshot.Stats) int64 { return int64(s.Streams) }},
	{"leased_streams", "Streams that have a holder.", func(s *snapshot.Stats) int64 { return int64(s.LeasedStreams) }},
	{"pinned_reserved_bytes", "Host memory that is pinned.", func(s *snapshot.Stats) int64 { return s.PinnedReserved }},
	{"pinned_live_bytes", "Pinned host memory in buffers that are not freed.", func(s *snapshot.Stats) int64 { return s.PinnedLive }},
}

var poolFields = []field[snapshot.Pool]{
	{"limit_bytes", "The most that the pool may reserve, or 0 for no limit.", func(p *snapshot.Pool) int64 { return p.Limit }},
	{"handles", "Open handles to the pool.", func(p *snapshot.Pool) int64 { return int64(p.Handles) }},
	{"captures", "Open captures into the pool.", func(p *snapshot.Pool) int64 { return int64(p.Captures) }},
	{"graphs", "Live graphs of the pool.", func(p *snapshot.Pool) int64 { return int64(p.Graphs) }},
	{"asleep", "Pools that have given their pages back.", func(p *snapshot.Pool) int64 {
		if p.Asleep {
			return 1
		}
		return 0
	}},
}
