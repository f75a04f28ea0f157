package metrics_test

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/metrics"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

func open(t *testing.T) *testalloc.Fixture {
	return testalloc.Open(t, testdevice.Sim(t, sim.Config{}), alloc.Config{})
}

// sumBy takes a metric through the text format and adds it up by one label.
func sumBy(t *testing.T, label, metric string, collectors ...prometheus.Collector) map[string]float64 {
	t.Helper()
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(collectors...)
	families, err := registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	var text bytes.Buffer
	for _, family := range families {
		if _, err := expfmt.MetricFamilyToText(&text, family); err != nil {
			t.Fatal(err)
		}
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	parsed, err := parser.TextToMetricFamilies(&text)
	if err != nil {
		t.Fatal(err)
	}
	sums := map[string]float64{}
	for _, m := range parsed[metric].GetMetric() {
		for _, pair := range m.GetLabel() {
			if pair.GetName() == label {
				sums[pair.GetValue()] += m.GetGauge().GetValue() + m.GetCounter().GetValue()
			}
		}
	}
	return sums
}

func TestPoolNamesStayText(t *testing.T) {
	f := open(t)
	s := f.Lease()
	const awkward = "a\"} 1\ngpumem_live_bytes{b=\"\\"
	for i, name := range []string{"kv", "kv", awkward, "bad\xff", "bad\xfe", "键"} {
		pool, err := f.NewPool(name)
		f.Must(err)
		b, err := pool.Alloc(s, 1024<<i)
		f.Must(err)
		defer f.Free(b)
	}
	got := sumBy(t, "pool", "gpumem_pool_live_bytes", metrics.NewCollector("gpu\xff", f.Stats))
	want := map[string]float64{f.Stats().Pools[0].Name: 0, "kv": 3 << 10, awkward: 4 << 10, "bad\uFFFD": 24 << 10, "键": 32 << 10}
	if !maps.Equal(got, want) {
		t.Errorf("live bytes by pool = %#v, want %#v", got, want)
	}
}

func TestAllocatorsShareARegistry(t *testing.T) {
	busy, closed := open(t), open(t)
	defer busy.Free(busy.Alloc(busy.Lease(), 4096))
	closed.Must(closed.Close())
	got := sumBy(t, "allocator", "gpumem_live_bytes", metrics.NewCollector("busy", busy.Stats), metrics.NewCollector("closed", closed.Stats))
	if want := map[string]float64{"busy": 4096, "closed": 0}; !maps.Equal(got, want) {
		t.Errorf("live bytes by allocator = %v, want %v", got, want)
	}

	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics.NewCollector("gpu", busy.Stats))
	if err := registry.Register(metrics.NewCollector("gpu", closed.Stats)); !errors.As(err, new(prometheus.AlreadyRegisteredError)) {
		t.Errorf("registering a name twice: %v", err)
	}
}

func TestShortLivedPoolsAddNoSeriesWithoutEnd(t *testing.T) {
	var stats snapshot.Stats
	collector := metrics.NewCollector("gpu", func() snapshot.Stats { return stats })
	newPool := func(id int, name string) snapshot.PoolStats {
		return snapshot.PoolStats{Pool: snapshot.Pool{ID: pools.ID(id), Name: name}, Tally: snapshot.Tally{Allocs: 3}}
	}
	ever, last := map[string]float64{}, map[string]float64{}
	for round := range 10 {
		stats.Pools = []snapshot.PoolStats{newPool(1000*round+1, "request")}
		for i := range 50 {
			stats.Pools = append(stats.Pools, newPool(1000*round+2+i, fmt.Sprint("job ", round, "-", i)))
		}
		if round >= 5 {
			stats.Pools = append(stats.Pools, newPool(1<<20, "late, but lasting"))
		}
		last = sumBy(t, "pool", "gpumem_pool_allocations_total", collector)
		maps.Copy(ever, last)
	}
	if _, own := last["late, but lasting"]; len(ever) != 130 || !own {
		t.Errorf("511 pools had %d series; the lasting one has its own: %v", len(ever), own)
	}
	var total float64
	for _, allocs := range ever {
		total += allocs
	}
	if last["request"] != 30 || total != 511*3 {
		t.Errorf("ten pools of one name count %v allocations, and all count %v; want 30 and %d", last["request"], total, 511*3)
	}
}

// number gives each integer field of a struct a value of its own, and notes its name.
func number(v reflect.Value, prefix string, names map[float64]string) {
	for field, value := range v.Fields() {
		switch {
		case value.CanInt():
			value.SetInt(int64(100 + len(names)))
			names[float64(value.Int())] = prefix + field.Name
		case field.Anonymous:
			number(value, prefix, names)
		}
	}
}

func TestEveryCounterIsExportedUnderItsName(t *testing.T) {
	stats := snapshot.Stats{Pools: []snapshot.PoolStats{{Pool: snapshot.Pool{Asleep: true}}}}
	names := map[float64]string{1: "poolAsleep"}
	number(reflect.ValueOf(&stats).Elem(), "", names)
	number(reflect.ValueOf(&stats.Pools[0]).Elem(), "pool", names)
	collector := metrics.NewCollector("gpu", func() snapshot.Stats { return stats })
	if problems, err := testutil.CollectAndLint(collector); err != nil || len(problems) > 0 {
		t.Errorf("lint: %v, %v", problems, err)
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector)
	families, err := registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	asField := strings.NewReplacer("gpumem", "", "_bytes", "", "_total", "", "cache_", "", "allocations", "allocs", "_", "")
	for _, family := range families {
		m := family.GetMetric()[0]
		value := m.GetGauge().GetValue() + m.GetCounter().GetValue()
		if spelled := asField.Replace(family.GetName()); !strings.EqualFold(spelled, names[value]) {
			t.Errorf("%s has the value of field %q", family.GetName(), names[value])
		}
		delete(names, value)
	}
	if len(names) > 0 {
		t.Errorf("not exported: %v", names)
	}
}

func BenchmarkScrape(b *testing.B) {
	for _, count := range []int{10, 100, 1000} {
		b.Run(fmt.Sprintf("pools=%d", count), func(b *testing.B) {
			stats := snapshot.Stats{Pools: make([]snapshot.PoolStats, count)}
			for i := range stats.Pools {
				stats.Pools[i].ID, stats.Pools[i].Name = pools.ID(i), fmt.Sprint(i)
			}
			registry := prometheus.NewRegistry()
			registry.MustRegister(metrics.NewCollector("gpu", func() snapshot.Stats { return stats }))
			for b.Loop() {
				if _, err := registry.Gather(); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
