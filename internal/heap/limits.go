package heap

import (
	"context"
	"slices"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/mem/place"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// withAmount is Exclusive, but first refuses a negative amount.
func withAmount(h *Heap, what string, amount int64, f func(*State) error) error {
	if err := fault.NotNegative(what, amount); err != nil {
		return err
	}
	return h.Exclusive(f)
}

// Trim releases idle memory until at most keep bytes are reserved. It waits only for work that
// needs a wait for the whole device, since nothing else would ever set that memory free.
func (h *Heap) Trim(keep int64) (released int64, err error) {
	return trimTo(h, keep, false, 0, pools.Default)
}

// TrimPatiently is like Trim, but waits for any work on idle memory. Neither waits during a
// capture. It releases anchored memory only from the pools in asking.
func (h *Heap) TrimPatiently(keep int64, tag uint64, asking ...pools.ID) (released int64, err error) {
	return trimTo(h, keep, true, tag, asking...)
}

func trimTo(h *Heap, keep int64, patient bool, tag uint64, asking ...pools.ID) (released int64, err error) {
	err = withAmount(h, "the size to keep", keep, func(st *State) error {
		var own []*Pool
		capturing := h.Device.Capturing()
		for _, id := range asking {
			if p := st.pools[id]; p != nil && !capturing {
				own = append(own, p)
			}
		}
		h.Events.Add(snapshot.Event{Action: snapshot.Trim, Size: keep, Tag: tag})
		return st.unanchored(Demand{Context: context.Background()}, own, func() (err error) {
			released, err = trimAndWait(st, keep, patient)
			st.noteTrim(released)
			return err
		})
	})
	return released, err
}

func trimAndWait(st *State, keep int64, patient bool) (released int64, err error) {
	h := st.heap
	released = trim(st, keep)
	done := func() bool { return st.store.Reserved() <= keep && len(st.workOnHost()) == 0 }
	if done() || h.Err() != nil || h.Device.Capturing() || !patient && h.Device.UnseenWork().Line == nil {
		return released, h.Device.Failure()
	}
	for range 2 { // twice, since a pending block that the first wait releases may get a new stamp to wait for
		work := slices.DeleteFunc(append(st.workOnIdle(), st.workOnHost()...), func(f timeline.Fence) bool {
			return !f.NeedsWholeDevice() && (!patient || f.Seal() != nil) // other code may be capturing its stream
		})
		if len(work) == 0 || done() {
			break
		}
		if err = st.Await(context.Background(), work...); err != nil {
			return released, err
		}
		released += trim(st, keep)
	}
	return released, h.Device.Failure()
}

func trim(st *State, keep int64) (released int64) {
	before := st.store.Reserved()
	st.promised = min(st.promised, keep)
	st.SweepAll()
	st.releaseIdleHost()
	st.Evict(before - keep - st.store.Spare(nil))
	st.store.Trim(keep)
	released = before - st.store.Reserved() // others may change it while plain segments are freed
	return max(0, released+st.freeIdlePlain(keep, 0))
}

// SetLimit changes the limit, and trims towards it.
func (h *Heap) SetLimit(bytes int64) error { return h.setLimit((*pages.Store).SetLimit, bytes) }

// SetDefaultLimit sets a second limit, which covers the default pool and the graph pools but not the
// named eager pools. It serves PyTorch's memory fraction, towards which CuPy's arrays must not count.
func (h *Heap) SetDefaultLimit(bytes int64) error {
	return h.setLimit((*pages.Store).SetDefaultLimit, bytes)
}

func (h *Heap) setLimit(set func(*pages.Store, int64), bytes int64) error {
	return withAmount(h, "the limit", bytes, func(st *State) (err error) {
		set(&st.store, bytes)
		if keep := st.store.LimitFor(nil); bytes > 0 && keep > 0 && st.store.Reserved() > keep {
			_, err = trimAndWait(st, keep, false)
		}
		return err
	})
}

// SetHeadroom changes what growth must leave free on the device, and trims until that much is free.
func (h *Heap) SetHeadroom(bytes int64) error {
	return withAmount(h, "the headroom", bytes, func(st *State) error {
		st.store.Headroom = min(bytes, h.Device.Total)
		_, onDevice, err := st.store.Room(nil)
		if err == nil && onDevice < 0 {
			_, err = trimAndWait(st, max(0, st.store.Reserved()+onDevice), false)
		}
		return err
	})
}

// Reserve grows the cache until total bytes are reserved.
func (h *Heap) Reserve(total int64) error {
	return withAmount(h, "the size to reserve", total, func(st *State) error {
		store := &st.store
		if limit := store.LimitFor(nil); total <= limit { // the limit need not be whole units, and rounding up must not pass it
			total = min(total, limit&^(pages.UnitSize-1))
		}
		st.promised = max(st.promised, total)
		if total <= store.Reserved() {
			return nil
		}
		return st.Satisfy(Demand{Size: total - store.Reserved(), Pool: st.defaultPool, Stream: snapshot.NoStream}, func(bool) error {
			switch {
			case h.Asleep():
				return fault.ErrAsleep
			case total > h.Device.Total:
				return pages.DeviceFull
			}
			// Spare pages are counted already, and will be used first.
			for total > store.Reserved() {
				if err := growIdle(st, pages.RoundUp(total-store.Reserved()+max(0, store.Spare(nil)), pages.UnitSize)); err != nil {
					return err
				}
				store.KeepFloors()
			}
			return nil
		})
	})
}

func growIdle(st *State, size int64) error {
	if err := st.store.Admit(size, nil); err != nil {
		return err
	}
	if st.store.Paged {
		return st.growHome(size, pages.UsualPageSize)
	}
	span, err := st.store.AllocWhole(snapshot.Plain, min(size, place.PlainPiece), nil)
	if err == nil {
		st.idlePlain = append(st.idlePlain, span)
	}
	return err
}

// Available returns the size of the largest buffer that the default pool can give now.
func (h *Heap) Available() (bytes int64, err error) {
	err = h.Exclusive(func(st *State) error {
		bytes, err = available(st, st.defaultPool)
		return err
	})
	return bytes, err
}

// Available is [Heap.Available] for this pool.
func (p *Handle) Available() (bytes int64, err error) {
	err = p.Exclusive(func(st *State, pool *Pool) error {
		bytes, err = available(st, pool)
		return err
	})
	return bytes, err
}

func available(st *State, p *Pool) (int64, error) {
	if !p.Awake() {
		return 0, fault.ErrAsleep
	}
	st.SweepAll()
	bytes, err := unowned(st, &p.account)
	own := anchoredBytes(p) // the pool's own requests can have these
	bytes += own + st.store.SetAside(&p.account) - st.keptForWork()
	return max(0, min(bytes-own, p.account.Room())+own) &^ (pages.UnitSize - 1), err
}

// unowned returns how much memory payer could get without taking any from a pool, in whole
// units. payer may be nil.
func unowned(st *State, payer *pages.Account) (int64, error) {
	underLimit, onDevice, err := st.store.Room(payer)
	if err != nil {
		return 0, err
	}
	return max(0, min(underLimit, surelyFree(onDevice))+st.store.Spare(nil)+idleBytes(st)) &^ (pages.UnitSize - 1), nil
}

// surelyFree returns the driver's figure for free memory, less what the driver needs for page tables.
func surelyFree(onDevice int64) int64 { return onDevice - 32<<20 - onDevice/4096 }

// idleBytes returns the size of the pages and plain segments that no cache owns.
func idleBytes(st *State) (bytes int64) {
	for run := range st.home.Range.Idle().Runs() {
		bytes += max(0, st.home.Range.Inner(run).Size())
	}
	return bytes + st.idleWhole()
}

// SetLimit changes the most that the pool may hold from now on.
func (p *Handle) SetLimit(bytes int64) error {
	if err := fault.NotNegative("the pool's limit", bytes); err != nil {
		return err
	}
	return p.Exclusive(func(_ *State, pool *Pool) error {
		pool.account.SetLimit(bytes)
		return nil
	})
}

// Reserve sets memory aside so that the pool can grow to total bytes.
func (p *Handle) Reserve(total int64) error {
	if err := fault.NotNegative("the size to reserve", total); err != nil {
		return err
	}
	return p.Exclusive(func(st *State, pool *Pool) error {
		account := &pool.account
		return st.Satisfy(Demand{Size: max(0, total-account.Bytes()), Pool: pool, Stream: snapshot.NoStream}, func(bool) error {
			switch _, err := p.PoolIn(st.heap); {
			case err != nil: // it was closed while the lock was dropped
				return err
			case !account.Awake():
				return fault.ErrAsleep
			case total > st.heap.Device.Total:
				return pages.DeviceFull
			}
			st.Sweep()
			st.Evict(total - account.Bytes() - st.store.Spare(account))
			return st.store.SetFloor(account, total)
		})
	})
}
