package heap

import (
	"fmt"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/snapshot"
)

// CheckBytes refuses a negative amount.
func CheckBytes(what string, bytes int64) error {
	if bytes < 0 {
		return fmt.Errorf("%w: %s is negative (%d)", fault.ErrInvalid, what, bytes)
	}
	return nil
}

// lockFor is lock for a call that takes an amount.
func (h *Heap) lockFor(what string, bytes int64) error {
	if err := CheckBytes(what, bytes); err != nil {
		return err
	}
	return h.lock()
}

// Trim releases idle memory until at most keep bytes are reserved.
func (h *Heap) Trim(keep int64) (released int64, err error) {
	if err := h.lockFor("the size to keep", keep); err != nil {
		return 0, err
	}
	defer h.mu.Unlock()
	h.logEvent(snapshot.Event{Action: snapshot.Trim, Size: keep})
	return h.trim(keep), h.device.Failure()
}

func (h *Heap) trim(keep int64) (released int64) {
	before := h.store.Reserved
	h.sweep(nil, false)
	h.evict(before - keep - h.store.Spare(nil))
	h.store.Trim(keep)
	released = before - h.store.Reserved // others may change it while plain segments are freed
	return max(0, released+h.freeIdlePlain(keep))
}

// SetLimit changes the limit, and trims towards it.
func (h *Heap) SetLimit(bytes int64) error {
	if err := h.lockFor("the limit", bytes); err != nil {
		return err
	}
	defer h.mu.Unlock()
	if h.store.Limit = bytes; bytes > 0 && h.store.Reserved > bytes {
		h.trim(bytes)
	}
	return h.device.Failure()
}

// Reserve grows the cache until total bytes are reserved.
func (h *Heap) Reserve(total int64) error {
	if err := h.lockFor("the size to reserve", total); err != nil {
		return err
	}
	defer h.mu.Unlock()
	if total <= h.store.Limit { // which need not be whole units
		total = min(total, h.store.Limit&^(pages.UnitSize-1))
	}
	if total <= h.store.Reserved {
		return nil
	}
	return h.satisfy(demand{size: total - h.store.Reserved, pool: h.defaultPool, stream: snapshot.NoStream, try: func(bool) error {
		if total > h.info.Total {
			return pages.DeviceFull
		}
		// Spare pages are counted already, and will be used first.
		for total > h.store.Reserved {
			if err := h.growIdle(pages.RoundUp(total-h.store.Reserved+max(0, h.store.Spare(nil)), pages.UnitSize)); err != nil {
				return err
			}
			h.store.KeepFloors()
		}
		return nil
	}})
}

func (h *Heap) growIdle(size int64) error {
	if err := h.store.Admit(size, nil); err != nil {
		return err
	}
	if !h.store.Paged {
		span, err := h.store.AllocPlain(min(size, plainPiece), nil)
		if err == nil {
			h.idlePlain = append(h.idlePlain, span)
		}
		return err
	}
	slots, err := h.home.Range.EmptySlots(int(pages.RoundUp(size, pages.PageSize) / pages.PageSize))
	if err != nil {
		return err
	}
	runs := make([]pages.Run, len(slots))
	for i, slot := range slots {
		runs[i] = pages.SlotRun(slot)
	}
	runs[len(runs)-1].End -= int((pages.RoundUp(size, pages.PageSize) - size) / pages.UnitSize)
	_, err = h.home.Range.Back(runs, true, homeSource{Store: &h.store})
	return err
}

// Available returns the size of the largest buffer that can be had now.
func (h *Heap) Available() (int64, error) {
	if err := h.lock(); err != nil {
		return 0, err
	}
	defer h.mu.Unlock()
	h.sweep(nil, false)
	underLimit, onDevice, err := h.store.Room()
	if err != nil {
		return 0, err
	}
	// The driver needs some of what it calls free, for page tables.
	onDevice -= 2*pages.PageSize + onDevice/4096
	bytes := min(underLimit, onDevice) + h.store.Spare(nil)
	for _, b := range h.home.Range.Bindings(h.home.Range.Idle(nil)) {
		bytes += b.Page.Size
	}
	for _, span := range h.idlePlain {
		bytes += span.Size
	}
	return max(0, bytes) &^ (pages.UnitSize - 1), nil
}
