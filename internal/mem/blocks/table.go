package blocks

import "unsafe"

// MakeTable returns n zero elements for reading at random. A large table gets huge
// pages where the system gives them on request, since most reads would otherwise
// miss the TLB as well as the cache.
func MakeTable[T any](n int) []T {
	const large = 2 << 20
	table := make([]T, n)
	if size := uintptr(n) * unsafe.Sizeof(table[0]); size >= large {
		preferHugePages(unsafe.Slice((*byte)(unsafe.Pointer(&table[0])), size))
	}
	return table
}
