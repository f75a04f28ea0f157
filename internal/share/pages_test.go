//go:build unix

package share_test

import (
	"encoding/json"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

var exportable = map[string]func(rig) alloc.Buffer{
	"small":    func(r rig) alloc.Buffer { r.keep(r.s.Alloc(KiB)); return r.keep(r.s.Alloc(1000)) },
	"large":    func(r rig) alloc.Buffer { r.keep(r.s.Alloc(MiB)); return r.keep(r.s.Alloc(130 * MiB)) },
	"stitched": rig.stitched,
	"named":    func(r rig) alloc.Buffer { return r.keep(r.pool().Alloc(r.s, 5*MiB)) },
	"ordered":  func(r rig) alloc.Buffer { return r.keep(r.graphPool(capture.CallerOrdered()).Alloc(r.s, 5*MiB)) },
}

// increment imports pages that hold pattern 1 and leaves pattern 2, with no wait before Close.
func (r rig) increment(p alloc.Pages) {
	m := r.importPages(p)
	r.Must(p.Close())
	r.Must(r.s.Do(func(raw cuda.Stream) error { return r.Device.Check(raw, m.Addr, m.Size, 1) }))
	r.Must(r.s.Do(func(raw cuda.Stream) error { return r.Device.Add(raw, m.Addr, m.Addr, m.Size, 1) }))
	r.Must(m.Close())
}

func (r rig) roundTrip(b alloc.Buffer, increment func(alloc.Pages)) {
	r.Fill(r.s, b, 1)
	r.Sync(r.s)
	increment(r.export(b))
	r.Check(r.s, b, 2)
	r.Sync(r.s)
}

func TestImporterSeesTheBufferAndItsViews(t *testing.T) {
	for kind, allocate := range exportable {
		t.Run(kind, func(t *testing.T) {
			testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
				exporter, importer := open(t, d, alloc.Config{}), open(t, d, alloc.Config{})
				b, random := allocate(exporter), rand.New(rand.NewPCG(1, 2))
				exporter.roundTrip(b, importer.increment)
				for range 8 {
					start := 4 * random.Int64N(b.Size()/4)
					view, err := b.Slice(start, 4+4*random.Int64N((b.Size()-start)/4))
					exporter.Must(err)
					exporter.roundTrip(view, func(p alloc.Pages) {
						var allButLast int64
						for _, size := range p.Sizes[:len(p.Sizes)-1] {
							allButLast += size
						}
						if p.Offset >= p.Sizes[0] || p.Offset+p.Size <= allButLast {
							t.Errorf("%+v has a page that the view does not touch", p)
						}
						importer.increment(p)
					})
				}
				if reserved := importer.Stats().PeakReserved; reserved != 0 {
					t.Errorf("the importer counted %d bytes as its own", reserved)
				}
			})
		})
	}
}

func TestPagesWithASecondProcess(t *testing.T) {
	const variable, firstInherited = "GPUMEM_TEST_PAGES", 3
	r := open(t, testdevice.GPU(t), alloc.Config{})
	if text := os.Getenv(variable); text != "" {
		var p alloc.Pages
		r.Must(json.Unmarshal([]byte(text), &p))
		for i := range p.Sizes {
			p.Files = append(p.Files, os.NewFile(uintptr(firstInherited+i), "page"))
		}
		r.increment(p)
		return
	}
	for _, kind := range []string{"stitched", "small", "ordered"} {
		r.roundTrip(exportable[kind](r), func(p alloc.Pages) {
			text, err := json.Marshal(alloc.Pages{Sizes: p.Sizes, Offset: p.Offset, Size: p.Size})
			r.Must(err)
			child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
			child.Env, child.ExtraFiles = append(os.Environ(), variable+"="+string(text)), p.Files
			if output, err := child.CombinedOutput(); err != nil {
				t.Errorf("importing a %s buffer: %v\n%s", kind, err, output)
			}
		})
	}
}

func TestExportDoesNotWait(t *testing.T) {
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		r := open(t, d, alloc.Config{})
		old := r.Alloc(r.s, MiB)
		defer r.Hold(r.s)()
		r.Fill(r.s, old, 1)
		r.Free(old)
		p := r.export(r.keep(r.s.Alloc(MiB)))
		if flags, err := unix.FcntlInt(p.Files[0].Fd(), unix.F_GETFD, 0); err != nil || flags&unix.FD_CLOEXEC == 0 {
			t.Errorf("every child would inherit the page: flags %#x, error %v", flags, err)
		}
	})
}

func TestAnImportOutlivesItsExporter(t *testing.T) {
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		exporter, importer := open(t, d, alloc.Config{}), open(t, d, alloc.Config{})
		b := exporter.Alloc(exporter.s, 3*MiB)
		exporter.Fill(exporter.s, b, 7)
		exporter.Sync(exporter.s)
		m := importer.importPages(exporter.export(b))
		exporter.Free(b)
		exporter.Must(exporter.Close())

		importer.Must(importer.s.Do(func(raw cuda.Stream) error { return d.Check(raw, m.Addr, m.Size, 7) }))
		importer.Must(importer.Close()) // which closes the import
		testalloc.WantError(t, "closing the import afterwards", m.Close(), alloc.ErrClosed)
	})
}

