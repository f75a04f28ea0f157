package pages_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/segments"
)

func TestSpaceNeverHandsOutAnAddressTwice(t *testing.T) {
	for seed := range uint64(10) {
		b, random := newBench(t, sim.Config{Seed: seed}), rand.New(rand.NewPCG(seed, 0))
		space := pages.NewSpace(b.store.Device, 64*page)
		var taken []segments.Span
		for range 300 {
			if i := random.IntN(20); i < len(taken) {
				var given segments.Span
				taken[i], given = taken[i].Split(random.Int64N(2) * random.Int64N(taken[i].Size/page+1) * page)
				space.Give(given)
				taken = slices.DeleteFunc(taken, func(s segments.Span) bool { return s.Size == 0 })
				continue
			}
			need := (1 + random.Int64N(1<<random.IntN(8))) * page
			want := need + random.Int64N(10)*page
			span, err := space.Take(need, want)
			b.must(err)
			overlaps := func(s segments.Span) bool { return s.Contains(span.Addr) || span.Contains(s.Addr) }
			if span.Size < need || span.Size > want || span.Addr%unit != 0 || slices.ContainsFunc(taken, overlaps) {
				t.Fatalf("asked for %d to %d bytes, got %v beside %v", need, want, span, taken)
			}
			taken = append(taken, span)
		}
		for _, span := range taken {
			space.Give(span)
		}
		if left := b.device.Sim.Usage().AddressBytes; left != 0 {
			t.Errorf("seed %d: %d bytes of addresses are still reserved", seed, left)
		}
	}
}

func TestSpaceAsksForLessWhenRefused(t *testing.T) {
	b := newBench(t, sim.Config{MaxReservation: 16 * page})
	space := pages.NewSpace(b.store.Device, 1000*page)
	span, err := space.Take(15*page, 500*page)
	b.must(err)
	defer space.Give(span)
	if span.Size != 15*page {
		t.Errorf("got %d bytes", span.Size)
	}
	_, err = space.Take(17*page, 17*page)
	wantError(t, "more than the driver reserves", err, pages.ErrNoAddresses)

	b.device.Sim.Fail(sim.Failure{Method: "MemAddressReserve"})
	_, err = space.Take(page, page)
	wantError(t, "another failure", err, cuda.ErrUnknown)
}
