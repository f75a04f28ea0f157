package capture_test

import (
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
)

func TestInputFreedByAddressInItsCaptureIsHeld(t *testing.T) {
	each(t, anywhere, func(r *rig) {
		// A free by address has a fast path, for memory where it has found a buffer before.
		r.Must(r.FreeAddress(r.On(r.s, r.Alloc(r.s, MiB))))
		in := r.On(r.s, r.filled(r.s, MiB, 1))

		var out alloc.Buffer
		g := r.capture(func(*capture.Scope) {
			out = r.Alloc(r.s, MiB)
			r.addAt(r.s, r.On(r.s, out), in, MiB, 1)
			r.Must(r.FreeAddress(in))
		})
		r.filled(r.s, MiB, junk)
		r.launch(r.s, g)
		r.expect(r.s, out, 2)
	})
}
