package heap

import (
	"time"
)

// A grace is the time that a demand gives open captures to let go of what other streams have
// freed. They do so at their next call, which never comes if the demand is their own goroutine's.
type grace struct{ end time.Time }

// await pauses if held bytes more could make the demand fit, and reports whether it did.
func (g *grace) await(st *State, d Demand, only *Pool, held int64) (waited bool, err error) {
	const nap = time.Millisecond
	if held == 0 {
		return false, nil
	}
	if g.end.IsZero() {
		g.end = time.Now().Add(st.patience)
	}
	if all, _ := withinReach(st, d, only); d.Size > all+held || !time.Now().Before(g.end) {
		return false, nil
	}
	return true, st.pause(d, nil, nap) // a capture lets go in a cache hit, which tells nobody
}

// heldDuringCapture returns the freed bytes that are held, or 0 if no open capture could let any go.
func heldDuringCapture(st *State) (bytes int64) {
	if h := st.heap; !h.Device.Watched() || !h.Captures.MayLetGo() {
		return 0
	}
	st.index.each(func(c *Cache) {
		_, held := c.Parked()
		bytes += held
	})
	return bytes
}
