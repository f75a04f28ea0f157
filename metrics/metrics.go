// Package metrics exports an allocator's counters to Prometheus.
//
// Every series has the label "allocator". Those named gpumem_pool_* also have
// "pool", the pool's name, and "kind". Pools that agree in both are added up, and
// past 128 names so are short-lived ones, under "(other)". No allocator has more than
// 256 names, so pools that come and go add no series without end.
package metrics

import (
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpumem/gpumem/snapshot"
)

// NewCollector returns a collector that calls stats once for each scrape:
//
//	prometheus.MustRegister(metrics.NewCollector("gpu0", a.Stats))
//
// Each allocator on a registry needs a name of its own.
func NewCollector(allocator string, stats func() snapshot.Stats) prometheus.Collector {
	fixed := prometheus.Labels{"allocator": labelValue(allocator)}
	return &collector{
		stats:     stats,
		allocator: describe(allocatorFields, "gpumem_", nil, fixed),
		pool:      describe(poolFields, "gpumem_pool_", []string{"pool", "kind"}, fixed),
		series:    poolSeries{counters: map[series]map[string]int64{}},
	}
}

// labelValue replaces invalid UTF-8, which would fail the whole scrape.
func labelValue(name string) string { return strings.ToValidUTF8(name, "\uFFFD") }

type collector struct {
	stats           func() snapshot.Stats
	allocator, pool []*prometheus.Desc // of allocatorFields and poolFields, in order
	series          poolSeries
}

func (c *collector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range slices.Concat(c.allocator, c.pool) {
		out <- desc
	}
}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	stats, bySeries := c.series.scrape(c.stats)
	for i, f := range allocatorFields {
		out <- f.metric(c.allocator[i], f.read(&stats))
	}
	for in, values := range bySeries {
		for i, f := range poolFields {
			out <- f.metric(c.pool[i], values[i], in.name, in.kind.String())
		}
	}
}

func describe[T any](fields []field[T], prefix string, labels []string, fixed prometheus.Labels) (descs []*prometheus.Desc) {
	for _, f := range fields {
		descs = append(descs, prometheus.NewDesc(prefix+f.name, f.help, labels, fixed))
	}
	return descs
}
