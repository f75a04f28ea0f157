package main

import (
	"errors"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/transfer"
)

// kvCache is a session's keys and values, in pages on the device or side by side
// on the host.
type kvCache struct {
	version int // of the weights that made it
	tokens  int
	pages   []page
	host    alloc.Pinned
	// settled is after the queued work that touches either. Steps need no event, since the
	// host waits for them.
	settled alloc.Event
}

// offload moves the pages to the host without waiting.
func (c *kvCache) offload(s alloc.Stream, store *kvStore) error {
	host, err := s.Allocator().AllocPinned(int64(len(c.pages)) * store.pageBytes)
	if err != nil {
		return err
	}
	copies := make([]transfer.Group, len(c.pages))
	for i, page := range c.pages {
		copies[i] = transfer.Parts(host, page.Buffer, []transfer.Span{{Dst: int64(i) * store.pageBytes, Size: store.pageBytes}})
	}
	if err := c.inOrder(s, func() error { return batch(s, copies) }); err != nil {
		return errors.Join(err, host.Free())
	}
	c.host = host
	return c.freePages(store)
}

func batch(s alloc.Stream, copies []transfer.Group) error {
	_, err := transfer.Batch(s, copies...)
	return err
}

// inOrder queues work on s after the cache's earlier work.
func (c *kvCache) inOrder(s alloc.Stream, work func() error) error {
	if err := s.Wait(c.settled); err != nil {
		return err
	}
	failure := work()
	settled, err := s.Record() // work that fails may have queued a part
	if err == nil {
		c.settled = settled
	}
	return errors.Join(failure, err)
}

// makeRoom puts the cache on the device, with pages for so many tokens.
// If it fails, call it again or drop the cache.
func (c *kvCache) makeRoom(s alloc.Stream, store *kvStore, tokens int) error {
	if len(c.pages)*pageTokens >= tokens && c.host.Size() == 0 {
		return nil
	}
	return c.inOrder(s, func() error { return c.fillPages(s, store, tokens) })
}

func (c *kvCache) fillPages(s alloc.Stream, store *kvStore, tokens int) error {
	for len(c.pages)*pageTokens < tokens {
		page, err := store.take(s)
		if err != nil {
			return err
		}
		c.pages = append(c.pages, page)
	}
	if c.host.Size() == 0 {
		return nil
	}
	copies := make([]transfer.Group, c.host.Size()/store.pageBytes)
	for i := range copies {
		copies[i] = transfer.Parts(c.pages[i].Buffer, c.host, []transfer.Span{{Src: int64(i) * store.pageBytes, Size: store.pageBytes}})
	}
	if err := batch(s, copies); err != nil {
		return err
	}
	return c.freeHost()
}

func (c *kvCache) drop(store *kvStore) error {
	c.tokens = 0
	return errors.Join(c.freePages(store), c.freeHost())
}

func (c *kvCache) freePages(store *kvStore) error {
	pages := c.pages
	c.pages = nil
	return store.put(pages, c.settled)
}

func (c *kvCache) freeHost() error {
	host := c.host
	c.host = alloc.Pinned{}
	return host.Free()
}
