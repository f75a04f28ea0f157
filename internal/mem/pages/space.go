package pages

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
)

// ErrNoAddresses means that the driver will not reserve so long a run.
var ErrNoAddresses = errors.New("the driver refuses to reserve enough addresses")

// Addresses is a source of reserved addresses.
type Addresses interface {
	// Take returns a span of want bytes or, where addresses are scarce, of at least need.
	Take(need, want int64) (segments.Span, error)
	// Give takes back an unmapped span, or any part of one.
	Give(segments.Span)
}

// Space hands out spans of addresses in whole units, from a few large reservations. The driver
// cannot shrink a reservation, but part of a span can be given back. An open capture can thus have
// room to grow, while its graph keeps only the addresses that it used.
type Space struct {
	device       *timeline.Device
	usual        int64 // the size to ask the driver for; it falls when refused
	reservations []*reservation
}

// A reservation's last unit is never handed out, so that spans of different
// reservations are never adjacent, whatever addresses the driver picks.
type reservation struct {
	segments.Span
	free []segments.Span // in order, never adjacent
}

// NewSpace returns a space that reserves usual bytes at a time.
func NewSpace(device *timeline.Device, usual int64) *Space {
	return &Space{device: device, usual: RoundUp(usual, UnitSize)}
}

// Take returns a span of want bytes or, where addresses are scarce, of at least
// need. Both are multiples of UnitSize.
func (s *Space) Take(need, want int64) (segments.Span, error) {
	for {
		size := max(need, min(want, s.usual/2&^(UnitSize-1)))
		for _, r := range s.reservations {
			if i := slices.IndexFunc(r.free, func(f segments.Span) bool { return f.Size >= size }); i >= 0 {
				return r.take(i, size), nil
			}
		}
		ask := max(s.usual, size+UnitSize)
		err := s.reserve(ask)
		switch {
		case err == nil:
		case !errors.Is(err, cuda.ErrOutOfMemory) && !errors.Is(err, cuda.ErrInvalidValue):
			return segments.Span{}, fmt.Errorf("reserve addresses: %w", err)
		case ask == need+UnitSize:
			return segments.Span{}, fmt.Errorf("%w: %w", ErrNoAddresses, err)
		default:
			s.usual = s.usual / 2 &^ (UnitSize - 1)
		}
	}
}

func (s *Space) reserve(size int64) error {
	return s.device.Do(func() error {
		addr, err := s.device.Driver.MemAddressReserve(size, MaxPageSize)
		if err == nil {
			s.reservations = append(s.reservations, &reservation{segments.Span{Addr: addr, Size: size}, []segments.Span{{Addr: addr, Size: size - UnitSize}}})
		}
		return err
	})
}

func (r *reservation) take(i int, size int64) (span segments.Span) {
	if span, r.free[i] = r.free[i].Split(size); r.free[i].Size == 0 {
		r.free = slices.Delete(r.free, i, i+1)
	}
	return span
}

// Give takes back an unmapped span, or any part of one.
func (s *Space) Give(span segments.Span) {
	if span.Size == 0 {
		return
	}
	at := slices.IndexFunc(s.reservations, func(r *reservation) bool { return r.Contains(span.Addr) })
	r := s.reservations[at]
	first, _ := slices.BinarySearchFunc(r.free, span.Addr, func(f segments.Span, p cuda.DevicePtr) int { return cmp.Compare(f.Addr, p) })
	end := first
	if end < len(r.free) && r.free[end].Addr == span.End() {
		span.Size += r.free[end].Size
		end++
	}
	if first > 0 && r.free[first-1].End() == span.Addr {
		first--
		span = segments.Span{Addr: r.free[first].Addr, Size: r.free[first].Size + span.Size}
	}
	r.free = slices.Replace(r.free, first, end, span)
	if span.Size == r.Size-UnitSize {
		s.reservations = slices.Delete(s.reservations, at, at+1)
		s.device.Undo(func() error { return s.device.Driver.MemAddressFree(r.Addr, r.Size) })
	}
}
