package blocks_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/mem/blocks"
)

// A span is a block as the model sees it.
type span struct {
	addr  cuda.DevicePtr
	size  int64
	class blocks.Class
	stamp uint64
	live  blocks.Index // None if it is free
}

func (s span) end() cuda.DevicePtr { return s.addr.Add(s.size) }

// model keeps a Set's blocks in a sorted slice, and does everything by scanning.
type model struct {
	*testing.T
	random *rand.Rand
	set    blocks.Set
	runs   []blocks.Run
	spans  []span
	gaps   []span // addresses in no run
}

// granules returns a size from one granule to most, of any magnitude.
func (m *model) granules(most int64) int64 {
	return (1 + m.random.Int64N(max(1, most/blocks.Granule>>m.random.IntN(24)))) * blocks.Granule
}

// part returns some of a span, often at one of its ends.
func (m *model) part(s span) span {
	size := m.granules(s.size)
	room := (s.size - size) / blocks.Granule
	s.addr, s.size = s.addr.Add([]int64{0, room, m.random.Int64N(room + 1)}[m.random.IntN(3)]*blocks.Granule), size
	return s
}

// without replaces the span around part with what is left of it.
func without(spans []span, part span) []span {
	i := slices.IndexFunc(spans, func(s span) bool { return s.addr <= part.addr && part.end() <= s.end() })
	before, after := spans[i], spans[i]
	before.size = int64(part.addr - before.addr)
	after.addr, after.size = part.end(), int64(after.end()-part.end())
	return slices.DeleteFunc(slices.Replace(spans, i, i+1, before, after), func(s span) bool { return s.size == 0 })
}

// with inserts a span and merges free neighbours.
func with(spans []span, added span) (merged []span) {
	i, _ := slices.BinarySearchFunc(spans, added, func(a, b span) int { return int(int64(a.addr) - int64(b.addr)) })
	for _, s := range slices.Insert(spans, i, added) {
		if n := len(merged) - 1; n >= 0 && merged[n].end() == s.addr && merged[n].live == blocks.None && s.live == blocks.None {
			merged[n].size, merged[n].stamp = merged[n].size+s.size, max(merged[n].stamp, s.stamp)
		} else {
			merged = append(merged, s)
		}
	}
	return merged
}

// pick returns a random live or free block, as the Set has it, and its run.
func (m *model) pick(state blocks.State) (i blocks.Index, run blocks.Run) {
	seen := 0
	for _, r := range m.runs {
		for at := m.set.At(r.Head).Next; at != r.Tail; at = m.set.At(at).Next {
			if m.set.At(at).State == state {
				if seen++; m.random.IntN(seen) == 0 {
					i, run = at, r
				}
			}
		}
	}
	return i, run
}

func (m *model) describe(i blocks.Index) span {
	b := m.set.At(i)
	if b.State == blocks.Free {
		i = blocks.None
	}
	return span{b.Addr, b.Size, b.Class, b.Stamp, i}
}

func (m *model) replaceRuns(old []blocks.Run, added ...blocks.Run) {
	m.runs = slices.DeleteFunc(append(m.runs, added...), func(r blocks.Run) bool { return r == blocks.Run{} })
	for _, gone := range old {
		if i := slices.Index(m.runs, gone); i >= 0 {
			m.runs = slices.Delete(m.runs, i, i+1)
		}
	}
}

func (m *model) add() {
	if len(m.gaps) == 0 {
		return
	}
	s := m.part(m.gaps[m.random.IntN(len(m.gaps))])
	s.stamp = m.random.Uint64N(100)
	var before, after blocks.Run
	for _, r := range m.runs {
		if m.set.At(m.set.At(r.Tail).Prev).End() == s.addr {
			before = r
		}
		if m.set.At(m.set.At(r.Head).Next).Addr == s.end() {
			after = r
		}
	}
	m.replaceRuns([]blocks.Run{before, after}, m.set.Add(s.addr, s.size, s.class, s.stamp, before, after))
	m.gaps, m.spans = without(m.gaps, s), with(m.spans, s)
}

func (m *model) cut() {
	if i, run := m.pick(blocks.Free); i != blocks.None {
		s := m.part(m.describe(i))
		before, after := m.set.Cut(run, i, s.addr, s.size)
		m.replaceRuns([]blocks.Run{run}, before, after)
		m.gaps, m.spans = with(m.gaps, s), without(m.spans, s)
	}
}

func (m *model) takeAt() {
	if i, _ := m.pick(blocks.Free); i != blocks.None {
		s := m.part(m.describe(i))
		s.live = m.set.TakeAt(i, s.addr, s.size)
		m.spans = with(without(m.spans, s), s)
	}
}

