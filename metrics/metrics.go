// Package metrics exports an allocator's counters to Prometheus.
//
// Every series has the label "allocator". Those named gpumem_pool_* also have
// "pool", the pool's name, and "kind". Pools that agree in both are added up, and
// past 128 names so are short-lived ones, under "(other)". No allocator has more than
// 256 names, so pools that come and go add no series without end.
package metrics

import (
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
		total:     describe(tallyFields, "gpumem_", nil, fixed),
		allocator: describe(allocatorFields, "gpumem_", nil, fixed),
		pool:      describe(poolMetrics, "gpumem_pool_", []string{"pool", "kind"}, fixed),
		series:    poolSeries{counters: map[series]map[string]int64{}},
	}
}

// labelValue replaces invalid UTF-8, which would fail the whole scrape.
func labelValue(name string) string { return strings.ToValidUTF8(name, "\uFFFD") }

type collector struct {
	stats     func() snapshot.Stats
	total     family[snapshot.Tally]
	allocator family[snapshot.Stats]
	pool      family[snapshot.PoolStats]
	series    poolSeries
}

func (c *collector) Describe(out chan<- *prometheus.Desc) {
	for _, descs := range [][]*prometheus.Desc{c.total.descs, c.allocator.descs, c.pool.descs} {
		for _, desc := range descs {
			out <- desc
		}
	}
}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	stats, bySeries := c.series.scrape(c.stats)
	c.total.collect(out, &stats.Tally)
	c.allocator.collect(out, &stats)
	for in, values := range bySeries {
		for i, value := range values {
			out <- c.pool.metric(i, value, in.name, in.kind.String())
		}
	}
}

// family is the metrics that are read from one T.
type family[T any] struct {
	fields []field[T]
	descs  []*prometheus.Desc
}

func describe[T any](fields []field[T], prefix string, labels []string, fixed prometheus.Labels) family[T] {
	f := family[T]{fields: fields}
	for _, field := range fields {
		f.descs = append(f.descs, prometheus.NewDesc(prefix+field.name, field.help, labels, fixed))
	}
	return f
}

func (f family[T]) collect(out chan<- prometheus.Metric, from *T) {
	for i, field := range f.fields {
		out <- f.metric(i, field.read(from))
	}
}

func (f family[T]) metric(i int, value int64, labels ...string) prometheus.Metric {
	kind := prometheus.GaugeValue
	if f.fields[i].isCounter() {
		kind = prometheus.CounterValue
	}
	return prometheus.MustNewConstMetric(f.descs[i], kind, float64(value), labels...)
}
