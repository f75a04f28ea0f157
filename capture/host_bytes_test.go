package capture_test

import (
	"context"
	"encoding/binary"
	"testing"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
)

func TestHostBytesWaitsForLaunchesOnOtherStreams(t *testing.T) {
	for _, how := range []string{"noted", "found in a node", "of a kept pool", "the graph is closed"} {
		t.Run(how, func(t *testing.T) {
			each(t, onSim, func(r *rig) {
				results, err := r.NewPool("results", alloc.Managed())
				r.Must(err)
				defer r.close(results)
				allocate := func() alloc.Buffer {
					b, err := results.Alloc(r.s, 4)
					r.Must(err)
					return b
				}
				b, unused, other := allocate(), allocate(), r.stream()
				p := r.On(r.s, b)
				g := r.captureIn(r.s, r.pool, func(c *capture.Scope) {
					switch how {
					case "of a kept pool":
						r.Must(c.KeepPool(results))
					case "noted":
						r.On(r.s, b)
					}
					r.do(r.s, func(raw cuda.Stream) error { return r.Driver().MemsetD32Async(p, 7, 1, raw) })
				})
				if how == "of a kept pool" { // the graph may use a buffer that is younger than it is
					unused = allocate()
				}
				resume := r.Hold(other)
				r.Must(g.Launch(other))
				if how == "the graph is closed" {
					r.close(g)
				}
				early := func(b alloc.Buffer) error {
					ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
					defer cancel()
					return errorOf(b.HostBytes(ctx))
				}
				r.wantError("before the launch has run", early(b), context.DeadlineExceeded)
				if how == "of a kept pool" {
					r.wantError("a younger buffer", early(unused), context.DeadlineExceeded)
				} else {
					r.Must(errorOf(unused.HostBytes(t.Context())))
				}
				resume()
				bytes, err := b.HostBytes(t.Context())
				r.Must(err)
				equal(r, "the result", binary.LittleEndian.Uint32(bytes), 7)
			})
		})
	}
}
