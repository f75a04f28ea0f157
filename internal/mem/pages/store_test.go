package pages_test

import (
	"cmp"
	"errors"
	"log/slog"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/history"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/snapshot"
)

const (
	unit = pages.UnitSize
	page = pages.UsualPageSize
)

var wantError = testalloc.WantError

// A bench is a store on a simulated device, which fails the test on any leak.
type bench struct {
	*testing.T
	device *testdevice.Device
	store  *pages.Store
	log    *history.Log
}

func newBench(t *testing.T, config sim.Config) *bench {
	d := testdevice.Sim(t, config)
	b := &bench{T: t, device: d}
	b.store = &pages.Store{
		Device: timeline.NewDevice(d.Driver, 0, d.Enter(), slog.Default()),
		Paged:  !config.NoVirtualMemory,
		Events: new(history.Common),
	}
	b.store.Device.Total = cmp.Or(config.Memory, 80<<30)
	b.store.Device.AddAccess(0)
	b.log = history.Start(1 << 16)
	b.store.Events.Attach(b.log)
	t.Cleanup(b.log.Stop)
	t.Cleanup(b.store.Close)
	return b
}

func (b *bench) must(err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

// Take and Put make a bench a pages.Source.
func (b *bench) Take(lengths []int64, largest int64) ([]*pages.Page, error) {
	return b.store.Take(lengths, largest, nil)
}

func (b *bench) Put(batch ...*pages.Page) { b.store.Put(batch...) }

func (b *bench) take(payer *pages.Account, sizes ...int64) []*pages.Page {
	b.Helper()
	batch, err := b.store.TakeSizes(sizes, payer)
	b.must(err)
	return batch
}

func (b *bench) refuse(payer *pages.Account, want error, sizes ...int64) {
	b.Helper()
	batch, err := b.store.TakeSizes(sizes, payer)
	wantError(b, "taking pages", err, want)
	b.Put(batch...)
}

// want checks the store's counters, against the device's too.
func (b *bench) want(reserved, spare int64) {
	b.Helper()
	var told int64
	for _, e := range b.log.View().Events() {
		told += map[snapshot.Action]int64{snapshot.Reserve: 1, snapshot.Release: -1}[e.Action] * e.Size
	}
	got := [...]int64{b.store.Reserved(), told, b.device.Sim.Usage().PhysicalBytes, b.store.SpareBytes()}
	if want := [...]int64{reserved, reserved, reserved, spare}; got != want {
		b.Errorf("reserved, reported, on the device and spare: got %v, want %v", got, want)
	}
}

func TestStoreUsesSparePagesFirst(t *testing.T) {
	b := newBench(t, sim.Config{})
	first := b.take(nil, page, unit)
	b.Put(first...)
	b.want(page+unit, page+unit)
	again := b.take(nil, unit, page, page)
	if again[0] != first[1] || again[1] != first[0] {
		t.Error("the spare pages were not used")
	}
	b.want(2*page+unit, 0)
	b.Put(again...)
	b.store.Trim(2 * page)
	b.want(2*page, 2*page)
	b.store.Trim(0)
	b.want(0, 0)
	if b.store.Peak() != 2*page+unit {
		t.Errorf("the peak is %d", b.store.Peak())
	}
}

func TestStoreTradesSparePagesAtItsLimit(t *testing.T) {
	b := newBench(t, sim.Config{})
	b.store.SetLimit(page)
	b.Put(b.take(nil, page)...)
	b.Put(b.take(nil, slices.Repeat([]int64{unit}, page/unit)...)...)
	b.Put(b.take(nil, page)...)
	if peak := b.device.Sim.Usage().PeakPhysicalBytes; peak != page {
		t.Errorf("the device's peak is %d", peak)
	}
}

func TestStoreRefusesBeforeItMakesAnything(t *testing.T) {
	for name, c := range map[string]struct {
		limit, headroom int64
		want            pages.Shortage
	}{
		"the allocator is at its limit": {limit: 2 * page, want: pages.OverLimit},
		"the device is full":            {headroom: 2 * page, want: pages.DeviceFull},
	} {
		b := newBench(t, sim.Config{Memory: 4 * page})
		b.store.Headroom = c.headroom
		b.store.SetLimit(c.limit)
		b.refuse(nil, c.want, page, page, unit)
		_, err := b.store.AllocWhole(snapshot.Plain, 2*page+unit, nil)
		if !errors.Is(err, c.want) || err.Error() != name {
			t.Errorf("a plain segment: got error %v, want %q", err, name)
		}
		b.want(0, 0)
		b.Put(b.take(nil, page, page)...)
	}
}

func TestStoreKeepsWhatAFailedTakeMade(t *testing.T) {
	for result, want := range map[cuda.Result]error{cuda.ErrOutOfMemory: pages.DeviceFull, cuda.ErrNotReady: pages.DeviceFull, cuda.ErrUnknown: cuda.ErrUnknown} {
		b := newBench(t, sim.Config{})
		b.device.Sim.Fail(sim.Failure{Method: "MemCreate", Nth: 3, Result: result})
		b.refuse(nil, want, page, page, page)
		b.want(2*page, 2*page)
	}
}

func TestPlainSegmentsDisplaceSparePages(t *testing.T) {
	b := newBench(t, sim.Config{})
	b.store.SetLimit(2 * page)
	b.Put(b.take(nil, page, page)...)
	span, err := b.store.AllocWhole(snapshot.Plain, page, nil)
	b.must(err)
	b.want(2*page, page)
	b.store.FreeWhole(snapshot.Plain, span, func(free func()) {
		b.want(2*page, page)
		free()
	})
	b.want(page, page)
}

func TestFloorsKeepPagesForTheirAccount(t *testing.T) {
	b := newBench(t, sim.Config{})
	b.store.SetLimit(4 * page)
	first, second := &pages.Account{}, &pages.Account{}
	second.SetLimit(page)
	b.must(errors.Join(b.store.SetFloor(first, 2*page+1), b.store.SetFloor(second, page)))
	b.store.Trim(0)
	b.want(3*page+unit, 3*page+unit)
	if got := [...]int64{b.store.SetAside(first), b.store.SetAside(second), b.store.SetAside(&pages.Account{})}; got != [...]int64{2*page + unit, page, 0} {
		t.Errorf("set aside %v", got)
	}
	b.refuse(nil, pages.OverLimit, page)
	wantError(t, "a floor above the pool's limit", b.store.SetFloor(second, page+1), pages.OverPoolLimit)
	wantError(t, "a floor above the store's", b.store.SetFloor(first, 4*page), pages.OverLimit)

	batch := b.take(first, page, page)
	first.Add(2 * page)
	b.want(3*page+unit, page+unit)
	if first.Owed() != unit {
		t.Errorf("%d bytes are still owed", first.Owed())
	}
	b.Put(batch...)
	first.Add(-2 * page)

	first.SetSleepState(pages.Asleep)
	b.store.Trim(0)
	b.want(page, page)
	first.SetSleepState(pages.Awake)
	b.store.KeepFloors()
	b.want(3*page+unit, 3*page+unit)

	b.must(errors.Join(b.store.SetFloor(first, 0), b.store.SetFloor(second, 0)))
	b.store.Trim(0)
	b.want(0, 0)
}

func TestFailedFloorSetsNothingAside(t *testing.T) {
	b, account := newBench(t, sim.Config{}), &pages.Account{}
	b.device.Sim.Fail(sim.Failure{Method: "MemCreate", Nth: 2})
	wantError(t, "reserving", b.store.SetFloor(account, 2*page), cuda.ErrUnknown)
	b.store.Trim(0)
	b.want(0, 0)
}

func TestFloorWithNoVirtualMemoryKeepsRoom(t *testing.T) {
	b, account := newBench(t, sim.Config{NoVirtualMemory: true}), &pages.Account{}
	b.store.SetLimit(2 * page)
	b.must(b.store.SetFloor(account, 2*page))
	b.want(0, 0)
	_, err := b.store.AllocWhole(snapshot.Plain, unit, nil)
	wantError(t, "another's allocation", err, pages.OverLimit)
	span, err := b.store.AllocWhole(snapshot.Plain, 2*page, account)
	b.must(err)
	b.store.FreeWhole(snapshot.Plain, span, func(free func()) { free() })
}