func (m *model) findAndTake() {
	size, class := m.granules(blocks.MaxSize), blocks.Class(m.random.IntN(2))
	var fits []int64
	for _, s := range m.spans {
		if s.live == blocks.None && s.class == class && s.size >= size {
			fits = append(fits, s.size)
		}
	}
	var listed []int64
	for _, i := range m.set.AppendFree(nil, size, class) {
		listed = append(listed, m.set.At(i).Size)
	}
	slices.Sort(fits)
	if slices.Sort(listed); !slices.Equal(listed, fits) {
		m.Fatalf("AppendFree(%d) lists sizes %v, want %v", size, listed, fits)
	}
	listed = listed[:0]
	for i := range m.set.Largest(size, class) {
		got := m.set.At(i).Size
		if last := len(listed) - 1; last >= 0 && got > listed[last]+listed[last]/32 {
			m.Fatalf("Largest(%d) yields %d after %v", size, got, listed)
		}
		listed = append(listed, got)
	}
	if slices.Sort(listed); !slices.Equal(listed, fits) {
		m.Fatalf("Largest(%d) yields sizes %v, want %v", size, listed, fits)
	}
	i := m.set.Find(size, class)
	if (i == blocks.None) != (len(fits) == 0) {
		m.Fatalf("Find(%d) gives block %d, and the sizes that fit are %v", size, i, fits)
	}
	if i == blocks.None {
		return
	}
	// It may pass over the request's own bin, but then takes from the next.
	s := m.describe(i)
	if next := slices.IndexFunc(fits, func(n int64) bool { return n > size+size/32 }); s.class != class || s.size < size || next >= 0 && s.size > fits[next]+fits[next]/32 {
		m.Fatalf("Find(%d, %d) gives %+v, and the sizes that fit are %v", size, class, s, fits)
	}
	s.size, s.live = size, m.set.Take(i, size)
	m.spans = with(without(m.spans, s), s)
}

func (m *model) put() {
	if i, _ := m.pick(blocks.Live); i != blocks.None {
		s := m.describe(i)
		s.live, s.stamp = blocks.None, m.random.Uint64N(100)
		m.set.Put(i, s.stamp)
		m.spans = with(without(m.spans, s), s)
	}
}

// compare also returns the number of records in use.
func (m *model) compare() int {
	var got []span
	for _, r := range m.runs {
		for prev, at := r.Head, m.set.At(r.Head).Next; at != r.Tail; prev, at = at, m.set.At(at).Next {
			if b := m.set.At(at); b.Prev != prev || m.set.Alone(at) != (prev == r.Head && b.Next == r.Tail) {
				m.Fatalf("block %+v is not linked after %d in run %v", *b, prev, r)
			}
			got = append(got, m.describe(at))
		}
	}
	slices.SortFunc(got, func(a, b span) int { return int(int64(a.addr) - int64(b.addr)) })
	if !slices.Equal(got, m.spans) {
		m.Fatalf("got blocks\n%+v, want\n%+v", got, m.spans)
	}
	return len(got) + 2*len(m.runs)
}

func TestSetFollowsAModel(t *testing.T) {
	for seed := range uint64(24) {
		size := int64(2*blocks.MaxSize) >> seed
		m := &model{T: t, random: rand.New(rand.NewPCG(seed, 0)), gaps: []span{
			{addr: 1 << 44, size: size, class: blocks.Small}, {addr: 2 << 44, size: size, class: blocks.Large},
		}}
		m.set.Reset()
		steps, mostUsed := []func(){m.add, m.cut, m.takeAt, m.findAndTake, m.findAndTake, m.put, m.put, m.put}, 0
		for range 500 {
			steps[m.random.IntN(len(steps))]()
			mostUsed = max(mostUsed, m.compare())
		}
		if records := len(m.set.Records()); records > mostUsed+4 {
			t.Errorf("seed %d: %d records for at most %d in use", seed, records, mostUsed)
		}
	}
}

func TestFindLooksThroughItsOwnBin(t *testing.T) {
	const size = 1 << 30
	var set blocks.Set
	set.Reset()
	set.Add(1<<40, size+2*blocks.Granule, blocks.Large, 0, blocks.Run{}, blocks.Run{})
	set.Add(2<<40, size, blocks.Large, 0, blocks.Run{}, blocks.Run{})
	if got := set.At(set.Find(size+blocks.Granule, blocks.Large)).Addr; got != 1<<40 {
		t.Errorf("found the block at %#x, want the one that fits", got)
	}
	if i := set.Find(size+3*blocks.Granule, blocks.Large); i != blocks.None {
		t.Errorf("found %+v, which is too small", *set.At(i))
	}
	set.Add(4<<40, 2*size, blocks.Large, 0, blocks.Run{}, blocks.Run{})
	if got := set.At(set.Find(size+blocks.Granule, blocks.Large)).Addr; got != 1<<40 {
		t.Errorf("found the block at %#x, and not the close fit", got)
	}
	for i := range cuda.DevicePtr(1000) {
		set.Add((5+i)<<40, size, blocks.Large, 0, blocks.Run{}, blocks.Run{})
	}
	if got := set.At(set.Find(size+blocks.Granule, blocks.Large)).Addr; got != 4<<40 {
		t.Errorf("found the block at %#x, so it looked at a thousand that are too small", got)
	}
}

func TestClassOf(t *testing.T) {
	if blocks.ClassOf(blocks.MaxSmall) != blocks.Small || blocks.ClassOf(blocks.MaxSmall+1) != blocks.Large {
		t.Error("MaxSmall is not the largest small size")
	}
}
