//go:build linux

package service

import (
	"sync"
	"testing"

	"github.com/gpumem/gpumem/cuda/sim"
)

// Device 0 is stuck in a driver call. A call on device 1 that waited for it would hang the test.
func TestOneDeviceNeverBlocksAnother(t *testing.T) {
	for name, c := range map[string]struct {
		method string
		stuck  func(r *rig, s Stream, saved ID)
	}{
		"a miss":    {"MemSetAccess", func(r *rig, s Stream, _ ID) { must(r.Alloc(s, 512*mib, 0, 0)) }},
		"a trim":    {"EventSynchronize", func(r *rig, _ Stream, _ ID) { report(r.Trim(0, nil, 0)) }},
		"a restore": {"EventSynchronize", func(r *rig, _ Stream, saved ID) { report(r.RestoreCheckpoint(saved)) }},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			s, side, far := r.stream(0, Announced), r.stream(0, Announced), r.stream(1, Announced)
			pool := must(r.OpenPool(0, "graphs", GraphPool))
			output := r.written(s, mib, pool)
			saved := must(r.SaveCheckpoint(pool))
			r.ok(r.Use(output, side))
			r.follow(side, s)
			r.kernel(side, sim.Read(output, mib))
			r.ok(r.Free(output, 0))

			var first sync.Once
			var calls sync.WaitGroup
			entered, resume := make(chan struct{}), make(chan struct{})
			r.sim.SetHook(func(method string) {
				mine := false
				if method == c.method {
					first.Do(func() { mine = true })
				}
				if mine {
					close(entered)
					<-resume
				}
			})
			calls.Go(func() { c.stuck(r, s, saved) })
			<-entered
			calls.Go(func() { must(r.Stats(0)) })

			r.ok(r.Free(r.written(far, 4*mib, 0), 0))
			r.capture(far, must(r.OpenPool(1, "graphs", GraphPool)), func() { r.written(far, mib, 0) })
			r.ok(r.Trim(1, nil, 0))
			if got := must(r.Stats(1)).All.Buffers.Added; got != 2 {
				t.Errorf("device 1 has had %d buffers", got)
			}
			close(resume)
			calls.Wait()
			if got := r.stats().Small.Buffers.Removed; got != 1 {
				t.Errorf("device 0 has freed %d small buffers", got)
			}
		})
	}
}

func TestAGraphKeepsAPeersBuffer(t *testing.T) {
	for _, declared := range []bool{false, true} {
		r := newRig(t)
		r.ok(r.AddPeer(0, 1))
		home, far := r.stream(0, Announced), r.stream(1, Announced)
		input := r.written(home, 32*mib, 0)
		r.sync(home)
		id, exec := r.capture(far, must(r.OpenPool(1, "graphs", GraphPool)), func() {
			if declared {
				r.ok(r.Use(input, far))
			}
			r.kernel(far, sim.Read(input+16*mib, mib))
		})
		r.ok(r.Free(input, 0))
		r.ok(r.Trim(0, nil, 0))
		r.launch(exec, far)
		r.sync(far)
		if held := r.stats().Held; held != 32*mib {
			t.Errorf("declared %t: %d bytes are held", declared, held)
		}
		r.GraphFinished(id)
		r.ok(r.Trim(0, nil, 0))
		if reserved := r.stats().Reserved; reserved != 0 {
			t.Errorf("declared %t: %d bytes are reserved once the graph has gone", declared, reserved)
		}
	}
}
