//go:build !amd64 || race

package arena

import "sync/atomic"

func (e *Externals) unlock() { atomic.StoreUint64(&e.locked, 0) }
