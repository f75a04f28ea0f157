//go:build linux

package service

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

// A second service on the same simulated machine stands in for the other process.
func TestImporterSeesTheSameBytes(t *testing.T) {
	r := newRig(t)
	other := must(Open(r.sim, nil))
	const size = 70 * mib
	r.written(Stream{}, mib, 0)
	p := r.written(Stream{}, size, 0)
	r.in(0, func() error { return r.sim.MemcpyHtoDAsync(p.Add(size-5), []byte("hello"), 0) })
	r.sync(Stream{})
	share := must(r.Share(p))
	if again := must(r.Share(p)); again != share || len(share) >= 96 {
		t.Errorf("the shares are %q and %q", share, again)
	}

	q, got := must(other.OpenImport(0, share)), make([]byte, 5)
	r.in(0, func() error { return r.sim.MemcpyDtoHAsync(got, q.Add(size-5), 0) })
	if !bytes.Equal(got, []byte("hello")) {
		t.Errorf("the importer read %q", got)
	}
	r.kernel(r.stream(0, 0), sim.Read(q, size))
	r.ok(other.CloseImport(q))

	r.ok(r.Free(p, 0))
	if _, err := other.OpenImport(0, share); err == nil || !strings.Contains(err.Error(), "freed") {
		t.Errorf("importing a freed buffer: %v", err)
	}
	must(other.Close())
}

// A pair is an exporter and an importer on one simulated machine.
type pair struct {
	*rig
	importer *Service
}

func newPair(t *testing.T) pair {
	r := newRigOn(t, sim.Config{Memory: 80 << 30, Lazy: true})
	p := pair{r, must(Open(r.sim, nil))}
	t.Cleanup(func() { must(p.importer.Close()) })
	return p
}

// marked returns a buffer whose last byte is mark.
func (p pair) marked(size int64, mark byte) cuda.DevicePtr {
	b := must(p.Alloc(Stream{}, uint64(size), 0, 0))
	p.in(0, func() error { return p.sim.MemcpyHtoDAsync(b.Add(size-1), []byte{mark}, 0) })
	p.sync(Stream{})
	return b
}

func (p pair) receive(b cuda.DevicePtr) cuda.DevicePtr {
	return must(p.importer.OpenImport(0, must(p.Share(b))))
}

func (p pair) wantMark(imported cuda.DevicePtr, size int64, mark byte) {
	p.t.Helper()
	got := []byte{0}
	p.in(0, func() error { return p.sim.MemcpyDtoHAsync(got, imported.Add(size-1), 0) })
	if got[0] != mark {
		p.t.Errorf("the import of buffer %d ends in %d", mark, got[0])
	}
}

func (p pair) wantUsage(want sim.Usage) {
	p.t.Helper()
	got := p.sim.Usage()
	if got.Handles != want.Handles || got.Mappings != want.Mappings || got.Reservations != want.Reservations || got.PlainAllocs != want.PlainAllocs {
		p.t.Errorf("the driver holds %+v, want %+v", got, want)
	}
}

func TestImportsShareTheirPages(t *testing.T) {
	const count, size = 100, 3 * mib
	p := newPair(t)
	p.ok(p.Free(p.marked(count*size, 0), 0)) // which leaves large pages
	var buffers, imports []cuda.DevicePtr
	for i := range count {
		buffers = append(buffers, p.marked(size, byte(i)))
	}
	before, maps := p.sim.Usage(), p.sim.Calls("MemMap")
	for _, b := range buffers {
		imports = append(imports, p.receive(b))
	}
	pages, windows := p.sim.Calls("MemCreate"), p.sim.Calls("MemAddressReserve")-1
	for _, call := range []string{"MemExportToShareableHandle", "MemImportFromShareableHandle"} {
		if n := p.sim.Calls(call); n != pages {
			t.Errorf("%d calls of %s for %d pages", n, call, pages)
		}
	}
	// The buffer that crosses from one window to the next has its pages in both.
	if maps = p.sim.Calls("MemMap") - maps; windows > 3 || maps > pages+2*(windows-1) {
		t.Errorf("%d mappings in %d windows, for %d pages", maps, windows, pages)
	}

	order := rand.New(rand.NewPCG(1, 2)).Perm(count)
	for n, i := range order {
		p.ok(p.importer.CloseImport(imports[i]))
		for _, open := range order[n+1:] {
			p.wantMark(imports[open], size, byte(open))
		}
		if ballast := p.sim.Usage().PlainAllocs - before.PlainAllocs; ballast != min(1, count-n-1) {
			t.Errorf("%d allocations keep the driver's page for the waits of %d more closes", ballast, count-n-1)
		}
		if held, most := p.sim.Usage().Handles-before.Handles, 2*(count-n-1); held > most {
			t.Errorf("%d pages are imported for %d buffers", held, count-n-1)
		}
	}
	p.wantUsage(before)
}

