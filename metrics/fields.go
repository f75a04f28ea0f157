package metrics

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpumem/gpumem/snapshot"
)

// field is one metric.
type field[T any] struct {
	name, help string
	read       func(*T) int64
}

func (f field[T]) isCounter() bool { return strings.HasSuffix(f.name, "_total") }

func (f field[T]) metric(desc *prometheus.Desc, value int64, labels ...string) prometheus.Metric {
	kind := prometheus.GaugeValue
	if f.isCounter() {
		kind = prometheus.CounterValue
	}
	return prometheus.MustNewConstMetric(desc, kind, float64(value), labels...)
}

// withTally returns fields, and tallyFields as read from the tally of a T.
func withTally[T any](tally func(*T) *snapshot.Tally, fields []field[T]) []field[T] {
	for _, f := range tallyFields {
		fields = append(fields, field[T]{f.name, f.help, func(from *T) int64 { return f.read(tally(from)) }})
	}
	return fields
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
	{"spilled_bytes", "Host memory under buffers that the device had no room for.", func(t *snapshot.Tally) int64 { return t.Spilled }},
	{"cached_bytes", "Reserved memory that is idle.", func(t *snapshot.Tally) int64 { return t.Cached }},
	{"allocations_total", "Buffers allocated.", func(t *snapshot.Tally) int64 { return t.Allocs }},
	{"frees_total", "Buffers freed.", func(t *snapshot.Tally) int64 { return t.Frees }},
}

var allocatorFields = withTally(func(s *snapshot.Stats) *snapshot.Tally { return &s.Tally }, []field[snapshot.Stats]{
	{"limit_bytes", "The most that the allocator may reserve, or 0 for no limit.", func(s *snapshot.Stats) int64 { return s.Limit }},
	{"graph_peak_reserved_bytes", "The most that all graph pools have used at once since the peaks were reset.", func(s *snapshot.Stats) int64 { return s.GraphPeakReserved }},
	{"cache_misses_total", "Allocations that found no cached block.", func(s *snapshot.Stats) int64 { return s.Misses }},
	{"out_of_memory_total", "Allocations that failed for lack of memory.", func(s *snapshot.Stats) int64 { return s.OutOfMemory }},
	{"stitches_total", "Mappings made over scattered pages.", func(s *snapshot.Stats) int64 { return s.Stitches }},
	{"kept_mappings", "Stitched mappings kept for reuse.", func(s *snapshot.Stats) int64 { return int64(s.KeptMappings) }},
	{"streams", "Streams, made or adopted.", func(s *snapshot.Stats) int64 { return int64(s.Streams) }},
	{"leased_streams", "Streams that have a holder.", func(s *snapshot.Stats) int64 { return int64(s.LeasedStreams) }},
	{"spill_reserved_bytes", "Host memory held for spilling, in use or idle.", func(s *snapshot.Stats) int64 { return s.SpillReserved }},
	{"peak_spill_reserved_bytes", "The most held for spilling since the peaks were reset.", func(s *snapshot.Stats) int64 { return s.PeakSpillReserved }},
	{"spill_limit_bytes", "The most that may be held for spilling.", func(s *snapshot.Stats) int64 { return s.SpillLimit }},
	{"spills_total", "Allocations that got host memory.", func(s *snapshot.Stats) int64 { return s.Spills }},
	{"pinned_reserved_bytes", "Host memory that is pinned.", func(s *snapshot.Stats) int64 { return s.PinnedReserved }},
	{"pinned_live_bytes", "Pinned host memory in buffers that are not freed.", func(s *snapshot.Stats) int64 { return s.PinnedLive }},
})

// poolFields are the metrics of each series of pools.
var poolFields = withTally(func(p *snapshot.PoolStats) *snapshot.Tally { return &p.Tally }, []field[snapshot.PoolStats]{
	{"limit_bytes", "The most that the pool may reserve, or 0 for no limit.", func(p *snapshot.PoolStats) int64 { return p.Limit }},
	{"handles", "Open handles to the pool.", func(p *snapshot.PoolStats) int64 { return int64(p.Handles) }},
	{"captures", "Open captures into the pool.", func(p *snapshot.PoolStats) int64 { return int64(p.Captures) }},
	{"graphs", "Live graphs of the pool.", func(p *snapshot.PoolStats) int64 { return int64(p.Graphs) }},
	{"asleep", "Pools that have given their pages back.", func(p *snapshot.PoolStats) int64 {
		if p.Asleep {
			return 1
		}
		return 0
	}},
})
