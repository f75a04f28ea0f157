package alloc_test

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"os"
	"os/exec"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

func TestPeers(t *testing.T) {
	for name, c := range map[string]struct {
		peers []cuda.Device
		want  error
	}{
		"none":   {nil, sim.ErrBadAccess},
		"listed": {[]cuda.Device{1, 0, 1}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			d := testdevice.Sim(t, sim.Config{Devices: 2})
			owner, peer := open(t, d, alloc.Config{Peers: c.peers}), open(t, d, alloc.Config{Device: 1})
			s, theirs := owner.Lease(), peer.Lease()
			owner.Must(s.Scope(func(*alloc.Scope) error {
				kept := owner.scatter(s, 2, 32*MiB)
				for kind, b := range map[string]alloc.Buffer{
					"paged": kept[0], "stitched": owner.Alloc(s, 64*MiB), "plain": owner.allocIn(owner.pool("p", alloc.PlainSegments()), s, MiB),
				} {
					owner.Must(errors.Join(theirs.Wait(owner.record(s)),
						theirs.Do(func(raw cuda.Stream) error { return d.Fill(raw, owner.On(s, b), b.Size(), 1) }), s.Wait(peer.record(theirs))))
					wantError(t, "writing "+kind+" memory from the other device", d.Sim.Err(), c.want)
					d.Sim.ClearErr()
				}
				return nil
			}))
		})
	}
}

func TestOpenLeaksNothingWhenACallFails(t *testing.T) {
	for nth := 1; ; nth++ {
		d := testdevice.Sim(t, sim.Config{Devices: 2})
		d.Sim.Fail(sim.Failure{Nth: nth})
		a, err := alloc.Open(alloc.Config{Driver: d.Driver, Peers: []cuda.Device{1}, Logger: slog.New(slog.DiscardHandler)})
		if d.Sim.Heal(); err != nil {
			wantError(t, "opening", err, cuda.ErrUnknown)
			continue
		}
		if err := a.Close(); err != nil {
			t.Errorf("closing after call %d failed: %v", nth, err)
		}
		if d.Sim.Injected() == 0 {
			return
		}
	}
}

func TestAnotherContext(t *testing.T) {
	d := testdevice.Sim(t, sim.Config{Devices: 2})
	first, second := open(t, d, alloc.Config{}), open(t, d, alloc.Config{Device: 1})
	wantError(t, "a context of another device", errOf(alloc.Open(alloc.Config{Driver: d.Driver, Context: second.Context()})), alloc.ErrInvalid)
	wantError(t, "a stream of another context", errOf(first.Adopt(second.Raw(second.Lease()))), alloc.ErrInvalid)

	retains := d.Sim.Usage().ContextRetains
	guest := open(t, d, alloc.Config{Device: 1, Context: second.Context()})
	guest.churn(guest.Lease(), MiB)
	equal(t, "the context", guest.Context(), second.Context())
	guest.Must(guest.Close())
	equal(t, "retains of a context that was given", d.Sim.Usage().ContextRetains, retains)
}

// shareable returns a view in the middle of a plain segment, with pattern 1.
func (f fixture) shareable(s alloc.Stream) (view alloc.Buffer, export alloc.Export) {
	pool := f.pool("shared", alloc.PlainSegments())
	f.allocIn(pool, s, 4*KiB)
	view, err := f.allocIn(pool, s, 64*KiB).Slice(KiB, 32*KiB)
	f.Must(err)
	f.Fill(s, view, 1)
	f.Sync(s)
	export, err = view.Export()
	f.Must(err)
	equal(f.tb, "the export's offset and size", [2]int64{export.Offset, export.Size}, [2]int64{5 * KiB, 32 * KiB})
	return view, export
}

// increment turns an export's pattern into the next one, with no wait before Close.
func (f fixture) increment(export alloc.Export) *alloc.Import {
	m, err := f.Import(export)
	f.Must(err)
	f.Must(f.Lease().Do(func(raw cuda.Stream) error { return f.Device.Add(raw, m.Addr, m.Addr, m.Size, 1) }))
	return m
}

func TestIPCWithASecondProcess(t *testing.T) {
	const variable = "GPUMEM_TEST_EXPORT"
	f := open(t, testdevice.GPU(t), alloc.Config{})
	if text := os.Getenv(variable); text != "" {
		var export alloc.Export
		f.Must(json.Unmarshal([]byte(text), &export))
		first := f.increment(export)
		again, err := f.Import(export)
		f.Must(errors.Join(err, first.Close()))
		equal(t, "the address of a second import", again.Addr, first.Addr)
		f.increment(export) // the allocator's Close closes these two
		return
	}
	s := f.Lease()
	f.Must(s.Scope(func(*alloc.Scope) error {
		view, export := f.shareable(s)
		text, err := json.Marshal(export)
		f.Must(err)
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), variable+"="+string(text))
		if output, err := child.CombinedOutput(); err != nil {
			t.Errorf("the second process: %v\n%s", err, output)
		}
		f.Check(s, view, 3)
		return nil
	}))
}

// loopback stands in for another process, which the simulator lacks: it opens a
// handle at the exporter's own address.
type loopback struct {
	cuda.Driver
	segments map[cuda.IPCHandle]cuda.DevicePtr
	opened   int
}

func (l *loopback) IpcGetMemHandle(p cuda.DevicePtr) (cuda.IPCHandle, error) {
	handle, err := l.Driver.IpcGetMemHandle(p)
	l.segments[handle] = p
	return handle, err
}

func (l *loopback) IpcOpenMemHandle(handle cuda.IPCHandle) (cuda.DevicePtr, error) {
	if l.segments[handle] == 0 {
		return 0, cuda.ErrInvalidHandle
	}
	l.opened++
	return l.segments[handle], nil
}

func (l *loopback) IpcCloseMemHandle(cuda.DevicePtr) error {
	l.opened--
	return nil
}

func TestIPC(t *testing.T) {
	d := testdevice.Sim(t, sim.Config{Lazy: true})
	driver := &loopback{Driver: d.Driver, segments: map[cuda.IPCHandle]cuda.DevicePtr{}}
	exporter, importer := open(t, d, alloc.Config{Driver: driver}), open(t, d, alloc.Config{Driver: driver})
	s := exporter.Lease()
	exporter.Must(s.Scope(func(*alloc.Scope) error {
		wantError(t, "exporting paged memory", errOf(exporter.Alloc(s, 1).Export()), alloc.ErrUnsupported)
		wantError(t, "exporting the empty buffer", errOf(alloc.Buffer{}.Export()), alloc.ErrInvalid)
		wantError(t, "importing a wrong handle", errOf(importer.Import(alloc.Export{})), cuda.ErrInvalidHandle)
		wantError(t, "importing a wrong offset", errOf(importer.Import(alloc.Export{Offset: -1})), alloc.ErrInvalid)

		view, export := exporter.shareable(s)
		m := importer.increment(export)
		importer.Must(m.Close())
		wantError(t, "closing the import twice", m.Close(), alloc.ErrClosed)
		importer.increment(export)
		importer.Must(importer.Close())
		equal(t, "imports still open", driver.opened, 0)
		exporter.Check(s, view, 3)
		return s.Sync(context.Background())
	}))
}
