package window

import (
	"slices"

	"github.com/gpumem/gpumem/internal/pages"
)

// Supply is a graph pool's way to physical memory.
type Supply struct {
	Store   *pages.Store
	Account *pages.Account
	// Reclaim tries to make so many more bytes spare.
	Reclaim func(bytes int64)
}

// Take charges the pool for a page of each size.
func (s *Supply) Take(sizes []int64) ([]*pages.Page, error) {
	var total int64
	for _, size := range sizes {
		total += size
	}
	if total == 0 {
		return nil, nil
	}
	if err := s.Account.Admit(total); err != nil {
		return nil, err
	}
	if short := total - s.Store.Spare(s.Account); short > 0 {
		s.Reclaim(short)
	}
	batch, err := s.Store.Take(sizes, s.Account)
	if err == nil {
		s.Account.Add(total)
	}
	return batch, err
}

// Put gives pages back.
func (s *Supply) Put(batch ...*pages.Page) {
	for _, p := range batch {
		s.Account.Add(-p.Size)
	}
	s.Store.Put(batch...)
}

// Shared is the pages that a pool's graphs take turns to use as scratch, in a
// numbered list for each size. Every window maps the start of each list, so the
// pool costs what its hungriest graph needs, and a page goes with its last window.
type Shared struct {
	supply *Supply
	pages  map[position]*pages.Page
	shares map[*pages.Page]*share
}

// position is a place in the list for a size.
type position struct {
	size   int64
	number int
}

type share struct {
	position
	windows int
}

// NewShared returns empty lists.
func NewShared(supply *Supply) *Shared {
	return &Shared{supply, map[position]*pages.Page{}, map[*pages.Page]*share{}}
}

// claims are the shared pages that one window maps. They are a pages.Source
// that hands out the first pages that the window does not have yet.
type claims struct {
	*Shared
	held  map[position]struct{}
	first map[int64]int // by size: no lower number is missing from held
}

func (c *claims) Take(sizes []int64) ([]*pages.Page, error) {
	positions, next := make([]position, len(sizes)), map[int64]int{}
	var missing []int64
	for i, size := range sizes {
		at := position{size, max(next[size], c.first[size])}
		for _, ok := c.held[at]; ok; _, ok = c.held[at] {
			at.number++
		}
		positions[i], next[size] = at, at.number+1
		if c.pages[at] == nil {
			missing = append(missing, size)
		}
	}
	fresh, err := c.supply.Take(missing)
	if err != nil {
		return nil, err
	}
	batch := make([]*pages.Page, len(sizes))
	for i, at := range positions {
		if c.pages[at] == nil {
			c.pages[at], c.shares[fresh[0]] = fresh[0], &share{position: at}
			fresh = fresh[1:]
		}
		batch[i] = c.pages[at]
		c.shares[batch[i]].windows++
		c.held[at], c.first[at.size] = struct{}{}, at.number+1
	}
	return batch, nil
}

// Put takes private pages too.
func (c *claims) Put(batch ...*pages.Page) {
	for _, page := range slices.Backward(batch) {
		if s := c.shares[page]; s != nil {
			delete(c.held, s.position)
			c.first[s.size] = min(c.first[s.size], s.number)
			if s.windows--; s.windows > 0 {
				continue
			}
			delete(c.pages, s.position)
			delete(c.shares, page)
		}
		c.supply.Put(page)
	}
}
