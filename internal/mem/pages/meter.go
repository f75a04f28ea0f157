package pages

import "sync"

// A Meter measures a warm-up, and works out how much memory the same work would need if it ran
// again. The peak alone is too little. If a step uses 4 GiB and frees it, and 2 GiB of weights are
// then allocated, the peak is 4 GiB but the next step needs 6. A nil Meter counts nothing.
type Meter struct {
	mu         sync.Mutex // a leaf
	held, peak int64      // the bytes that the pools hold now, and at most
	used       int64      // how much the bytes in their buffers have grown since the start
	spread     int64      // the largest value of peak - used, as seen after a free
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

// Need returns the most that the pools would have held if the buffers that are still live had been
// allocated first.
func (m *Meter) Need() int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return max(m.peak, m.used+m.spread)
}
