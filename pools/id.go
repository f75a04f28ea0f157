package pools

import (
	"strconv"

	"go.uber.org/atomic"
)

// ID names a pool. It is a plain value: holding or copying one keeps nothing
// alive. No two pools of a process ever have the same ID, except that every
// allocator calls its own default pool Default.
type ID uint64

// Default is the pool of buffers that were allocated in no other.
const Default ID = 0

var lastID atomic.Uint64

func (id ID) String() string { return strconv.FormatUint(uint64(id), 10) }
