package blocks

import (
	"iter"
	"math/bits"
)

// Each doubling of size has 32 bins, so blocks in one bin differ by about 3%
// at most. Sizes under 64 granules have a bin each.
const (
	binsPerClass = 1024
	binCount     = 4 * binsPerClass // a power of two, which spares a hit its bounds checks
)

// bins finds the first non-empty bin from a given one with two bit scans.
type bins struct {
	summary uint64                // bit w: words[w] is not 0
	words   [binCount / 64]uint64 // bit b: heads[b] is not None
	heads   [binCount]Index
}

// FreeBlocks counts the free blocks in device memory. It scans every record, because keeping a
// running count would slow every cache hit.
func (s *Set) FreeBlocks() (count int) {
	for i := range s.all {
		if s.all[i].State == Free && s.all[i].Class != Host {
			count++
		}
	}
	return count
}

func binOf(size int64, class Class) uint {
	granules := uint64(size) / Granule
	shift := uint(bits.Len64(granules|32)) - 6
	return (uint(class)*binsPerClass + shift*32 + uint(granules>>(shift&63))) % binCount
}

// next returns the first non-empty bin from bin on within its class, or 0.
func (b *bins) next(bin uint) uint {
	word := bin / 64 % uint(len(b.words))
	if rest := b.words[word] >> (bin % 64); rest != 0 {
		return bin + uint(bits.TrailingZeros64(rest))
	}
	const wordsPerClass = binsPerClass / 64
	classMask := uint64(1<<wordsPerClass-1) << (word &^ (wordsPerClass - 1))
	later := b.summary & classMask & (^uint64(1) << word)
	if later == 0 {
		return 0
	}
	word = uint(bits.TrailingZeros64(later)) % uint(len(b.words))
	return word*64 + uint(bits.TrailingZeros64(b.words[word]))
}

func (s *Set) link(i Index, b *Block, bin uint) {
	bin %= binCount
	head := s.heads[bin]
	b.bin, b.prevFree, b.nextFree = uint16(bin), None, head
	s.heads[bin] = i
	s.all[head].prevFree = i // the record of None absorbs this when the bin is empty
	s.words[bin/64] |= 1 << (bin % 64)
	s.summary |= 1 << (bin / 64)
}

func (s *Set) unlink(b *Block) {
	s.all[b.nextFree].prevFree = b.prevFree
	if b.prevFree != None {
		s.all[b.prevFree].nextFree = b.nextFree
		return
	}
	bin := uint(b.bin) % binCount
	s.heads[bin] = b.nextFree
	if b.nextFree == None {
		if s.words[bin/64] &^= 1 << (bin % 64); s.words[bin/64] == 0 {
			s.summary &^= 1 << (bin / 64)
		}
	}
}

// rebin moves a free block whose size has changed.
func (s *Set) rebin(i Index, b *Block) {
	if bin := binOf(b.Size, b.Class); bin != uint(b.bin) {
		s.unlink(b)
		s.link(i, b, bin)
	}
}

// Find returns a free block of at least size bytes, or None. To take constant time, it may overlook
// a block that is less than 3% larger than size.
func (s *Set) Find(size int64, class Class) Index {
	bin := binOf(size, class)
	i := s.heads[bin]
	if s.all[i].Size >= size {
		return i
	}
	larger := s.heads[s.next(bin+1)%binCount] // bin 0 is always empty
	if larger != None && size < closeFitFrom {
		return larger
	}
	for n := 0; i != None && n < nearMisses; n++ {
		if s.all[i].Size >= size {
			return i
		}
		i = s.all[i].nextFree
	}
	return larger
}

const (
	// nearMisses is how many blocks Find examines in the request's own bin, where some blocks may
	// be too small.
	nearMisses = 16
	// From closeFitFrom bytes on, Find searches that bin before it turns to a larger block.
	// Splitting the larger block would leave a remainder that may never be used.
	closeFitFrom = 1 << 20
)

// Largest yields the free blocks of a class that have at least size bytes, from the
// bin of the largest down. The set must not change meanwhile.
func (s *Set) Largest(size int64, class Class) iter.Seq[Index] {
	return func(yield func(Index) bool) {
		first := binOf(size, class)
		for word := (uint(class) + 1) * binsPerClass / 64; word > first/64; {
			word--
			for rest := s.words[word]; rest != 0; {
				top := uint(bits.Len64(rest)) - 1
				if rest &^= 1 << top; word*64+top < first {
					return
				}
				for i := s.heads[word*64+top]; i != None; i = s.all[i].nextFree {
					if s.all[i].Size >= size && !yield(i) {
						return
					}
				}
			}
		}
	}
}

// AppendFree appends the free blocks of a class that have at least size bytes.
func (s *Set) AppendFree(dst []Index, size int64, class Class) []Index {
	for bin := s.next(binOf(size, class)); bin != 0; bin = s.next(bin + 1) {
		for i := s.heads[bin]; i != None; i = s.all[i].nextFree {
			if s.all[i].Size >= size {
				dst = append(dst, i)
			}
		}
	}
	return dst
}