// The driver takes about a millisecond to pass a page of any size to another process.
func TestWeightsOfAFewMiBNeedFewImports(t *testing.T) {
	const count = 150
	p := newPair(t)
	for i := range count {
		p.receive(p.marked(3*mib, byte(i)))
	}
	if n := p.sim.Calls("MemImportFromShareableHandle"); n > count/6 {
		t.Errorf("%d pages were imported for %d buffers", n, count)
	}
}

func TestEachOpenOfAShareNeedsItsClose(t *testing.T) {
	p := newPair(t)
	b := p.marked(mib, 1)
	before := p.sim.Usage()
	first, second := p.receive(b), p.receive(b)
	p.ok(p.importer.CloseImport(first))
	p.wantMark(second, mib, 1)
	p.ok(p.importer.CloseImport(second))
	p.wantUsage(before)
	if err := p.importer.CloseImport(second); !errors.Is(err, alloc.ErrUnknownAddress) {
		t.Errorf("a third close: %v", err)
	}
}

func TestCloseWaitsEvenIfThePagesStay(t *testing.T) {
	p := newPair(t)
	b, neighbour := p.marked(1024, 1), p.marked(1024, 2)
	imported := p.receive(b)
	p.receive(neighbour)
	p.kernel(p.stream(0, 0), sim.Read(imported, 1024))
	p.ok(p.importer.CloseImport(imported))
	p.kernel(Stream{}, sim.Write(b, 1024)) // the rig reports a race with the read
}

// The exporter should keep a buffer while it is imported. If it does not, later imports must still be right.
func TestImportsAfterAnEarlyFree(t *testing.T) {
	for name, trims := range map[string]bool{"on a new page": true, "on the same page and more": false} {
		t.Run(name, func(t *testing.T) {
			p := newPair(t)
			old := p.marked(4*mib, 1)
			stale := p.receive(old)
			p.ok(p.Free(old, 0))
			size := int64(40 * mib)
			if trims {
				size = 4 * mib
				p.ok(p.Trim(0, nil, 0))
			}
			if b := p.marked(size, 2); b != old {
				t.Fatalf("the new buffer is at %#x, and the old was at %#x", b, old)
			}
			fresh := p.receive(old)
			p.wantMark(stale, 4*mib, 1)
			p.ok(p.importer.CloseImport(stale))
			p.wantMark(fresh, size, 2)
		})
	}
}

func TestOpenPagesDoNotStandInForTheExporter(t *testing.T) {
	p := newPair(t)
	outer := p.Service
	p.Service = must(Open(p.sim, nil)) // one that the rig does not close
	defer func() { p.Service = outer }()
	p.receive(p.marked(1024, 1))
	freed, kept := p.marked(1024, 2), p.marked(1024, 3)
	ofFreed, ofKept := must(p.Share(freed)), must(p.Share(kept))
	p.ok(p.Free(freed, 0))
	if _, err := p.importer.OpenImport(0, ofFreed); err == nil || !strings.Contains(err.Error(), "freed") {
		t.Errorf("importing a freed buffer: %v", err)
	}
	_, _ = p.Close() // it reports the buffers that are left
	if _, err := p.importer.OpenImport(0, ofKept); err == nil || !strings.Contains(err.Error(), "ended") {
		t.Errorf("importing from a closed exporter: %v", err)
	}
}

func TestAPageThatIsClosedDuringAnImportIsFetchedAgain(t *testing.T) {
	p := newPair(t)
	p.ok(p.Free(p.marked(200*mib, 0), 0))
	neighbour := p.receive(p.marked(3*mib, 1))
	b := p.marked(100*mib, 2) // on the neighbour's page and others
	var once sync.Once
	p.sim.SetHook(func(method string) {
		if method == "MemExportToShareableHandle" {
			once.Do(func() { must(0, p.importer.CloseImport(neighbour)) })
		}
	})
	before := p.sim.Usage().Handles - 1
	p.wantMark(p.receive(b), 100*mib, 2)
	if calls, held := p.sim.Calls("MemImportFromShareableHandle"), p.sim.Usage().Handles-before; calls != held+1 {
		t.Errorf("%d imports of %d pages, want the neighbour's twice", calls, held)
	}
}

func TestAFailedImportLeavesTheOthers(t *testing.T) {
	p := newPair(t)
	neighbour := p.receive(p.marked(3*mib, 1))
	share := must(p.Share(p.marked(300*mib, 2)))
	before := p.sim.Usage()
	for _, method := range []string{"MemExportToShareableHandle", "MemAddressReserve", "MemImportFromShareableHandle", "MemMap", "MemSetAccess"} {
		for nth := 1; nth <= 3; nth++ {
			injected := p.sim.Injected()
			p.sim.Fail(sim.Failure{Method: method, Nth: nth})
			imported, err := p.importer.OpenImport(0, share)
			if p.sim.Heal(); (err != nil) != (p.sim.Injected() > injected) || nth == 1 && err == nil {
				t.Fatalf("call %d of %s was to fail: %v", nth, method, err)
			} else if err == nil {
				p.ok(p.importer.CloseImport(imported))
			}
			p.wantUsage(before)
			p.wantMark(neighbour, 3*mib, 1)
		}
	}
}
