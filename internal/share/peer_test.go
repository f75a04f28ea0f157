//go:build unix

package share_test

import (
	"errors"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

type span struct {
	addr cuda.DevicePtr
	size int64
}

func (r rig) everyKind() map[string]span {
	imported := r.importPages(r.export(r.keep(r.s.Alloc(MiB))))
	all := map[string]span{"imported": {imported.Addr, imported.Size}}
	add := func(kind string, b alloc.Buffer) { all[kind] = span{r.On(r.s, b), b.Size()} }
	add("stitched", r.stitched())
	add("ordinary", r.keep(r.s.Alloc(40*MiB)))
	add("plain", r.keep(r.pool(alloc.PlainSegments()).Alloc(r.s, MiB)))
	add("a graph's", r.output())
	return all
}

// wantWrites writes each span from the rig's device.
func (r rig) wantWrites(spans map[string]span, want error) {
	r.t.Helper()
	for kind, s := range spans {
		r.Must(r.s.Do(func(raw cuda.Stream) error { return r.Device.Fill(raw, s.addr, s.size, 1) }))
		r.Sync(r.s)
		testalloc.WantError(r.t, "writing "+kind+" memory", r.Device.Sim.Err(), want)
		r.Device.Sim.ClearErr()
	}
}

func TestAddPeerCoversPresentAndFutureMemory(t *testing.T) {
	d := testdevice.Sim(t, sim.Config{Devices: 3})
	owner, peer, stranger := open(t, d, alloc.Config{}), open(t, d, alloc.Config{Device: 1}), open(t, d, alloc.Config{Device: 2})
	present := owner.everyKind()
	sleeper := owner.pool(alloc.Sleepable())
	asleep := owner.keep(sleeper.Alloc(owner.s, MiB))
	owner.Must(sleeper.Sleep(t.Context(), alloc.DiscardContents))
	peer.wantWrites(present, sim.ErrBadAccess)

	owner.Must(owner.AddPeer(1))
	owner.Must(sleeper.Wake())
	present["woken"] = span{owner.On(owner.s, asleep), MiB}
	peer.wantWrites(present, nil)
	owner.wantWrites(present, nil)
	stranger.wantWrites(present, sim.ErrBadAccess)
	peer.wantWrites(owner.everyKind(), nil)

	d.Sim.Fail(sim.Failure{Nth: 1})
	defer d.Sim.Heal()
	for _, known := range []cuda.Device{0, 1} {
		if err := owner.AddPeer(known); err != nil || d.Sim.Injected() > 0 {
			t.Errorf("adding device %d again called the driver: %v", known, err)
		}
	}
}

func TestAddPeerCanBeRepeatedAfterAFailure(t *testing.T) {
	for nth, failed := 1, true; failed; nth++ {
		d := testdevice.Sim(t, sim.Config{Devices: 2})
		owner, peer := open(t, d, alloc.Config{}), open(t, d, alloc.Config{Device: 1})
		present := owner.everyKind()
		d.Sim.Fail(sim.Failure{Nth: nth})
		err := owner.AddPeer(1)
		if d.Sim.Heal(); err != nil {
			owner.Must(owner.AddPeer(1))
		}
		peer.wantWrites(present, nil)
		failed = d.Sim.Injected() > 0
	}
}

func TestAddPeerRefusals(t *testing.T) {
	r := open(t, testdevice.Sim(t, sim.Config{}), alloc.Config{})
	testalloc.WantError(t, "a device that does not exist", r.AddPeer(5), cuda.ErrInvalidDevice)
	r.Free(r.Alloc(r.s, MiB))
	r.Must(r.Close())
	testalloc.WantError(t, "a closed allocator", r.AddPeer(0), alloc.ErrClosed)
}

func TestAGraphKeepsAPeersBufferWhicheverClosesFirst(t *testing.T) {
	for _, ownerFirst := range []bool{false, true} {
		d := testdevice.Sim(t, sim.Config{Devices: 2, Lazy: true})
		owner, peer := testalloc.Open(t, d, alloc.Config{}), testalloc.Open(t, d, alloc.Config{Device: 1})
		home, far := owner.Lease(), peer.Lease()
		input := owner.Alloc(home, MiB)
		p := owner.On(home, input)
		pool, err := capture.NewPool(peer.Allocator, "graphs")
		peer.Must(errors.Join(err, owner.AddPeer(1)))
		g, err := capture.Run(t.Context(), far, pool, func(*capture.Scope) error {
			return far.Do(func(raw cuda.Stream) error { return d.Sim.Enqueue(raw, sim.Read(p, MiB)) })
		})
		peer.Must(errors.Join(err, g.Launch(far), input.Free()))
		testalloc.Equal(t, "held", owner.Stats().Held, MiB)
		if ownerFirst {
			peer.Must(errors.Join(owner.Close(), g.Close()))
		} else {
			peer.Must(peer.Close())
		}
		testalloc.Equal(t, "held in the end", owner.Stats().Held, 0)
	}
}

// The driver does not show a conditional's body, which may use a peer's memory too.
func TestAGraphWithAConditionalKeepsAPeersLiveBuffers(t *testing.T) {
	d := testdevice.Sim(t, sim.Config{Devices: 2, Lazy: true})
	owner, peer := testalloc.Open(t, d, alloc.Config{Peers: []cuda.Device{1}}), testalloc.Open(t, d, alloc.Config{Device: 1})
	input, far := owner.Alloc(owner.Lease(), MiB), peer.Lease()
	pool, err := capture.NewPool(peer.Allocator, "graphs")
	peer.Must(err)
	g, err := capture.Run(t.Context(), far, pool, func(*capture.Scope) error {
		return far.Do(func(raw cuda.Stream) error { return d.CaptureNode(raw, cuda.NodeConditional) })
	})
	peer.Must(errors.Join(err, input.Free()))
	testalloc.Equal(t, "held", owner.Stats().Held, MiB)
	peer.Must(g.Close())
	testalloc.Equal(t, "held once the graph is closed", owner.Stats().Held, 0)
}
