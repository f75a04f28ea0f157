package capture_test

import (
	"fmt"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
)

// A library may add a graph of its own to a capture, as one node. The buffers that
// it uses are then named only inside that child.
func TestBufferNamedOnlyInAChildGraphIsHeld(t *testing.T) {
	for depth := 1; depth <= 2; depth++ {
		t.Run(fmt.Sprint("depth-", depth), func(t *testing.T) {
			each(t, anywhere, func(r *rig) {
				in, out, library := r.filled(r.s, MiB, 1), r.filled(r.s, MiB, junk), r.stream()
				src, dst := r.On(r.s, in), r.On(r.s, out)
				work := func(s alloc.Stream) { r.addAt(s, dst, src, MiB, 1) }
				for range depth {
					child := r.rawCapture(library, func() { work(library) })
					work = func(s alloc.Stream) {
						r.do(s, func(raw cuda.Stream) error { return r.Device.CaptureGraph(raw, child.graph) })
					}
				}
				g := r.capture(func(*capture.Scope) { work(r.s) })

				r.Free(in)
				r.filled(r.s, MiB, junk)
				r.launch(r.s, g)
				r.expect(r.s, out, 2)
			})
		})
	}
}
