package elastic

import "slices"

// A byteSet is a set of byte offsets. It is stored as the sorted boundaries of its ranges: start,
// end, start, end and so on.
type byteSet []int64

// upTo returns how many boundaries are at or below offset. The count is odd if offset is in the set.
func (s byteSet) upTo(offset int64) int {
	count, _ := slices.BinarySearch(s, offset+1)
	return count
}

// set puts a range in the set, or takes it out.
func (s *byteSet) set(from, to int64, in bool) {
	if from == to {
		return
	}
	first, last := s.upTo(from-1), s.upTo(to)
	var edges []int64
	if first%2 == 1 != in {
		edges = append(edges, from)
	}
	if last%2 == 1 != in {
		edges = append(edges, to)
	}
	*s = slices.Replace(*s, first, last, edges...)
}

// hasAny reports whether any of a range is in the set.
func (s byteSet) hasAny(from, to int64) bool {
	first := s.upTo(from)
	return first%2 == 1 || s.upTo(to-1) > first
}
