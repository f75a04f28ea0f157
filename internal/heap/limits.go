package heap

import (
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/internal/place"
	"github.com/gpumem/gpumem/snapshot"
)

// withAmount is Exclusive for a call that takes an amount.
func (h *Heap) withAmount(what string, amount int64, f func(*State) error) error {
	if err := fault.NotNegative(what, amount); err != nil {
		return err
	}
	return h.Exclusive(f)
}

// Trim releases idle memory until at most keep bytes are reserved.
func (h *Heap) Trim(keep int64) (released int64, err error) {
	err = h.withAmount("the size to keep", keep, func(st *State) error {
		h.Events.Add(snapshot.Event{Action: snapshot.Trim, Size: keep})
		released = st.trim(keep)
		return h.Device.Failure()
	})
	return released, err
}

func (st *State) trim(keep int64) (released int64) {
	before := st.Store.Reserved
	st.Promised = min(st.Promised, keep)
	st.SweepAll()
	st.Evict(before - keep - st.Store.Spare(nil))
	st.Store.Trim(keep)
	released = before - st.Store.Reserved // others may change it while plain segments are freed
	return max(0, released+st.FreeIdlePlain(keep, 0))
}

// SetLimit changes the limit, and trims towards it.
func (h *Heap) SetLimit(bytes int64) error {
	return h.withAmount("the limit", bytes, func(st *State) error {
		st.Store.Limit = bytes
		if bytes > 0 && st.Store.Reserved > bytes {
			st.trim(bytes)
		}
		return h.Device.Failure()
	})
}

// Reserve grows the cache until total bytes are reserved.
func (h *Heap) Reserve(total int64) error {
	return h.withAmount("the size to reserve", total, func(st *State) error {
		store := &st.Store
		if total <= store.Limit { // which need not be whole units
			total = min(total, store.Limit&^(pages.UnitSize-1))
		}
		st.Promised = max(st.Promised, total)
		if total <= store.Reserved {
			return nil
		}
		return st.Satisfy(Demand{Size: total - store.Reserved, Pool: st.Default, Stream: snapshot.NoStream, Try: func(bool) error {
			if total > h.Device.Total {
				return pages.DeviceFull
			}
			// Spare pages are counted already, and will be used first.
			for total > store.Reserved {
				if err := st.growIdle(pages.RoundUp(total-store.Reserved+max(0, store.Spare(nil)), pages.UnitSize)); err != nil {
					return err
				}
				store.KeepFloors()
			}
			return nil
		}})
	})
}

func (st *State) growIdle(size int64) error {
	if err := st.Store.Admit(size, nil); err != nil {
		return err
	}
	if st.Store.Paged {
		return st.growHome(size)
	}
	span, err := st.Store.AllocPlain(min(size, place.PlainPiece), nil)
	if err == nil {
		st.IdlePlain = append(st.IdlePlain, span)
	}
	return err
}

// Available returns the size of the largest buffer that can be had now.
func (h *Heap) Available() (bytes int64, err error) {
	err = h.Exclusive(func(st *State) error {
		st.SweepAll()
		underLimit, onDevice, err := st.Store.Room()
		if err != nil {
			return err
		}
		// The driver needs some of what it calls free, for page tables.
		onDevice -= 32<<20 + onDevice/4096
		bytes = min(underLimit, onDevice) + st.Store.Spare(nil)
		for _, b := range st.idlePages() {
			bytes += b.Page.Size
		}
		bytes += st.IdlePlain.Bytes()
		return nil
	})
	return max(0, bytes) &^ (pages.UnitSize - 1), err
}

// DeviceUse returns the device's free bytes and those that others hold, or -1 for
// both with an error.
func (st *State) DeviceUse() (free, outside int64, err error) {
	_, onDevice, err := st.Store.Room()
	if err != nil {
		return -1, -1, err
	}
	free = onDevice + st.Store.Headroom
	return free, max(0, st.heap.Device.Total-free-st.Store.Reserved), nil
}

// SetLimit changes the most that the pool may hold from now on.
func (p *Handle) SetLimit(bytes int64) error {
	if err := fault.NotNegative("the pool's limit", bytes); err != nil {
		return err
	}
	return p.Exclusive(func(_ *State, pool *Pool) error {
		pool.Account.Limit = bytes
		return nil
	})
}

// Reserve sets memory aside so that the pool can grow to total bytes.
func (p *Handle) Reserve(total int64) error {
	if err := fault.NotNegative("the size to reserve", total); err != nil {
		return err
	}
	return p.Exclusive(func(st *State, pool *Pool) error {
		account := &pool.Account
		return st.Satisfy(Demand{Size: max(0, total-account.Bytes), Pool: pool, Stream: snapshot.NoStream, Try: func(bool) error {
			switch {
			case p.use.Released():
				return errPoolClosed
			case !account.Awake():
				return fault.ErrAsleep
			case total > st.heap.Device.Total:
				return pages.DeviceFull
			}
			st.Sweep()
			st.Evict(total - account.Bytes - st.Store.Spare(account))
			return st.Store.SetFloor(account, total)
		}})
	})
}
