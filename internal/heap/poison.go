package heap

import (
	"slices"

	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// Poison is a byte that, repeated, is NaN in every floating-point format from
// 8 to 64 bits.
const Poison = 0xff

// Poisons reports whether new and freed buffers are filled with Poison.
func (h *Heap) Poisons() bool { return h.config.Poison }

// poisonNew fills a buffer that the holder of its stream has just allocated.
func (b Buffer) poisonNew() error {
	return b.With(func(c *Cache, i blocks.Index) error {
		if c.Line().Undeclared { // another stream may be about to write it, unordered
			return nil
		}
		d := c.device
		fill := func() error { return d.Driver.MemsetD8Async(b.addr, Poison, b.size, c.Line().Raw) }
		err := d.Do(fill)
		c.Restamp(i, c.Now().Epoch) // a first use elsewhere must follow the fill
		return err
	})
}

// poisonFreed fills a buffer after its last use, where that is possible without
// harming a graph or an unseen reader, or waiting for a collective.
// The caller holds the cache's lock.
func (c *Cache) poisonFreed(i blocks.Index) {
	users := c.Users(i)
	unfit := func(t *timeline.Timeline) bool { return t.Collectives || t.Fleeting || t.IsWhole() }
	if c.direct == nil || c.Line().Undeclared || c.Role == CallerOrdered || !c.Account.Awake() || c.Kept(i) || slices.ContainsFunc(users, unfit) {
		return
	}
	// Each step takes one timeline's lock, and none may touch a capturing stream.
	for _, user := range users {
		if user.Now().OrderIfRunning(c.Line()) != nil {
			return
		}
	}
	b := c.At(i)
	// The buffer is freed whether or not the fill could be queued.
	_ = c.Line().Enqueue(func() error { return c.device.Driver.MemsetD8Async(b.Addr, Poison, b.Size, c.Line().Raw) })
}
