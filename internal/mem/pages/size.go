package pages

import "math/bits"

// This file chooses the sizes of pages from the room that is left. The driver maps and releases a
// page only whole, so a live buffer strands the free parts of the pages at its two ends: they
// cannot be released, and few requests can use them. But mapping a large page takes about as long
// as mapping a small one. Large pages thus save time and small pages save memory, so pages get
// smaller as the limit gets nearer.
const (
	// MaxPageSize is the size of the largest page.
	MaxPageSize = 64 << 20
	// UsualPageSize is the largest page to make when we do not know which buffers will lie on it.
	UsualPageSize = 16 << 20

	// While at least ampleRoom is left to reserve, a page can have any size. With less room, a page
	// is at most 1/partsOnDevice of the room on the device, and 1/partsUnderLimit of the room under
	// a limit. The second bound is tighter, because whoever sets a limit expects to reach it.
	ampleRoom       = 48 << 30
	partsOnDevice   = 2048
	partsUnderLimit = 8192
)

// LargestFor returns the size of the largest page to make for a pool that holds taken bytes. It is
// for pools that own whole pages, where stranded bytes count against the pool's own limit.
func LargestFor(a *Account, taken int64) int64 {
	if a.limit == 0 {
		return MaxPageSize
	}
	return largestIn(a.limit-taken, partsUnderLimit)
}

// ScaleRoom makes the store choose page sizes as if the room were multiplied by times. The fuzzer
// uses it to get pages of every size on a tiny device.
func (s *Store) ScaleRoom(times int64) { s.roomScale = times }

// Largest returns the size of the largest page to make, given the room that is left.
func (s *Store) Largest() int64 { return s.largest(s.Reserved(), s.outside) }

// LargestAtStart returns the size of the largest page to make when nobody holds any memory.
func (s *Store) LargestAtStart() int64 { return s.largest(0, 0) }

// largest returns the size of the largest page to make when we hold taken bytes of the device, and
// others hold outside bytes.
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

// NearlyFull reports whether less than a 32nd of the store's capacity is available. idle is the
// bytes of mapped pages that are free, which count as available.
func (s *Store) NearlyFull(idle int64) bool {
	// Every new stitched mapping asks, so first try an estimate that needs no driver call.
	roughRoom := min(s.Device.Total-s.Headroom-s.outside-s.Reserved(), s.underLimit(nil))
	if idle+roughRoom >= s.Device.Total/8 {
		return false
	}
	underLimit, onDevice, err := s.Room(nil)
	room := min(underLimit, onDevice)
	return err == nil && idle+room+s.Spare(nil) < (s.Reserved()+room)/32
}

// noteOutside records how much of the device others hold, rounded down to a 16th of the device. The
// rounding makes the same calls get the same pages on devices whose free memory differs a little.
func (s *Store) noteOutside(deviceFree int64) {
	step := max(s.Device.Total/16, 1)
	s.outside = max(0, s.Device.Total-deviceFree-s.Reserved()) / step * step
}

// cut returns page sizes that add up to each length in turn. It prefers the sizes of spare pages,
// unless largest asks for pages of one unit. Other pages are at most largest.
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

// TakeIntact is Take for pages that will not be split between buffers. Such pages strand nothing,
// so they can be large however little room is left.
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
