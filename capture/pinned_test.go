package capture_test

import (
	"bytes"
	"errors"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/snapshot"
)

func (r *rig) pinned(size int64, seed uint32) (alloc.Pinned, []byte) {
	p, err := r.AllocPinned(size)
	r.Must(err)
	data, err := p.Bytes()
	r.Must(err)
	copy(data, testdevice.Pattern(size, seed))
	return p, data
}

func TestCapturedCopy(t *testing.T) {
	const size = 64 * KiB
	for name, noted := range map[string]bool{"noted": true, "found": false} {
		t.Run(name, func(t *testing.T) {
			each(t, anywhere, func(r *rig) {
				source, _ := r.pinned(size, 1)
				target, targetBytes := r.pinned(size, junk)
				var from, to cuda.DevicePtr
				note := func() {
					var err error
					from, err = source.On(r.s)
					r.Must(err)
					to, err = target.On(r.s)
					r.Must(err)
				}
				note()
				g := r.capture(func(*capture.Scope) {
					if noted {
						note()
					}
					p := r.On(r.s, r.Alloc(r.s, size))
					r.do(r.s, func(raw cuda.Stream) error { return r.Driver().MemcpyAsync(p, from, size, raw) })
					r.addAt(r.s, p, p, size, 1)
					r.do(r.s, func(raw cuda.Stream) error { return r.Driver().MemcpyAsync(to, p, size, raw) })
				})
				r.Must(source.Free())
				r.Sync(r.s)
				r.Must(errorOf(r.TrimPinned(0)))
				other, _ := r.pinned(size, junk)
				r.launch(r.s, g)
				r.Sync(r.s)
				equal(r, "the copied bytes are right", bytes.Equal(targetBytes, testdevice.Pattern(size, 2)), true)

				equal(r, "pinned bytes held for the graph", r.Snapshot().Host().Bytes(snapshot.Held), size)
				r.close(g)
				r.Must(errors.Join(target.Free(), other.Free(), errorOf(r.TrimPinned(0))))
				equal(r, "pinned bytes once the graph is gone", r.Stats().PinnedReserved, 0)
			})
		})
	}
}
