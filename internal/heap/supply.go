package heap

import (
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/mem/window"
)

// This file has the operations on pages and addresses that graphs, elastic buffers and sharing need.

// A Supply gives pages to an address range that one pool has to itself, such as a graph's
// window, and charges the pool for them. Its methods run under the heap's lock.
type Supply struct {
	pool *Pool
	// elastic pages do not count towards a budget's working set, and must leave room for it.
	elastic bool
}

// Supply returns the source of pages for the pool's graphs or, if elastic, its elastic buffers.
func (p *Pool) Supply(elastic bool) Supply { return Supply{p, elastic} }

// Take implements [pages.Source].
func (s Supply) Take(lengths []int64, largest int64) ([]*pages.Page, error) {
	return s.charge(pages.Sum(lengths), func(store *pages.Store) ([]*pages.Page, error) { return store.Take(lengths, largest, &s.pool.account) })
}

// TakeSizes returns a page of each size.
func (s Supply) TakeSizes(sizes []int64) ([]*pages.Page, error) {
	return s.charge(pages.Sum(sizes), func(store *pages.Store) ([]*pages.Page, error) { return store.TakeSizes(sizes, &s.pool.account) })
}

func (s Supply) charge(total int64, take func(*pages.Store) ([]*pages.Page, error)) ([]*pages.Page, error) {
	if total == 0 {
		return nil, nil
	}
	st, account := &s.pool.heap.state, &s.pool.account
	if err := account.Admit(total); err != nil {
		return nil, err
	}
	short := total - st.store.Spare(account)
	if s.elastic && short > 0 { // idle pages that a budget keeps for other work stay mapped
		short = min(short, st.home.Range.IdleBytes()-st.keptForWork())
	}
	st.Evict(short)
	batch, err := take(&st.store)
	if err == nil {
		s.add(total)
	}
	return batch, err
}

// Put implements [pages.Source].
func (s Supply) Put(batch ...*pages.Page) {
	for _, page := range batch {
		s.add(-page.Size)
	}
	s.pool.heap.state.store.Put(batch...)
}

func (s Supply) add(bytes int64) {
	if s.elastic {
		s.pool.account.AddAlone(bytes)
	} else {
		s.pool.account.Add(bytes)
	}
}

// FullPageSize returns the size of page that suits the limits. A window's layout depends on
// it, so it uses nothing that can differ between ranks with the same settings.
func (s Supply) FullPageSize() int64 {
	return min(pages.UsualPageSize, s.pool.heap.state.store.LargestAtStart(), pages.LargestFor(&s.pool.account, 0))
}

// Spare returns the bytes that the supply can give with no sweep.
func (s Supply) Spare() int64 { return max(0, s.pool.heap.state.store.Spare(&s.pool.account)) }

// OpenWindow returns new addresses for a graph, over shared pages.
func (st *State) OpenWindow(shared *window.Shared) (*window.Window, error) {
	return window.Open(shared, st.heap.Device, st.space, st.index.shared.Index)
}

// NewRange returns a range with no addresses yet, for an elastic buffer.
func (st *State) NewRange() *pages.Range { return pages.NewRange(st.heap.Device, st.space, 0) }

// HomeRange returns the addresses that all mapped caches share. The caller may only read the
// range, and give a peer access to it.
func (st *State) HomeRange() *pages.Range { return st.home.Range }

// Caches returns every cache of device memory, in the order that they were made.
func (st *State) Caches() []*Cache { return st.index.Caches() }

// SegmentStart returns the first address of the segment that contains p.
func (st *State) SegmentStart(p cuda.DevicePtr) cuda.DevicePtr {
	return st.index.shared.Index.Find(p).Addr
}
