package pages_test

import (
	"testing"

	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/mem/pages"
)

const mib, gib = 1 << 20, 1 << 30

// sizes takes pages for a length, and returns the MiB in the first and in the last.
func (b *bench) sizes(length, largest int64) (first, last int64) {
	b.Helper()
	batch, err := b.Take([]int64{length}, largest)
	b.must(err)
	b.Cleanup(func() { b.Put(batch...) })
	var sum int64
	for _, p := range batch {
		sum += p.Size
	}
	if sum != length {
		b.Errorf("the pages for %d bytes have %d", length, sum)
	}
	return batch[0].Size / mib, batch[len(batch)-1].Size / mib
}

func TestPagesShrinkWithTheRoomThatIsLeft(t *testing.T) {
	for name, c := range map[string]struct {
		device, limit, outside, length, first, last int64
	}{
		"far from any limit":       {device: 80 * gib, length: gib, first: 64, last: 64},
		"filling the device":       {device: 80 * gib, length: 78 * gib, first: 64, last: 2},
		"a small device":           {device: 24 * gib, length: gib, first: 8, last: 8},
		"a limit of the same size": {device: 80 * gib, limit: 24 * gib, length: gib, first: 2, last: 2},
		"a distant limit":          {device: 80 * gib, limit: 72 * gib, length: gib, first: 64, last: 64},
		"others hold most of it":   {device: 80 * gib, outside: 71 * gib, length: gib, first: 4, last: 4},
	} {
		b := newBench(t, sim.Config{Memory: c.device})
		b.store.SetLimit(c.limit)
		if c.outside > 0 {
			p, err := b.device.Driver.MemAlloc(c.outside)
			b.must(err)
			t.Cleanup(func() { b.must(b.device.Driver.MemFree(p)) })
		}
		if first, last := b.sizes(c.length, pages.MaxPageSize); first != c.first || last != c.last {
			t.Errorf("%s: the pages go from %d to %d MiB, want %d to %d", name, first, last, c.first, c.last)
		}
	}
}

func TestLengthsAreCutToSparePages(t *testing.T) {
	b := newBench(t, sim.Config{})
	b.Put(b.take(nil, page, 3*unit, page)...)
	created := b.device.Sim.Calls("MemCreate")
	if first, last := b.sizes(page+3*unit, 5*unit); first != 16 || last != 6 || b.device.Sim.Calls("MemCreate") != created {
		t.Errorf("got pages of %d and %d MiB, and not the spare ones", first, last)
	}
	if first, last := b.sizes(page, unit); first != 2 || last != 2 {
		t.Errorf("asked for units, got pages of %d and %d MiB", first, last)
	}
	b.want(2*page+3*unit, 0)
}

func TestNearlyFullCountsIdleMemoryAsRoom(t *testing.T) {
	b := newBench(t, sim.Config{})
	b.store.SetLimit(64 * page)
	b.sizes(63*page, page)
	if !b.store.NearlyFull(page-unit) || b.store.NearlyFull(page) {
		t.Error("the store is not nearly full exactly when less than a 32nd is left")
	}
}
