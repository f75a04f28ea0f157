package window_test

import (
	"errors"
	"log/slog"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/history"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/mem/window"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/segments"
)

const unit, page = pages.UnitSize, pages.UsualPageSize

// A pool is what a graph pool's windows share, on a simulated device that fails the
// test on any leak.
type pool struct {
	*testing.T
	sim     *sim.Driver
	store   pages.Store
	account pages.Account
	space   *pages.Space
	shared  *window.Shared
	open    []*window.Window
}

func newPool(t *testing.T) *pool {
	device := testdevice.Sim(t, sim.Config{})
	d := timeline.NewDevice(device.Driver, 0, device.Enter(), slog.Default())
	d.Total = 80 << 30
	d.AddAccess(0)
	p := &pool{T: t, sim: device.Sim, store: pages.Store{Device: d, Paged: true, Events: new(history.Common)}, space: pages.NewSpace(d, 5*d.Total)}
	p.shared = window.NewShared(p)
	t.Cleanup(func() {
		for len(p.open) > 0 {
			p.close(p.open[0])
		}
		p.wantHeld("with no window", 0)
		p.store.Close()
	})
	return p
}

func (p *pool) Take(lengths []int64, largest int64) ([]*pages.Page, error) {
	if err := p.account.Admit(pages.Sum(lengths)); err != nil {
		return nil, err
	}
	return p.charge(p.store.Take(lengths, largest, &p.account))
}

func (p *pool) TakeSizes(sizes []int64) ([]*pages.Page, error) {
	if err := p.account.Admit(pages.Sum(sizes)); err != nil {
		return nil, err
	}
	return p.charge(p.store.TakeSizes(sizes, &p.account))
}

func (p *pool) charge(batch []*pages.Page, err error) ([]*pages.Page, error) {
	for _, page := range batch {
		p.account.Add(page.Size)
	}
	return batch, err
}

func (p *pool) Put(batch ...*pages.Page) {
	for _, page := range batch {
		p.account.Add(-page.Size)
	}
	p.store.Put(batch...)
}

func (p *pool) FullPageSize() int64 { return min(pages.UsualPageSize, p.store.LargestAtStart()) }

func (p *pool) must(err error) {
	p.Helper()
	if err != nil {
		p.Fatal(err)
	}
}

// capture opens a window whose capture has used so many units.
func (p *pool) capture(units int) *window.Window {
	p.Helper()
	w, err := window.Open(p.shared, p.store.Device, p.space, segments.NewIndex[arena.Owner]())
	p.must(err)
	p.open = append(p.open, w)
	p.grow(w, units)
	return w
}

// grow adds full pages to a window, and uses the first so many units of them.
func (p *pool) grow(w *window.Window, units int) segments.Span {
	p.Helper()
	run, err := w.Range.Vacancy(pages.UnitsFor(pages.RoundUp(int64(units)*unit, w.PageSize())), 0)
	p.must(err)
	_, err = w.Range.Back([]pages.Run{run}, page, w.Source())
	p.must(err)
	w.Range.Own(pages.Run{Start: run.Start, End: run.Start + units})
	return w.Range.Span(run)
}

func (p *pool) settle(w *window.Window, outputs pages.Run) *window.Window {
	p.Helper()
	var units pages.Units
	units.Add(outputs)
	p.must(w.Settle(units)())
	return w
}

func (p *pool) close(w *window.Window) {
	w.Close()
	p.open = slices.DeleteFunc(p.open, func(other *window.Window) bool { return other == w })
}

func (p *pool) wantHeld(when string, bytes int64) {
	p.Helper()
	if p.account.Bytes() != bytes {
		p.Errorf("%s the pool holds %d MiB, want %d", when, p.account.Bytes()>>20, bytes>>20)
	}
}

func (p *pool) wantBytes(w *window.Window, shared, private int64) {
	p.Helper()
	if gotShared, gotPrivate := w.Bytes(); gotShared != shared || gotPrivate != private {
		p.Errorf("the window has %d MiB shared and %d private, want %d and %d", gotShared>>20, gotPrivate>>20, shared>>20, private>>20)
	}
}

func TestPoolCostsWhatItsHungriestWindowNeeds(t *testing.T) {
	p := newPool(t)
	p.settle(p.capture(16), pages.Run{})
	hungriest := p.settle(p.capture(40), pages.Run{})
	p.settle(p.capture(24), pages.Run{})
	p.wantHeld("with three windows", 5*page)
	p.close(hungriest)
	p.wantHeld("without the hungriest", 3*page)
}

func TestOutputsGetPagesThatNoOtherWindowMaps(t *testing.T) {
	p, outputs := newPool(t), pages.Run{Start: 6, End: 17}
	w := p.settle(p.capture(26), outputs)
	p.wantBytes(w, 15*unit, 11*unit)

	others := pages.Pages(p.capture(40).Range.Bindings(pages.Units{1<<40 - 1}))
	for b := range w.Range.Under(w.Range.Span(outputs)) {
		if slices.Contains(others, b.Page) || b.Run().Overlap(outputs) != b.Run() {
			t.Errorf("the page at units %v is not the outputs' alone", b.Run())
		}
	}

	w.Range.Disown(pages.Run{End: w.Range.Used()})
	w.Range.Own(pages.Run{Start: 6, End: 7})
	w.DropIdle()
	p.wantBytes(w, 0, unit)
}

func TestFailedFillCanBeTriedAgain(t *testing.T) {
	p := newPool(t)
	w := p.capture(12)
	fill := w.Settle(pages.Units{0b11})
	p.account.SetLimit(11 * unit)
	if err := fill(); !errors.Is(err, pages.OverPoolLimit) {
		t.Fatalf("got %v", err)
	}
	p.account.SetLimit(12 * unit)
	p.must(fill())
	p.wantBytes(w, 10*unit, 2*unit)
}

func TestFullPagesShrinkUnderALimitOnceNoWindowUsesThem(t *testing.T) {
	p := newPool(t)
	first := p.capture(8)
	p.store.SetLimit(1 << 30)
	second := p.capture(8)
	if second.PageSize() != page {
		t.Errorf("a window cannot share pages of %d bytes with one that has pages of %d", second.PageSize(), first.PageSize())
	}
	p.close(first)
	p.close(second)
	if got := p.capture(8).PageSize(); got != unit {
		t.Errorf("under a limit of 1 GiB, full pages have %d bytes", got)
	}
}

// Ranks must agree on offsets, though other windows come and go at other times.
func TestStitchingWindowsKeepFewAddressesAtFixedOffsets(t *testing.T) {
	p := newPool(t)
	var first [3]int64
	for i := range 200 {
		w := p.capture(48)
		early, err := w.Take(4*page, 4*page)
		p.must(err)
		beyond := p.grow(w, 200)
		late, err := w.Take(page, page)
		p.must(err)
		p.settle(w, pages.Run{})
		defer w.Give(early)
		defer w.Give(late)

		base := w.Range.Base()
		offsets := [3]int64{int64(early.Addr - base), int64(beyond.Addr - base), int64(late.Addr - base)}
		if i == 0 {
			first = offsets
		}
		if mapped := int64(248*unit + 5*page); offsets != first || offsets[2] > 3*mapped {
			t.Fatalf("window %d, which maps %d bytes, has offsets %v, and the first %v", i, mapped, offsets, first)
		}
	}
	if got := p.sim.Usage().AddressBytes; got > 10*p.store.Device.Total {
		t.Errorf("the windows take %d GiB of addresses, which is more than two reservations", got>>30)
	}
}
