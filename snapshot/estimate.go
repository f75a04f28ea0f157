package snapshot

import (
	"math/bits"
	"slices"
)

// mostPerSample bounds the buffers that one recorded stack may stand for, as a
// multiple of the sampling rate. Chance seldom gives more, so further buffers have
// another reason to lack a stack, such as being older than the sampling.
const mostPerSample = 8

// Estimated returns s with a guessed site for the buffers whose stacks were left
// out by sampling. Each takes the stack of a sampled buffer of its label and size,
// or else of about its size, and the samples take turns. So totals stay exact,
// while the share of each site is an estimate. Guessed sites have Estimated set.
//
// The guesses are on live blocks and on Free events. If no stacks were sampled,
// the result is s itself.
func (s *Snapshot) Estimated() *Snapshot {
	if s.StackRate <= 1 {
		return s
	}
	out := *s
	out.Sites, out.Segments, out.History = slices.Clone(s.Sites), slices.Clone(s.Segments), slices.Clone(s.History)
	guessed := map[SiteID]SiteID{}

	live := newSamples(&out, guessed)
	for b := range s.All().Buffers() {
		if b.State == Live {
			live.add(b.Site, b.Requested)
		}
	}
	siteAt := map[uint64]SiteID{}
	for b := range s.All().Buffers() {
		if b.State == Live {
			siteAt[b.Addr] = live.guess(b.Site, b.Requested)
		}
	}
	for i := range out.Segments {
		blocks := slices.Clone(out.Segments[i].Blocks)
		for n, b := range blocks {
			if b.State == Live {
				blocks[n].Site = siteAt[b.bufferAddr()]
			}
		}
		out.Segments[i].Blocks = blocks
	}

	freed := newSamples(&out, guessed)
	for _, e := range out.History {
		if e.Action == Free {
			freed.add(e.Site, e.Size)
		}
	}
	for i, e := range out.History {
		if e.Action == Free {
			out.History[i].Site = freed.guess(e.Site, e.Size)
		}
	}
	return &out
}

// samples holds the sites of the buffers that have a stack.
type samples struct {
	snap    *Snapshot
	guessed map[SiteID]SiteID // from a recorded site to its Estimated twin
	alike   map[likeness]*turns
}

// likeness is what a buffer must share with a sample to take its stack.
type likeness struct {
	label string
	// size is exact or, if negative, the number of its binary digits.
	size    int64
	sampled bool
}

type turns struct {
	sites []SiteID
	taken int
}

func newSamples(snap *Snapshot, guessed map[SiteID]SiteID) samples {
	return samples{snap, guessed, map[likeness]*turns{}}
}

func roughly(size int64) int64 { return -int64(bits.Len64(uint64(size))) }

func (s samples) add(id SiteID, size int64) {
	site := s.snap.Site(id)
	if len(site.Frames) == 0 {
		return
	}
	for _, key := range [...]likeness{{site.Label, size, site.Sampled}, {site.Label, roughly(size), site.Sampled}} {
		if s.alike[key] == nil {
			s.alike[key] = &turns{}
		}
		s.alike[key].sites = append(s.alike[key].sites, id)
	}
}

// guess returns id itself if it has a stack, or if no sample is like the buffer.
func (s samples) guess(id SiteID, size int64) SiteID {
	site := s.snap.Site(id)
	if len(site.Frames) > 0 {
		return id
	}
	// Every miss has a stack, so misses are no fair sample. They serve only where
	// chance took no buffer of the size.
	for _, key := range [...]likeness{{site.Label, size, true}, {site.Label, size, false}, {site.Label, roughly(size), true}} {
		t := s.alike[key]
		if t == nil {
			continue
		}
		if t.taken/len(t.sites)/mostPerSample >= s.snap.StackRate {
			break
		}
		t.taken++
		return s.twin(t.sites[t.taken%len(t.sites)])
	}
	return id
}

func (s samples) twin(id SiteID) SiteID {
	if s.guessed[id] == 0 {
		site := s.snap.Sites[id]
		site.Sampled, site.Estimated = false, true
		s.guessed[id], s.snap.Sites = SiteID(len(s.snap.Sites)), append(s.snap.Sites, site)
	}
	return s.guessed[id]
}
