//go:build linux && cgo

package capi

import (
	"testing"
	"time"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/ctable"
)

// Another thread announces and begins a capture after synchronize has looked for captures.
func TestSynchronizeSparesACaptureThatIsAnnouncedMeanwhile(t *testing.T) {
	m := &machine{}
	err := within(time.Minute, func() {
		m.start(trial{t})
		s := &stream{Stream: ctable.Stream{Handle: m.newRawStream(0)}}
		pool := get(table.PoolOpen(0, "graphs", ctable.GraphPool))
		var id uint64
		var captureErr error
		begun := make(chan struct{})
		m.dev.Sim.SetHook(func(method string) {
			if method != "CtxSynchronize" {
				return
			}
			go func() {
				defer close(begun)
				captureErr = caught(func() {
					id = get(table.CaptureBegin(s.Stream, pool))
					m.raw(0, func(d *sim.Driver) error { return d.StreamBeginCapture(s.Handle, cuda.CaptureRelaxed) })
				})
			}()
			select {
			case <-begun:
			case <-time.After(200 * time.Millisecond): // capture_begin is waiting, as it should
			}
			if err := meanwhile(askEveryDevice); err != nil {
				t.Errorf("calls beside the capture_begin that waits: %v", err)
			}
		})
		must(table.Synchronize(0))
		<-begun
		must(captureErr)
		m.raw(0, func(d *sim.Driver) error { return d.GraphDestroy(get(d.StreamEndCapture(s.Handle))) })
		must(table.CaptureEnd(id, 0))
		must(table.Close())
		m.destroyRaw(s)
		m.checkNothingLeft()
	})
	if err != nil {
		t.Fatal(err)
	}
}
