package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strconv"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/metrics"
	"github.com/gpumem/gpumem/report"
)

func (f *fleet) handler() http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics.NewCollector("serve", f.allocator.Stats))

	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.Handle("GET /debug/gpumem/", report.Handler(f.allocator.Snapshot))
	mux.Handle("GET /{$}", http.RedirectHandler("/debug/gpumem/", http.StatusFound))
	mux.Handle("POST /sessions/{id}", f.jsonHandler(func(srv *server, r *http.Request) (any, error) {
		text, err := io.ReadAll(io.LimitReader(r.Body, maxTokens+1))
		if err != nil {
			return nil, err
		}
		return srv.extend(r.Context(), r.PathValue("id"), text)
	}))
	mux.Handle("DELETE /sessions/{id}", f.jsonHandler(func(srv *server, r *http.Request) (any, error) {
		return struct{}{}, srv.forget(r.PathValue("id"))
	}))
	mux.Handle("POST /reload", f.jsonHandler(func(srv *server, r *http.Request) (any, error) {
		version, err := srv.reload(r.Context())
		return map[string]int{"version": version}, err
	}))
	return http.NewCrossOriginProtection().Handler(mux)
}

// jsonHandler serves the model that the query names, or the first.
func (f *fleet) jsonHandler(serve func(*server, *http.Request) (any, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		number, err := strconv.Atoi(cmp.Or(r.URL.Query().Get("model"), "0"))
		if err != nil || number < 0 || number >= len(f.servers) {
			http.Error(w, fmt.Sprint("there is no such model: they are numbered from 0 to ", len(f.servers)-1), http.StatusNotFound)
			return
		}
		switch result, err := serve(f.servers[number], r); {
		case errors.Is(err, errLength):
			http.Error(w, err.Error(), http.StatusBadRequest)
		case errors.Is(err, errFull), errors.Is(err, alloc.ErrOutOfMemory):
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		case err != nil:
			http.Error(w, err.Error(), http.StatusInternalServerError)
		default:
			w.Header().Set("Content-Type", "application/json")
			if err := json.NewEncoder(w).Encode(result); err != nil {
				slog.Warn("an answer was not sent", "error", err)
			}
		}
	}
}
