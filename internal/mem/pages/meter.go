package pages

import "sync"

// A Meter works out how much memory a warm-up would need if it ran again. The peak alone is too
// little: after a step of 4 GiB and then 2 GiB of weights, it is 4 GiB, and the next step needs 6.
// A nil Meter counts nothing.
type Meter struct {
	mu         sync.Mutex // a leaf
	held, peak int64      // what the pools hold
	used       int64      // how much their buffers have grown by
	spread     int64      // the most that peak has been above used, at a free
}

// Add counts a change in what the pools hold, or in the bytes of their buffers.
func (m *Meter) Add(held, used int64) {
	if m == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.held, m.used = m.held+held, m.used+used
	if m.peak = max(m.peak, m.held); used < 0 {
		m.spread = max(m.spread, m.peak-m.used)
	}
}

// Need returns the most that the pools would have held, had the buffers that remain come first.
func (m *Meter) Need() int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return max(m.peak, m.used+m.spread)
}
