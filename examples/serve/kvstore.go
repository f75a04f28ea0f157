package main

import (
	"errors"
	"slices"
	"sync"

	"github.com/gpumem/gpumem/alloc"
)

// kvStore hands out the pages of one model's KV cache. They lie in an elastic buffer with
// addresses for every session that there could be, and with memory only under the slabs
// that are in use. What one model gives back, another can have.
type kvStore struct {
	pool                 *alloc.Pool
	buffer               alloc.Elastic
	pageBytes, slabBytes int64
	perSlab              int

	mu    sync.Mutex
	slabs [][]slot // nil for one that has no memory
}

// A slot is a page's place in a slab.
type slot struct {
	taken bool
	ready alloc.Event // its next user must follow this
}

// A page is some tokens' keys and values.
type page struct {
	alloc.Buffer
	slab, slot int
}

func openStore(s alloc.Stream, pageBytes int64, pages int) (*kvStore, error) {
	slabBytes := (pageBytes + alloc.ElasticUnit - 1) / alloc.ElasticUnit * alloc.ElasticUnit
	k := &kvStore{pageBytes: pageBytes, slabBytes: slabBytes, perSlab: int(slabBytes / pageBytes)}
	k.slabs = make([][]slot, (pages+k.perSlab-1)/k.perSlab)
	var err error
	if k.pool, err = s.Allocator().NewPool("kv"); err != nil {
		return nil, err
	}
	if k.buffer, err = k.pool.AllocElastic(s, int64(len(k.slabs))*slabBytes); err != nil {
		return nil, errors.Join(err, k.pool.Close())
	}
	return k, nil
}

func (k *kvStore) close() error { return errors.Join(k.buffer.Free(), k.pool.Close()) }

func isFree(s slot) bool { return !s.taken }

// take returns a page for the later work of s. It fills the slabs that have memory first.
func (k *kvStore) take(s alloc.Stream) (p page, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	p.slab = slices.IndexFunc(k.slabs, func(slots []slot) bool { return slices.ContainsFunc(slots, isFree) })
	if p.slab < 0 {
		if p.slab, err = k.backSlab(s); err != nil {
			return page{}, err
		}
	}
	slots := k.slabs[p.slab]
	p.slot = slices.IndexFunc(slots, isFree)
	p.Buffer, err = k.buffer.Buffer().Slice(int64(p.slab)*k.slabBytes+int64(p.slot)*k.pageBytes, k.pageBytes)
	if err := errors.Join(err, s.Wait(slots[p.slot].ready)); err != nil {
		return page{}, err
	}
	slots[p.slot].taken = true
	return p, nil
}

func (k *kvStore) backSlab(s alloc.Stream) (slab int, err error) {
	slab = slices.IndexFunc(k.slabs, func(slots []slot) bool { return slots == nil })
	if err := k.buffer.Back(s, int64(slab)*k.slabBytes, k.slabBytes); err != nil {
		return 0, err
	}
	backed, err := s.Record() // other streams will get some of these pages
	if err == nil {
		k.slabs[slab] = slices.Repeat([]slot{{ready: backed}}, k.perSlab)
	}
	return slab, err
}

// put takes back pages whose work is all before an event, and gives up the slabs that are
// then empty. Their memory goes only once that work has finished.
func (k *kvStore) put(pages []page, after alloc.Event) (err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, p := range pages {
		k.slabs[p.slab][p.slot] = slot{ready: after}
		if !slices.ContainsFunc(k.slabs[p.slab], func(s slot) bool { return s.taken }) {
			k.slabs[p.slab] = nil
			err = errors.Join(err, k.buffer.GiveBack(int64(p.slab)*k.slabBytes, k.slabBytes))
		}
	}
	return err
}
