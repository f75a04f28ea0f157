package history

import (
	"sync"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/snapshot"
)

// Common is a Writer that any goroutine may use, for the events that belong to no
// arena. The zero Common has no log.
type Common struct {
	on     atomic.Bool
	mu     sync.Mutex // guards writer
	writer Writer
}

// Add adds an event, if there is a log.
func (c *Common) Add(e snapshot.Event) {
	if c.on.Load() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.writer.Add(e)
	}
}

// Attach directs the events to l, which may be nil.
func (c *Common) Attach(l *Log) {
	c.Paused(func() {
		c.writer.Attach(l)
		c.on.Store(l != nil)
	})
}

// Paused runs f while no event can be added.
func (c *Common) Paused(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f()
}
