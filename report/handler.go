package report

import (
	"bytes"
	"cmp"
	"io"
	"net/http"
	"path"
	"slices"
	"strconv"

	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/heapprof"
	"github.com/gpumem/gpumem/snapshot/snapfile"
	"github.com/gpumem/gpumem/snapshot/snapjson"
	"github.com/gpumem/gpumem/snapshot/torch"
)

type download struct {
	Name, Title string
	contentType string
	write       snapfile.Format
}

var downloads = []download{
	{"heap", "pprof profile", "application/octet-stream", heapprof.Write},
	{"snapshot.json", "JSON", "application/json", snapjson.Write},
	{"snapshot.pickle", "PyTorch pickle", "application/octet-stream", torch.Write},
}

// Handler serves a fresh snapshot from source for each request. Mount it under
// any prefix:
//
//	mux.Handle("/debug/gpumem/", report.Handler(a.Snapshot))
//
// Under the prefix, "heap" is the pprof profile, "snapshot.json" and
// "snapshot.pickle" are the snapshot, and anything else is the page. The query
// ?file=NAME picks one of these too. The page reloads itself every few seconds
// until its reader explores it, and has a timeline if the history is on. As with
// net/http/pprof, whoever can reach the handler sees the program's call stacks.
func Handler(source func() *snapshot.Snapshot) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodGet && r.Method != http.MethodHead {
			w.Header().Set("Allow", "GET, HEAD")
			http.Error(w, "only GET and HEAD are allowed", http.StatusMethodNotAllowed)
			return
		}
		file, asked := download{contentType: "text/html; charset=utf-8", write: servedPage}, r.URL.Query().Get("file")
		_, last := path.Split(r.URL.Path)
		name := cmp.Or(asked, last)
		if i := slices.IndexFunc(downloads, func(d download) bool { return d.Name == name }); i >= 0 {
			file = downloads[i]
		} else if asked != "" {
			http.Error(w, "the files are heap, snapshot.json and snapshot.pickle", http.StatusNotFound)
			return
		}
		snap := source()
		if snap == nil {
			http.Error(w, "there is no snapshot to show", http.StatusServiceUnavailable)
			return
		}
		// The body is made first, so that a failure is not served as a short file.
		var body bytes.Buffer
		if err := file.write(&body, snap); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		w.Header().Set("Content-Type", file.contentType)
		w.Header().Set("Content-Length", strconv.Itoa(body.Len()))
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Cache-Control", "no-store")
		_, _ = body.WriteTo(w) // it fails only if the client has gone
	})
}

func servedPage(w io.Writer, snaps ...*snapshot.Snapshot) error {
	return Options{}.writePage(w, downloads, snaps)
}
