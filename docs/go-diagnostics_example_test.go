package docs_test

import (
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/nvml"
	"github.com/gpumem/gpumem/metrics"
	"github.com/gpumem/gpumem/report"
	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/snapfile"
	"github.com/gpumem/gpumem/snapshot/snapjson"
)

func Example_snapshotOnFailure() {
	dir, err := os.MkdirTemp("", "gpumem")
	check(err)
	path := filepath.Join(dir, "oom.json")

	config := alloc.Config{
		Stacks:  alloc.SampledStacks,
		History: 1_000_000,
		SnapshotOnOutOfMemory: func(snap *snapshot.Snapshot) {
			if err := snapfile.Save(path, snapjson.Write, snap); err != nil {
				slog.Error("saving the snapshot", "error", err)
			}
		},
	}

	config.Limit = 256 << 20
	a, s := start(config)
	_, failure := s.Alloc(300 << 20)
	snaps, err := snapfile.Open(path)
	check(err)
	fmt.Println(failure != nil, snaps[0].AtFailure())
	check(a.Close(), os.RemoveAll(dir))
	// Output: true true
}

func Example_whoHoldsMemory() {
	a, s := start(alloc.Config{})

	x, err := s.Alloc(64 << 20)
	check(err)
	check(x.SetLabel("kv block"))

	snap := a.Snapshot()
	for _, holder := range snap.All().Holders() {
		fmt.Println(holder.Requested>>20, "MiB:", snap.Site(holder.Site))
	}
	// Output: 64 MiB: kv block

	check(x.Free(), a.Close())
}

func Example_serveDiagnostics() {
	a, _ := start(alloc.Config{})

	mux := http.NewServeMux()
	mux.Handle("/debug/gpumem/", report.Handler(a.Snapshot))

	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics.NewCollector("gpu0", a.Stats))
	mux.Handle("/metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))

	for _, path := range []string{"/debug/gpumem/", "/debug/gpumem/heap", "/metrics"} {
		response := httptest.NewRecorder()
		mux.ServeHTTP(response, httptest.NewRequest(http.MethodGet, path, nil))
		fmt.Println(path, response.Code, strings.Contains(response.Body.String(), "gpumem_reserved_bytes"))
	}
	check(a.Close())
	// Output:
	// /debug/gpumem/ 200 false
	// /debug/gpumem/heap 200 false
	// /metrics 200 true
}

func Example_otherProcesses() {
	var config alloc.Config
	if monitor, err := nvml.Open(); err == nil { // needs Linux
		defer func() { check(monitor.Close()) }()
		config.Monitor = monitor
	}

	a, _ := start(config)
	fmt.Println(a.Close())
	// Output: <nil>
}
