package capture_test

import (
	"math/rand/v2"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
)

// BenchmarkLend times entering and leaving lent work that allocates one buffer.
func BenchmarkLend(b *testing.B) {
	for name, count := range map[string]int{"one-stream": 1, "two-streams-in-turn": 2} {
		b.Run(name, func(b *testing.B) {
			onGPU[0].run(b, func(r *rig) {
				streams := []alloc.Stream{r.s, r.stream()}[:count]
				r.launch(r.s, r.hungry(r.s, r.pool, 2*GiB))
				var s alloc.Stream
				work := func(*capture.Lent) error { return errorOf(s.Alloc(GiB)) }
				s = r.s
				r.Must(r.pool.Lend(s, work))
				for i := 0; b.Loop(); i++ {
					s = streams[i%len(streams)]
					r.Must(r.pool.Lend(s, work))
				}
			})
		})
	}
}

// BenchmarkPrefillBesideGraphs reports the memory of graphs with 2 GiB of scratch, and of
// eager work that peaks at 2 GiB. bench/peers/prefill.py does the same in PyTorch.
func BenchmarkPrefillBesideGraphs(b *testing.B) {
	for _, way := range []string{"apart", "lent"} {
		b.Run(way, func(b *testing.B) {
			onGPU[0].run(b, func(r *rig) {
				g, random := r.hungry(r.s, r.pool, 2*GiB), rand.New(rand.NewPCG(3, 4))
				for b.Loop() {
					if way == "lent" {
						r.lend(r.s, func(*capture.Lent) { r.prefill(r.s, 2*GiB, random) })
					} else {
						r.Must(r.s.Scope(func(*alloc.Scope) error { r.prefill(r.s, 2*GiB, random); return nil }))
					}
					r.launch(r.s, g)
					r.Sync(r.s)
				}
				b.ReportMetric(float64(r.Stats().PeakReserved)/MiB, "peak-MiB")
			})
		})
	}
}
