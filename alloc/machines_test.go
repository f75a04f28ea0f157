package alloc_test

import (
	"errors"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

// The simulated device stands in for machines that differ from the one that we test on.
func TestOtherMachines(t *testing.T) {
	for name, machine := range map[string]sim.Config{
		"an integrated GPU with a full page cache": {Integrated: true, PageCache: 640 * MiB},
		"WSL2, short when a page is created":       {NotReadyFrom: "MemCreate", NoRDMA: true, NoExport: true},
		"WSL2, short when a page is mapped":        {NotReadyFrom: "MemMap", NoRDMA: true, NoExport: true},
		"WSL2, short when access is granted":       {NotReadyFrom: "MemSetAccess", NoRDMA: true, NoExport: true},
		"mapping waits for the device":             {MappingWaits: true},
		"every call needs a context":               {NeedsContext: true},
		"a destroyed stream must not be touched":   {ReportDestroyedStreams: true},
	} {
		t.Run(name, func(t *testing.T) {
			machine.Memory = GiB
			f := openSim(t, machine, alloc.Config{})
			s := f.Lease()
			available, err := f.Available()
			f.Must(err)
			atMost(t, "what is missing from Available", GiB-available, 64*MiB)
			most := f.Alloc(s, 896*MiB)
			f.wantOutOfMemory(s.Alloc(256 * MiB))
			f.Free(most)

			raw, destroy := f.foreignStream()
			adopted := f.adopt(raw)
			b := f.Alloc(adopted, 64*MiB)
			f.Fill(adopted, b, 1)
			f.follow(s, adopted)
			f.Must(adopted.Release())
			destroy()
			g := f.capture(s, f.graphPool(), func() { f.Check(s, b, 1) })
			f.Must(errors.Join(g.Launch(s), g.Close(), b.Free()))
			f.Sync(s)
			f.trim(0)
			equal(t, "reserved", f.Stats().Reserved, 0)
		})
	}
}

func TestHitsGoOnWhileMappingWaitsForTheDevice(t *testing.T) {
	f := openSim(t, sim.Config{MappingWaits: true}, alloc.Config{})
	hot, cold := f.Lease(), f.Lease()
	kept := f.Alloc(hot, 256)
	resume := f.Hold(f.Lease())
	before, missed := f.sim.Calls("MemSetAccess"), make(chan error)
	go func() {
		b, err := cold.Alloc(GiB)
		missed <- errors.Join(err, b.Free())
	}()
	eventually(t, "the miss is in the driver", func() bool { return f.sim.Calls("MemSetAccess") > before })
	noHostWait(t, resume, func() { f.Free(f.Alloc(hot, 256), kept) })
	resume()
	f.Must(<-missed)
}

// Older NCCL turns on classic peer access by itself, which does not cover mapped pages.
func TestPeerAccessThatOtherCodeTurnsOn(t *testing.T) {
	for name, config := range map[string]alloc.Config{"Peers": {Peers: []cuda.Device{1}}, "NoVirtualMemory": {NoVirtualMemory: true}} {
		t.Run(name, func(t *testing.T) {
			f := openSim(t, sim.Config{Devices: 2}, config)
			s := f.Lease()
			b := f.Alloc(s, 4*MiB)
			peer, err := alloc.Open(alloc.Config{Driver: f.sim, Device: 1})
			f.Must(err)
			remote, err := peer.Stream(t.Context())
			f.Must(err)
			p := f.On(s, b)
			f.Must(remote.Do(func(raw cuda.Stream) error {
				if err := f.sim.CtxEnablePeerAccess(f.Context()); err != nil && !errors.Is(err, cuda.ErrPeerAccessAlreadyEnabled) {
					return err
				}
				return f.sim.Enqueue(raw, sim.Write(p, b.Size()))
			}))
			f.Must(errors.Join(peer.Close(), f.sim.Err(), b.Free()))
		})
	}
}
