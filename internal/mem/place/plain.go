package place

import (
	"cmp"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/segments"
)

// PlainPiece is the largest idle plain segment that a request of any size may take. A plain segment
// comes from cuMemAlloc, and cannot be divided between arenas or released in part. So a larger one
// goes only to a request of at least a quarter of its size.
const PlainPiece = 32 << 20

// PlainClass returns the class that a plain segment gets when it serves a request. Only segments of
// one unit get class Small, because a single long-lived small block would keep a larger segment
// from ever being released.
func PlainClass(segment, request int64) blocks.Class {
	if segment > pages.UnitSize {
		return blocks.Large
	}
	return blocks.ClassOf(request)
}

// IdlePlain lists the plain segments that no arena owns, starting with the one that has been idle longest.
type IdlePlain []segments.Span

// Bytes returns their total size.
func (idle IdlePlain) Bytes() (bytes int64) {
	for _, span := range idle {
		bytes += span.Size
	}
	return bytes
}

// Take removes and returns the smallest segment that suits a request, and that payer may have.
func (idle *IdlePlain) Take(request arena.Request, store *pages.Store, payer *pages.Account) (_ segments.Span, ok bool) {
	all, best := *idle, -1
	size := pages.RoundUp(request.Padded(), pages.UnitSize)
	for i, span := range all {
		fits := span.Size >= size && span.Size <= max(4*size, PlainPiece) && PlainClass(span.Size, request.Padded()) == request.Class()
		if fits && payer.Admit(span.Size) == nil && (best < 0 || span.Size < all[best].Size) {
			best = i
		}
	}
	// Other pools' floors must still fit once the other idle segments are released.
	if best < 0 || store.Admit(all[best].Size-all.Bytes(), payer) != nil {
		return segments.Span{}, false
	}
	span := all[best]
	*idle = slices.Delete(all, best, best+1)
	return span, true
}

// TakeSmallest removes and returns the smallest segment, which is the least useful to keep, unless
// it is larger than most. The list must not be empty.
func (idle *IdlePlain) TakeSmallest(most int64) (_ segments.Span, ok bool) {
	span := slices.MinFunc(*idle, func(a, b segments.Span) int { return cmp.Compare(a.Size, b.Size) })
	if span.Size > most {
		return segments.Span{}, false
	}
	*idle = slices.DeleteFunc(*idle, func(other segments.Span) bool { return other == span })
	return span, true
}
