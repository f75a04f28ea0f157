package window

import (
	"slices"

	"github.com/gpumem/gpumem/internal/mem/pages"
)

// Supply is where a graph pool gets its physical pages.
type Supply interface {
	pages.Source
	// TakeSizes returns a page of each size, or none.
	TakeSizes(sizes []int64) ([]*pages.Page, error)
	// FullPageSize returns the size of page that suits the limits.
	FullPageSize() int64
}

// Shared holds the pages that a pool's graphs take turns to use as scratch, which is memory that is
// needed only during a launch. The pages are in two numbered lists: full-size pages, and pages of
// one unit. Every window maps the first pages of each list, so the pool needs only as much scratch
// as its largest graph. A page is given up when no window maps it.
type Shared struct {
	supply Supply
	// full is the size of a full page. It changes only while no window is open.
	full    int64
	windows int
	pages   map[position]*pages.Page
	shares  map[*pages.Page]*share
}

// position identifies a shared page by its size, which selects the list, and its number in that list.
type position struct {
	size   int64
	number int
}

type share struct {
	position
	windows int
}

// NewShared returns empty lists.
func NewShared(supply Supply) *Shared {
	return &Shared{supply: supply, pages: map[position]*pages.Page{}, shares: map[*pages.Page]*share{}}
}

// claims records the shared pages that one window maps. It is a [pages.Source] that hands out the
// lowest-numbered pages that the window does not map yet.
type claims struct {
	*Shared
	held  map[position]struct{}
	first map[int64]int // for each size, a number below which every page is in held
}

// Take cuts each length into full pages and then units.
func (c *claims) Take(lengths []int64, _ int64) ([]*pages.Page, error) {
	var sizes []int64
	for _, length := range lengths {
		sizes = append(sizes, slices.Repeat([]int64{c.full}, int(length/c.full))...)
		sizes = append(sizes, slices.Repeat([]int64{pages.UnitSize}, pages.UnitsFor(length%c.full))...)
	}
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
	fresh, err := c.supply.TakeSizes(missing)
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

// Put ends the window's claim on pages. A private page, or a shared page that no other window maps,
// goes back to the supply.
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
