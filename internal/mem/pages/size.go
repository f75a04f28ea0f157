package pages

import "math/bits"

// A page is mapped and released whole, so a buffer strands the free part of the pages
// at its two ends. The driver takes about as long to map a large page as a small one.
// Large pages thus save time and small ones memory, and the nearer the limit, the more
// memory matters.
const (
	// MaxPageSize is the size of the largest page.
	MaxPageSize = 64 << 20
	// UsualPageSize is the largest page to make when its buffers are not known.
	UsualPageSize = 16 << 20

	// With ampleRoom left to reserve, a page can have any size. With less, it is at most
	// one part in so many of what is left. Whoever sets a limit expects to reach it.
	ampleRoom       = 48 << 30
	partsOnDevice   = 2048
	partsUnderLimit = 8192
)

// LargestFor returns the size of the largest page to make for a pool whose own limit
// pays for whole pages, when it holds so many bytes.
func LargestFor(a *Account, taken int64) int64 {
	if a.limit == 0 {
		return MaxPageSize
	}
	return largestIn(a.limit-taken, partsUnderLimit)
}

// ScaleRoom makes pages as large as if there were so many times the room. It lets the fuzzer
// meet pages of every size on a tiny device.
func (s *Store) ScaleRoom(times int64) { s.roomScale = times }

// Largest returns the size of the largest page that the room which is left allows.
func (s *Store) Largest() int64 { return s.largest(s.Reserved(), s.outside) }

// LargestAtStart returns the size of the largest page to make when nobody holds any memory.
func (s *Store) LargestAtStart() int64 { return s.largest(0, 0) }

// largest returns the size of the largest page to make when we have taken so many bytes, and others hold outside.
func (s *Store) largest(taken, outside int64) int64 {
	scale := max(s.roomScale, 1)
	size := largestIn(scale*(s.Device.Total-s.Headroom-outside-taken), partsOnDevice)
	if limit := s.LeastLimit(); limit > 0 {
		size = min(size, largestIn(scale*(limit-taken), partsUnderLimit))
	}
	return size
}

func largestIn(room, parts int64) int64 {
	if room >= ampleRoom {
		return MaxPageSize
	}
	return 1 << (bits.Len64(uint64(max(room/parts, UnitSize))) - 1)
}

// NearlyFull reports whether less than a 32nd of all that the store can hold is left, if
// so many bytes of it are idle.
func (s *Store) NearlyFull(idle int64) bool {
	// It is asked for each new mapping, so it spares the driver call where it can.
	roughRoom := min(s.Device.Total-s.Headroom-s.outside-s.Reserved(), s.underLimit(nil))
	if idle+roughRoom >= s.Device.Total/8 {
		return false
	}
	underLimit, onDevice, err := s.Room(nil)
	room := min(underLimit, onDevice)
	return err == nil && idle+room+s.Spare(nil) < (s.Reserved()+room)/32
}

// noteOutside records how much of the device others hold. It keeps only a rough figure,
// so that the same calls make the same pages on devices that differ by a little.
func (s *Store) noteOutside(deviceFree int64) {
	step := max(s.Device.Total/16, 1)
	s.outside = max(0, s.Device.Total-deviceFree-s.Reserved()) / step * step
}

// cut returns the sizes of pages that add up to each length in turn. It picks the sizes
// of spare pages where it can, unless units are asked for, and otherwise sizes up to largest.
func (s *Store) cut(lengths []int64, largest int64, payer *Account) (sizes []int64) {
	var picked [len(s.spare)]int
	spareLeft := s.Spare(payer)
	taken := s.Reserved() - spareLeft
	for _, left := range lengths {
		for left > 0 {
			most := s.largest(taken, s.outside)
			if largest == UnitSize {
				most = UnitSize
			}
			units := max(0, min(left, most, spareLeft)) / UnitSize
			for units > 0 && picked[units] == len(s.spare[units]) {
				units--
			}
			size := units * UnitSize
			if size > 0 {
				picked[units]++
				spareLeft -= size
			} else {
				size = evenPart(left, min(most, largest))
			}
			sizes, left, taken = append(sizes, size), left-size, taken+size
		}
	}
	return sizes
}

// TakeIntact is Take for pages that will not be split between buffers. They strand nothing, so the room
// that is left does not bound their size.
func (s *Store) TakeIntact(lengths []int64, largest int64, payer *Account) ([]*Page, error) {
	var sizes []int64
	for _, left := range lengths {
		for ; left > 0; left -= sizes[len(sizes)-1] {
			sizes = append(sizes, evenPart(left, largest))
		}
	}
	return s.TakeSizes(sizes, payer)
}

// evenPart returns the size of the first page when a length is cut into the fewest
// pages of at most largest bytes, as evenly as can be.
func evenPart(length, largest int64) int64 {
	parts := (length + largest - 1) / largest
	return RoundUp(length/parts, UnitSize)
}
