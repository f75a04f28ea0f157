package segments

import "github.com/gpumem/gpumem/cuda"

// Span is a run of addresses.
type Span struct {
	Addr cuda.DevicePtr
	Size int64
}

// End returns the address after the span.
func (s Span) End() cuda.DevicePtr { return s.Addr.Add(s.Size) }

// Contains reports whether p is in the span.
func (s Span) Contains(p cuda.DevicePtr) bool { return p >= s.Addr && p < s.End() }

// Split returns the first n bytes and the rest.
func (s Span) Split(n int64) (head, tail Span) {
	return Span{s.Addr, n}, Span{s.Addr.Add(n), s.Size - n}
}