func TestPagesHaveTheOptionsThatTheDeviceOffers(t *testing.T) {
	for _, config := range []sim.Config{{}, {NoRDMA: true}} {
		d := testdevice.Sim(t, config)
		r := open(t, d, alloc.Config{})
		p := r.export(r.keep(r.s.Alloc(1)))
		r.Must(r.Do(func() error {
			h, err := d.Driver.MemImportFromShareableHandle(int(p.Files[0].Fd()))
			r.Must(err)
			if got, err := d.Driver.MemGetAllocationPropertiesFromHandle(h); err != nil || got.RDMA == config.NoRDMA {
				t.Errorf("with NoRDMA %v a page has %+v, error %v", config.NoRDMA, got, err)
			}
			return d.Driver.MemRelease(h)
		}))
	}
}

func TestExportRefusals(t *testing.T) {
	r := open(t, testdevice.Sim(t, sim.Config{}), alloc.Config{})
	old := open(t, testdevice.Sim(t, sim.Config{NoExport: true}), alloc.Config{})
	freed := r.Alloc(r.s, 1)
	r.Free(freed)
	for cause, c := range map[string]struct {
		b    alloc.Buffer
		want error
	}{
		"empty":  {alloc.Buffer{}, alloc.ErrInvalid},
		"freed":  {freed, alloc.ErrFreed},
		"plain":  {r.keep(r.pool(alloc.PlainSegments()).Alloc(r.s, 1)), alloc.ErrUnsupported},
		"graph":  {r.output(), alloc.ErrUnsupported},
		"device": {old.keep(old.s.Alloc(1)), alloc.ErrUnsupported},
	} {
		_, err := c.b.ExportPages()
		if testalloc.WantError(t, cause, err, c.want); err != nil && !strings.Contains(err.Error(), cause) {
			t.Errorf("%q does not say %q", err, cause)
		}
	}
	testalloc.WantError(t, "importing", errOf(old.ImportPages(r.export(r.keep(r.s.Alloc(1))))), alloc.ErrUnsupported)
}

// The simulator reports whatever a refused import leaves behind.
func TestImportRefusals(t *testing.T) {
	r := open(t, testdevice.Sim(t, sim.Config{}), alloc.Config{})
	good := r.export(r.keep(r.s.Alloc(130 * MiB)))
	other, err := os.Open(os.DevNull)
	r.Must(err)
	r.later(other.Close)
	closed := r.export(r.keep(r.s.Alloc(1)))
	r.Must(closed.Close())
	for name, c := range map[string]struct {
		spoil func(*alloc.Pages)
		want  error // nil means any error
	}{
		"nothing":         {func(p *alloc.Pages) { *p = alloc.Pages{} }, alloc.ErrInvalid},
		"a missing file":  {func(p *alloc.Pages) { p.Files = p.Files[1:] }, alloc.ErrInvalid},
		"a nil file":      {func(p *alloc.Pages) { p.Files[1] = nil }, alloc.ErrInvalid},
		"an odd size":     {func(p *alloc.Pages) { p.Sizes[1]++ }, alloc.ErrInvalid},
		"a huge size":     {func(p *alloc.Pages) { p.Sizes[1] = 1 << 62 }, alloc.ErrInvalid},
		"a huge offset":   {func(p *alloc.Pages) { p.Offset = math.MaxInt64 }, alloc.ErrInvalid},
		"a long buffer":   {func(p *alloc.Pages) { p.Size *= 2 }, alloc.ErrInvalid},
		"the wrong size":  {func(p *alloc.Pages) { p.Sizes[1] += 2 * MiB }, cuda.ErrNotSupported},
		"an unfit file":   {func(p *alloc.Pages) { p.Files[1] = other }, cuda.ErrInvalidValue},
		"a file now shut": {func(p *alloc.Pages) { p.Files[1] = closed.Files[0] }, nil},
	} {
		p := good
		p.Files, p.Sizes = slices.Clone(p.Files), slices.Clone(p.Sizes)
		c.spoil(&p)
		if _, err := r.ImportPages(p); err == nil {
			t.Errorf("%s was imported", name)
		} else if c.want != nil {
			testalloc.WantError(t, name, err, c.want)
		}
	}
}

func TestAFailedCallLeaksNothing(t *testing.T) {
	openFiles := func() int {
		entries, err := os.ReadDir("/dev/fd")
		if err != nil {
			t.Skip(err)
		}
		return len(entries)
	}
	d := testdevice.Sim(t, sim.Config{})
	r := open(t, d, alloc.Config{})
	b := r.keep(r.s.Alloc(130 * MiB))
	files, usage := openFiles(), d.Sim.Usage()
	for nth := 1; ; nth++ {
		injected := d.Sim.Injected()
		d.Sim.Fail(sim.Failure{Nth: nth})
		p, err := b.ExportPages()
		var m *alloc.Import
		if err == nil {
			m, err = r.ImportPages(p)
		}
		if d.Sim.Heal(); err == nil {
			r.Must(m.Close())
		}
		r.Must(p.Close())
		if now := d.Sim.Usage(); openFiles() != files || now.Mappings != usage.Mappings || now.Reservations != usage.Reservations {
			t.Fatalf("after call %d failed: %d files and %+v, want %d and %+v", nth, openFiles(), now, files, usage)
		}
		if d.Sim.Injected() == injected {
			r.Must(err)
			return
		}
	}
}
